"""What all continuous priors share, once each component has been conditioned on each draw.

I(X;Y) = I(K;Y) + I(X;Y|K) for the component K. The first term, and I(C;Y), need only each
component's evidence and posterior mean, and come from the rule for mixtures.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon, tiny
from bregmi.core.xla import log_sum, unfused
from bregmi.estimators.labels import LabelInformation
from bregmi.inference.families import Family


def contrasts(
    family: Family, estimator: LabelInformation, probs: Array, means: Array, own: Array
) -> Array:
    """θ(μ̂_G) − θ(μ̂), (K, draws, m), from each component's probability and posterior mean."""
    origin = jnp.take_along_axis(means, own[None, :, None], 0, mode="clip")[0]

    def natural(offsets: Array, values: Array) -> Array:
        return family.natural(offsets, jnp.maximum(values, means.min(0)), origin)

    parts = unfused(probs[..., None] * (means - origin)), unfused(probs[..., None] * means)
    overall = natural(*(part.sum(0) for part in parts))
    if estimator.labels is None:
        return natural(means - origin, means) - overall
    mass = jnp.maximum(estimator.by_class(probs), tiny(probs))[..., None]
    return natural(*(estimator.by_class(part) / mass for part in parts))[estimator.labels] - overall


def leave_out_gap(
    estimator: LabelInformation, kept: Array, without: Array, own: Array, signal: bool
) -> Array:
    """Upper less lower bound, from log-evidences (K, draws) with and `without` a draw's own latent.

    Keeping it overstates the evidence of the draw's own component. That bounds I(X;Y) from below
    and I(C;Y) from above, for any proposal, and leaving it out gives the other bounds.
    """
    is_own = jnp.arange(len(kept))[:, None] == own
    joint = (
        jnp.stack([kept, jnp.where(is_own, without, kept)]) + jnp.log(estimator.weights)[:, None]
    )
    if not signal:
        same = (
            is_own
            if estimator.labels is None
            else estimator.labels[:, None] == estimator.labels[own]
        )
        joint = jnp.stack([jnp.where(same, joint, -jnp.inf), joint])
    scores = log_sum(joint.mT)
    scores = scores if signal else scores[0] - scores[1]
    return scores[0] - scores[1]


def weak_contrast_gain(weights: Array, offsets: Array, rates: Array | None) -> Array:
    """By how much to amplify `offsets` (K, S, m) from the mean `rates`; None is unit noise.

    Rounding loses differences that are small beside both the rate and its noise, but information
    is quadratic in them: it is that of the amplified ones, over the gain squared.
    """
    scale = 1 if rates is None else jnp.maximum(jnp.minimum(rates, jnp.sqrt(rates)), 1e-17)
    contrasts = (jnp.abs(offsets) / scale).max(-1)
    typical, largest = weights @ contrasts.mean(1), contrasts.max()
    gain = jnp.minimum(2 * epsilon(offsets) ** 0.5 / typical, 0.1 / largest)
    return jax.lax.stop_gradient(jnp.where((typical > 1e-18) & (gain > 1), gain, 1))
