"""Class information of the population behind a batch: no atom helps to classify its own draws.

Any decoder q gives I(C;Y) ≥ E log q(C|Y) / p(C). Here q is the class posterior under the other
atoms, softened and mixed with the class prior by the amounts that make this bound tightest.
Arrays are (atoms, draws) throughout.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.push import has_gaussian_output, project
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan, average
from bregmi.core.factor import factorize
from bregmi.core.numerics import tiny
from bregmi.core.sampling import categorical_quantile, pilot_key
from bregmi.estimators.batches import AnyBatch, CountedBatch, GaussianBatch
from bregmi.estimators.labels import defensive_mixture
from bregmi.estimators.result import Estimate, standard_error
from bregmi.priors import Discrete

# The posterior's share of the decoder. At 0 the gradient would vanish, and at 1 a single stray
# label would cost any number of nats.
_SHARES = np.array([0.05, 0.3, 0.6, 0.8, 0.9, 0.99])
# Where noise is small beside the gaps between atoms, the plain posterior trusts the nearest atom
# alone and has no slope. Log-likelihoods are scaled down until their spread is near one of these.
_SPREADS = 3.0 ** np.arange(1, 7)
_LEAST_PILOT_DRAWS = 512

Batch = GaussianBatch | CountedBatch | AnyBatch


class _Decoded(NamedTuple):
    """The other atoms' posterior, which of them share the draw's class, and that class's prior."""

    probs: Array
    classmates: Array
    prior: Array
    has_classmates: Array

    @property
    def correct(self) -> Array:
        return jnp.where(self.classmates, self.probs, 0).sum(0)

    def gain(self, share: Array) -> Array:
        """log q(C|Y) / p(C). The only atom of a class is no evidence either way."""
        return jnp.log1p(share * jnp.where(self.has_classmates, self.correct / self.prior - 1, 0))


def leave_one_out_information(
    key: Array, channel: Channel, prior: Discrete, target: str, plan: Plan
) -> Estimate:
    if target != "class" or prior.given_labels is None:
        raise ValueError("method='leave_one_out' needs target='class' and atoms with labels")
    batch: Batch
    if has_gaussian_output(channel, prior):
        model = project(channel, prior, channel.input_noise)  # type: ignore[arg-type]
        noise, valid = model.noise, model.valid
        batch = GaussianBatch(model.signal.means, noise.weights, noise.means, factorize(noise.covs))
    else:
        form = channel.standard_form(prior.is_signed)
        means = form.means(prior.atoms)
        valid = prior.is_valid() & form.noise.is_valid(means)
        means = form.noise.floored(means, means.max(0))
        batch = CountedBatch(means) if channel.has_poisson_noise else AnyBatch(means, form.noise)
    weights = prior.weights / prior.weights.sum()
    value, stderr = _rule((weights, batch), (key, prior.labels), (plan, prior.num_classes))
    scale = jnp.where(valid & jnp.isfinite(value), 1, jnp.nan)
    classes = prior.sum_by_class(weights)
    entropy = -classes @ jnp.log(jnp.maximum(classes, tiny(classes)))
    return Estimate(value * scale, stderr * scale, value * scale, entropy * scale)


@closed_form
def _rule(model: tuple[Array, Batch], constants: Any, options: Any) -> tuple[Array, Array, Any]:
    (weights, batch), (key, labels), (plan, num_classes) = model, constants, options
    decode = functools.partial(_decode, labels, num_classes)
    sharpness, share, baseline = _choose_decoder(pilot_key(), plan, weights, batch, decode)

    def integrand(own: Array, u: Array, weight: Array) -> tuple[Array, Any]:
        def total(model: tuple[Array, Batch]) -> tuple[Array, Any]:
            weights, batch = model
            logits, ratio = batch.observe(weights, own, u)
            decoded = decode(weights, logits, own, sharpness)
            importance = weight * weights[own] * ratio
            series = (decoded.gain(share) - baseline) * importance
            return series.sum(), (series, decoded, importance)

        gradient, (series, decoded, importance) = eqx.filter_grad(total, has_aux=True)(model)
        if isinstance(batch, CountedBatch):
            # Counts have no pathwise derivative, but d/dr_i E f(Y) = E[f(Y + e_i) − f(Y)].
            steps = _gain_of_one_more_count(
                decoded, sharpness * batch.expansion(weights).natural, share
            )
            rates = gradient[1].rates.at[own].add((steps * importance).T)
            gradient = gradient[0], CountedBatch(rates)
        return series, gradient

    series, gradient = _over_draws(integrand, key, plan, weights, batch, 1)
    replicates = series + baseline
    return replicates.mean(), standard_error(replicates), gradient


def _choose_decoder(
    key: Array, plan: Plan, weights: Array, batch: Batch, decode: Callable[..., _Decoded]
) -> tuple[Array, Array, Array]:
    """The best sharpness and share on a pilot's draws, and the bound that they gave."""
    # Whole powers of 3 stay fixed as the atoms move, so the choice adds nothing to the gradient.
    level = 3 ** jnp.ceil(jnp.log(batch.spread(weights)) / math.log(3))
    sharpnesses = jnp.minimum(_SPREADS.astype(weights.dtype) / level, 1)
    shares = jnp.asarray(_SHARES, weights.dtype)

    def integrand(own: Array, u: Array, weight: Array) -> tuple[Array, Any]:
        logits, ratio = batch.observe(weights, own, u)
        gains = jax.vmap(lambda each: decode(weights, logits, own, each).gain(shares[:, None]))
        return gains(sharpnesses) * (weight * weights[own] * ratio), None

    draws = max(plan.num_samples // 4, min(plan.num_samples, _LEAST_PILOT_DRAWS))
    pilot = dataclasses.replace(plan, num_samples=draws, replicates=1)
    bounds = _over_draws(integrand, key, pilot, weights, batch, len(_SPREADS))[0].ravel()
    row, column = jnp.divmod(bounds.argmax(), len(_SHARES))
    return sharpnesses[row], shares[column], bounds.max()


def _over_draws(
    integrand: Callable, key: Array, plan: Plan, weights: Array, batch: Batch, copies: int
) -> tuple[Array, Any]:
    """`average` of `integrand(own, u, weight)`, which multiplies in the weight of `own` itself."""
    proposal = defensive_mixture(weights)
    cumulative = jnp.cumsum(proposal)

    def picked(u: Array, weight: Array) -> tuple[Array, Any]:
        own = categorical_quantile(u[0], cumulative)
        return integrand(own, u[1:], weight / proposal[own])

    width = (len(weights) + batch.dimension) * max(copies, batch.copies)
    return average(
        picked, key, plan, dimension=batch.dimension + 1, width=width, dtype=weights.dtype
    )


def _decode(
    labels: Array, num_classes: int, weights: Array, logits: Array, own: Array, sharpness: Array
) -> _Decoded:
    others = jnp.arange(len(weights))[:, None] != own
    classmates = labels[:, None] == labels[own]
    prior = jax.ops.segment_sum(weights, labels, num_classes)[labels[own]]
    rest = prior - weights[own]
    has_classmates = rest > 1e-6 * prior
    # Its classmates take over the weight of the atom left out, so that the class prior stays.
    boost = prior / jnp.where(has_classmates, rest, 1)
    top = jax.lax.stop_gradient(logits).max(0, where=others & (weights[:, None] > 0), initial=-1e30)
    likelihoods = jnp.exp(jnp.where(others, jnp.minimum(sharpness * (logits - top), 20), -jnp.inf))
    joint = likelihoods * weights[:, None] * jnp.where(classmates, boost, 1)
    probs = joint / jnp.maximum(joint.sum(0), 1e-18)
    return _Decoded(probs, classmates, jnp.where(has_classmates, prior, 1), has_classmates)


def _gain_of_one_more_count(decoded: _Decoded, natural: Array, share: Array) -> Array:
    """How `gain` changes, (m, draws), if the count in one row is one higher."""
    probs, correct = decoded.probs, decoded.correct
    contrast = probs * (decoded.classmates - correct)
    factors = jnp.exp(natural).T
    evidence = jnp.maximum(factors @ probs, tiny(probs))
    # Contrasts sum to 0, so 1 can be taken from each factor, which is more exact near 1.
    change = jnp.where(evidence > 0.5, jnp.expm1(natural).T @ contrast, factors @ contrast)
    change = jnp.clip(change / evidence, -correct, 1)
    decoder = share * correct + (1 - share) * decoded.prior
    return jnp.where(decoded.has_classmates, jnp.log1p(share * change / decoder), 0)
