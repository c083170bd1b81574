"""Control variates for mixtures whose components overlap heavily.

Each has mean zero, so the constants here affect the variance alone. They are fitted to the best
blends on image mixtures, where they cut it up to threefold.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.push import Components
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import tiny
from bregmi.core.xla import unfused
from bregmi.estimators.labels import LabelInformation, Responsibilities
from bregmi.estimators.mixture_scores import about


class GaussianControlVariate(NamedTuple):
    """The Gaussian with the mixture's mean and covariance, and its share κ of the control.

    The component scores are a perfect control for separated components, and this Gaussian's
    score is one for a mixture that overlaps into a single lump. A blend of the two is unbiased.
    """

    share: Array
    class_share: Array
    slope: Array  # its score is −slope @ (y, 1)

    def controls(
        self, y: Array, posterior: Responsibilities, score: Array, class_scores: Array | None
    ) -> tuple[Array, Array | None]:
        """Two sums over draws whose means are zero by Stein's identity.

        The first is of the gap between the mixture's score and the Gaussian's. The second is of
        p_c (u(p_c) s_c + ∇u(p_c)) for each class, where u cancels the most noise in its mean.
        """
        residual = unfused((score + self.slope @ y) * posterior.importance) @ y.T
        if class_scores is None:
            return residual, None
        p = posterior.class_probs[:, None]
        u = jnp.log(jnp.maximum(p, tiny(p))) + 1.6 * (1 - p * p)
        terms = p * (u * class_scores + (1 - 3.2 * p * p) * (class_scores - score))
        return residual, unfused(terms) @ posterior.importance

    def restore(
        self,
        gradient: Components,
        controls: Any,
        estimator: LabelInformation,
        means: Array,
        precisions: Array,
    ) -> Components:
        """Add the fitted Gaussian's exact gradient, and multiples of the `controls`."""
        residual, by_class = controls
        weights, lump_precision = estimator.weights[:, None], self.slope[:, :-1]
        turn = residual @ self.slope.T
        centred = means - estimator.weights @ means
        means_term = self.share * (centred @ (lump_precision + turn.T) + residual[:, -1])
        if by_class is not None:
            means_term -= (
                self.class_share * (by_class / estimator.class_weights[:, None])[estimator.labels]
            )
        covs_term = self.share * (lump_precision - precisions + turn) / 2
        return Components(
            gradient.weights,
            gradient.means + weights * means_term,
            gradient.covs + weights[..., None] * covs_term,
        )


def gaussian_control(
    estimator: LabelInformation, mixture: Components, factor: Factor
) -> GaussianControlVariate:
    weights = estimator.weights
    centre = weights @ mixture.means
    offsets = mixture.means - centre
    moments = mixture.covs + offsets[:, None] * offsets[..., None]
    covs = jnp.tensordot(weights, moments, 1)[None]
    if estimator.labels is not None:
        within = (weights / estimator.class_weights[estimator.labels])[:, None]
        means = estimator.by_class(within * offsets)
        spreads = (
            estimator.by_class(within[..., None] * moments) - means[:, None] * means[..., None]
        )
        pooled = jnp.tensordot(estimator.class_weights, spreads, 1)[None]
        covs = jnp.concatenate([covs, pooled, spreads])
    lumps = factorize(covs)
    # Two bounds on the information: their ratio passes 1 as the components separate.
    gap = lumps.half_logdet[0] - weights @ factor.half_logdet
    separation = gap / -(weights @ jnp.log(weights))
    share = jnp.where(separation < 1, 0.85 * jnp.exp(-1.7 * jnp.maximum(separation, 0)), 0)
    class_share = share
    if estimator.labels is not None:
        # The controls would drown the quiet gradient of classes that barely differ, and the
        # second helps only where they differ in covariance.
        gaps = lumps.half_logdet[:2] - estimator.class_weights @ lumps.half_logdet[2:] - 1e-3
        parts = jnp.stack([1.6 / (gap + 1e-3), 2.5]) * gaps
        share, class_share = share * jnp.where(parts > 0, jnp.minimum(parts, 1), 0)
    slope = about(centre[None], lumps.precision[:1])[0]
    return GaussianControlVariate(share, class_share, jnp.where(separation < 1, slope, 0))
