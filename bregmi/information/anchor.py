"""A control variate for mixtures whose components overlap heavily."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import symmetric, unfused
from bregmi.inference.projection import Components
from bregmi.information.bases import about


class Anchor(NamedTuple):
    """The Gaussian with the mixture's mean and covariance, and its share κ of the control.

    The component scores are a perfect control for separated components, and this Gaussian's
    score is one for a mixture that overlaps into a single lump. A blend of the two is unbiased.
    """

    share: Array
    score: Array  # its score is −score @ (y, 1)


def anchor_of(weights: Array, means: Array, factor: Factor) -> Anchor:
    centre = weights @ means
    columns = jnp.concatenate([factor.root, (means - centre)[..., None]], -1)
    columns = unfused(columns * jnp.sqrt(weights)[:, None, None])
    lump = factorize(jnp.tensordot(columns, columns, ((0, 2), (0, 2))))
    # Two bounds on the information: their ratio passes 1 as the components separate. The curve
    # is fitted to the best blend on image mixtures, where it cuts the variance up to threefold.
    separation = (lump.half_logdet - weights @ factor.half_logdet) / -(weights @ jnp.log(weights))
    blends = separation < 1
    share = jnp.where(blends, 0.85 * jnp.exp(-1.7 * jnp.maximum(separation, 0)), 0)
    return Anchor(share, jnp.where(blends, about(centre[None], lump.precision[None])[0], 0))


def restore_anchor(
    gradient: Components, anchor: Anchor, residual: Array, model: Components
) -> Components:
    """Add the anchor's exact gradient, and a multiple of the `residual`, whose mean is zero."""
    weights, means, precisions = model
    shares, lump_precision = anchor.share * weights[:, None], anchor.score[:, :-1]
    pulls = means @ lump_precision + anchor.score[:, -1]
    slope = residual @ anchor.score.T
    centred = means - weights @ means
    means_term = pulls + residual[:, -1] + centred @ slope.T
    covs_term = (lump_precision - precisions + symmetric(slope)) / 2
    return Components(
        gradient.weights,
        gradient.means + shares * means_term,
        gradient.covs + shares[..., None] * covs_term,
    )
