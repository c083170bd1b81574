"""A true lower bound under any prior, and the exact gradient of that bound.

The prior is replaced by S of its draws. For the signal, information is concave in the law of the
input, so that of the draws is on average no greater than the prior's. This is the contrastive bound
of van den Oord et al. (2018), and it cannot pass log S. For the class, each draw is decoded by the
others, as in `leave_one_out`. For the nuisance, its own draws are the classes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import Plan
from bregmi.core.pytree import assemble, unchecked_replace
from bregmi.estimators.leave_one_out import leave_one_out_information
from bregmi.estimators.result import Estimate, standard_error
from bregmi.priors import Discrete, Prior
from bregmi.priors.discrete import SignedAtoms

_DRAWS = 2048  # more raise the ceiling by their logarithm, and the cost in proportion
_NUISANCES = 32  # draws of each component of the input noise


def lower_bound(
    exact: Callable[..., Estimate],
    key: Array,
    channel: Channel,
    prior: Prior,
    target: str,
    plan: Plan,
) -> Estimate:
    """`exact` is the estimator for atoms on this channel."""
    reason = "this prior's draws are not differentiable in that parameter"
    prior = prior.held(lambda tree: no_derivative(tree, reason))
    one = Plan(plan.per_replicate, 1, plan.mesh)

    def bound(key: Array) -> Array:
        signal_key, noise_key, draw_key = jax.random.split(key, 3)
        atoms = _drawn(signal_key, prior, _draws_each(prior))
        if target == "nuisance":
            alone = unchecked_replace(channel, input_noise=None)
            sums = _with_nuisance(noise_key, prior, channel.input_noise)
            return leave_one_out_information(draw_key, alone, sums, "class", one).value
        estimator = exact if target == "signal" else leave_one_out_information
        return estimator(draw_key, channel, atoms, target, one).value

    # The draws of a replicate share their atoms, so each replicate has its own.
    values = jax.lax.map(bound, jax.random.split(key, plan.replicates))
    value = values.mean() + prior.missed_slope()
    return Estimate(value, standard_error(jax.lax.stop_gradient(values)), value, jnp.inf + value)


def signal_ceiling(prior: Prior) -> Array:
    """The most that the bound on I(X;Y) can show: the entropy of its draws."""
    return jax.scipy.special.entr(prior.weights).sum() + jnp.log(_draws_each(prior))


def _draws_each(prior: Prior) -> int:
    return max(_DRAWS // len(prior.weights), 16)


def _drawn(key: Array, prior: Prior, count: int) -> Discrete:
    """`count` draws of each component, as atoms."""
    return assemble(
        SignedAtoms if prior.is_signed else Discrete,
        weights=jnp.repeat(prior.weights / count, count),
        labels=jnp.repeat(prior.labels, count),
        num_classes=prior.num_classes,
        atoms=prior.reparameterized_draws(key, count).reshape(-1, prior.dimension),
    )


def _with_nuisance(key: Array, prior: Prior, source: Prior) -> Discrete:
    """Atoms x + n, whose class is which draw n is. Each has its own x."""
    signal_key, noise_key = jax.random.split(key)
    noise = _drawn(noise_key, source, _NUISANCES)
    kinds = len(noise.weights)
    each = max(_DRAWS // (kinds * len(prior.weights)), 4)
    signal = _drawn(signal_key, prior, each * kinds)
    labels = jnp.arange(len(signal.weights)) % kinds
    weights, atoms = (
        signal.weights * kinds * noise.weights[labels],
        signal.atoms + noise.atoms[labels],
    )
    return assemble(Discrete, weights=weights, labels=labels, num_classes=kinds, atoms=atoms)
