"""Information about the component or class of a Gaussian mixture in m dimensions.

With responsibilities r_k, component scores s_k = −C_k⁻¹(y − μ_k), their mean s, and their mean
s_G within the class of component k (s_k itself if each component is a class),

    ∂I/∂μ_k = −E[r_k (s − s_G)]        ∂I/∂C_k = ½ E[r_k (s − s_G) s_kᵀ].

Chained through Φ, these are Coutts et al., Theorems 1 to 3, and Wang et al., eq 8 and 10. The
second is symmetric only in the mean, and is left so: with a one-sided push, whatever the components
have in common then cancels in each draw, which halves the variance at m = 32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, average
from bregmi.core.factor import Factor
from bregmi.core.fusion import unfused
from bregmi.core.numerics import diagonals, epsilon, tiny
from bregmi.core.sampling import normal_quantile
from bregmi.core.tiling import apply_own
from bregmi.inference.projection import Components
from bregmi.information.anchor import Anchor, anchor_of
from bregmi.information.bases import Expansion, Quadratic, Whitened, about
from bregmi.information.overlap import Overlap, Term, Weighed, can_expand
from bregmi.information.tiles import in_tiles

# The share of each covariance's slope that is transposed, which gives the least variance.
_TRANSPOSED = 0.15


def mixture_overlap(
    key: Array,
    plan: Plan,
    overlap: Overlap,
    mixture: Components,
    factor: Factor,
    repeat: Array | None,
    anchored: bool,
) -> Term:
    """I(G; Y) for a mixture whose covariances have this factor."""
    count, m = mixture.means.shape
    expands = count > max(m, 8) * (1 if overlap.labels is None else overlap.num_classes)
    estimate = functools.partial(_tiled_overlap, key, plan, repeat, anchored, expands)
    if not expands:
        return estimate(overlap, (mixture, factor))
    return in_tiles(estimate, overlap, (mixture, factor), m * m)


def _tiled_overlap(
    key: Array,
    plan: Plan,
    repeat: Array | None,
    anchored: bool,
    expands: bool,
    overlap: Overlap,
    components: tuple[Components, Factor],
) -> Term:
    mixture, factor = components
    means = mixture.means
    count, m = means.shape
    precision = factor.precision
    slopes = about(means, precision)
    anchor = anchor_of(overlap, mixture, factor) if anchored else None

    def moments(expand: Callable[..., Expansion], y: Array, own: Array, weight: Array) -> Any:
        expansion = expand(overlap, means, factor, slopes, y)
        weighed = overlap.weigh(expansion.log_likelihoods, own, weight)
        return weighed.with_gradient(_moments(expansion, weighed, overlap, y, anchor))

    kernel, width = functools.partial(moments, Whitened), count * (m + 1)
    if expands:
        reach = jnp.abs(means) + jnp.sqrt(diagonals(mixture.covs))
        size = (reach[:, None] * jnp.abs(precision) * reach[..., None]).sum((1, 2)).max()
        fast = functools.partial(moments, Quadratic)
        kernel = functools.partial(jax.lax.cond, can_expand(size), fast, kernel)
        width = max(count, len(overlap.as_tiles(means)) * m * m, width // 16)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own, normals = overlap.pick(u[0]), normal_quantile(u[1:])
        y = (means[own] + apply_own(factor.root, own, normals.T)).T
        return kernel(jnp.concatenate([y, jnp.ones_like(u[:1])]), own, weight)

    series, (weights_gradient, (cross, controls)) = average(
        integrand,
        key,
        plan,
        dimension=m + 1,
        width=max(width, m * m // 2),
        dtype=means.dtype,
        repeat=repeat,
    )
    covs_slope = -(_TRANSPOSED * cross[:, :-1] + (1 - _TRANSPOSED) * cross[:, :-1].mT) / 2
    gradient = Components(weights_gradient, -cross[:, -1], covs_slope)
    if anchor is not None:
        gradient = anchor.restore(gradient, controls, overlap, means, precision)
    return overlap.term(series, plan.num_samples, gradient)


def _moments(
    expansion: Expansion, weighed: Weighed, overlap: Overlap, y: Array, anchor: Anchor | None
) -> tuple[Array, Any]:
    """Σ_draws r_k (−s_k, 1) (s − s_G)ᵀ with the anchor's share taken out, and its other sums."""
    probs, importance = weighed.probs, weighed.importance
    sums = expansion.scores(probs)
    score, class_scores = sums.sum(0), None
    own: Array | float
    if overlap.labels is None:
        # A draw whose component is certain adds nothing but rounding error.
        counts, contrasts, own = probs.max(0) < 1 - 4 * epsilon(probs), sums, 1.0
        importance *= counts if anchor is None else counts | (anchor.share > 0)
    else:
        class_scores = sums / jnp.maximum(weighed.class_probs, tiny(sums))[:, None]
        contrasts, own = score - class_scores, 0.0
    controls = None
    if anchor is not None:
        controls = anchor.controls(y, weighed, score, class_scores)
        contrasts, own = contrasts + anchor.share * (anchor.slope @ y), own - anchor.share
    return expansion.cross(unfused(probs * importance), unfused(contrasts), own), controls
