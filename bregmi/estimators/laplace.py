"""The method of Wang et al., section VI-A: a Laplace fit for every draw and component.

Their eq 13 errs to first order in the error of the posterior mean; the Bregman form of their
Theorem 6 errs to second order. Both are biased, and are here for reproduction and comparison.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.conditioners.laplace import laplace
from bregmi.conditioners.latents import LatentModel, floored_means
from bregmi.core.derivatives import closed_form, no_derivative
from bregmi.core.draws import Plan, average
from bregmi.core.numerics import tiny
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import categorical_quantile, normal_quantile, poisson_quantile
from bregmi.estimators.result import Estimate, standard_error
from bregmi.priors import Prior


def laplace_information(
    bregman: bool, key: Array, channel: PoissonChannel, prior: Prior, target: str, plan: Plan
) -> Estimate:
    reason = "the Laplace methods have a gradient only in the channel; use method='auto'"
    constants = key, no_derivative(prior, reason)
    value, stderr = _laplace_rule(channel, constants, (plan, target, bregman))
    return Estimate(value, stderr, 0 * stderr, jnp.inf + stderr)  # nothing bounds its bias


@closed_form
def _laplace_rule(channel: Any, constants: Any, options: Any) -> tuple[Array, Array, Any]:
    (key, prior), (plan, target, bregman) = constants, options
    (condition, width), model = laplace(channel, prior, target), LatentModel.of(channel, prior)
    decode, shape, m, noise = model.decode, model.shape, len(channel.phi), model.noise
    means = functools.partial(floored_means, model.form)

    def one(u: Array) -> tuple[Array, ...]:
        own = categorical_quantile(u[0], jnp.cumsum(prior.weights))
        x = decode(jnp.broadcast_to(normal_quantile(u[m + 1 :]), shape))[own]
        y = poisson_quantile(u[1 : m + 1], means(x))
        belief = condition(key, y)
        if target == "signal":
            known = noise.log_likelihood(y, means(x)) + noise.log_constant(y)
            return known - belief.log_evidence, x, belief.mean()
        same = prior.labels == prior.labels[own]
        ratio = (belief.component_probs @ same) / (prior.weights @ same)
        return jnp.log(jnp.maximum(ratio, tiny(y))), belief.mean(same), belief.mean()

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        gains, x, fitted = jax.vmap(one, 1)(u)
        rates, fitted_rates = means(x), means(fitted)
        first, second = jnp.log(rates), jnp.log(fitted_rates)
        if bregman:
            first, second = first - second, rates / fitted_rates - 1
        phi = (first.T * weight) @ x - (second.T * weight) @ fitted
        dark = weight @ (first - second)
        return gains * weight, (phi, dark if channel.dark_current.ndim else dark.sum())

    values, (phi, dark) = average(
        integrand, key, plan, dimension=m + 1 + shape[1], width=width, dtype=channel.phi.dtype
    )
    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(channel, eqx.is_inexact_array))
    return (
        values.mean(),
        standard_error(values),
        unchecked_replace(zeros, phi=phi, dark_current=dark),
    )
