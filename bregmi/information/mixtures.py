"""Information about the component or class of a Gaussian mixture in m dimensions.

With responsibilities r_k, component scores s_k = −C_k⁻¹(y − μ_k), their mean s, and their mean
s_G within the class of component k (s_k itself if each component is a class),

    ∂I/∂μ_k = −E[r_k (s − s_G)]        ∂I/∂C_k = ½ sym E[r_k s_k (s − s_G)ᵀ].

Chained through Φ, these are Coutts et al., Theorems 1 to 3, and Wang et al., eq 8 and 10.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, average
from bregmi.core.factor import Factor
from bregmi.core.numerics import epsilon, symmetric, tiny, unfused
from bregmi.core.sampling import normal_quantile
from bregmi.inference.projection import Components
from bregmi.information.anchor import Anchor, anchor_of, restore_anchor
from bregmi.information.bases import Expansion, Quadratic, Whitened, about, whitened_slopes
from bregmi.information.overlap import Overlap, Term, Weighed, can_expand

Moments = tuple[Array, Array | None, Array | None]


def mixture_overlap(
    key: Array,
    plan: Plan,
    overlap: Overlap,
    means: Array,
    factor: Factor,
    repeat: Array | None,
    anchored: bool,
) -> Term:
    """I(G; Y) for components with these means and factored covariances."""
    count, m = means.shape
    precision = factor.precision
    anchor = anchor_of(overlap.weights, means, factor) if anchored else None

    def moments(expand: Callable[[Array], Expansion], y: Array, own: Array, weight: Array) -> Any:
        expansion = expand(y)
        weighed = overlap.weigh(expansion.log_likelihoods, own, weight)
        if overlap.labels is None:
            return weighed.with_gradient(_component_moments(expansion, weighed, y, anchor))
        return weighed.with_gradient(_class_moments(expansion, weighed, overlap))

    kernel = functools.partial(moments, functools.partial(Whitened, means, factor))
    slopes, width = whitened_slopes(factor), count * (m + 1)
    classes = 1 if overlap.labels is None else overlap.num_classes
    if count > max(m, 8) * classes:
        reach = jnp.abs(means) + jnp.sqrt(unfused((factor.root**2).sum(-1)))
        size = (reach[:, None] * jnp.abs(precision) * reach[..., None]).sum((1, 2)).max()
        expands, fast_slopes = can_expand(size), about(means, precision)
        fast = functools.partial(Quadratic, means, fast_slopes, factor.half_logdet)
        kernel = functools.partial(jax.lax.cond, expands, functools.partial(moments, fast), kernel)
        slopes = jnp.where(expands, fast_slopes, slopes)
        width = max(count, classes * m * m, width // 16)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own, normals = overlap.pick(u[0]), normal_quantile(u[1:])
        y = means[own].T + jnp.einsum("dij,jd->id", factor.root[own], normals)
        return kernel(jnp.concatenate([y, jnp.ones_like(u[:1])]), own, weight)

    series, (weights_gradient, (cross, square, residual)) = average(
        integrand,
        key,
        plan,
        dimension=m + 1,
        width=max(width, m * m // 2),
        dtype=means.dtype,
        repeat=repeat,
    )
    if square is not None:
        cross += square @ slopes.mT * (1 if anchor is None else 1 - anchor.share)
    gradient = Components(weights_gradient, -cross[:, -1], -symmetric(slopes @ cross) / 2)
    if anchor is not None:
        model = Components(overlap.weights, means, precision)
        gradient = restore_anchor(gradient, anchor, residual, model)
    return overlap.term(series, plan.num_samples, gradient)


def _component_moments(
    expansion: Expansion, weighed: Weighed, y: Array, anchor: Anchor | None
) -> Moments:
    probs, importance, score = weighed.probs, weighed.importance, expansion.score(weighed.probs)
    # A draw whose component is certain adds nothing but rounding error.
    counts = probs.max(0) < 1 - 4 * epsilon(probs)
    residual = None
    if anchor is not None:
        counts |= anchor.share > 0
        lump_score = -anchor.score @ y
        residual = unfused((score - lump_score) * importance) @ y.T
        score -= anchor.share * lump_score
    shares = unfused(probs * (importance * counts))
    return expansion.cross(shares, score), expansion.square(shares), residual


def _class_moments(expansion: Expansion, weighed: Weighed, overlap: Overlap) -> Moments:
    sums = expansion.class_scores(weighed.probs, overlap)
    scores = sums / jnp.maximum(weighed.class_probs, tiny(sums))[:, None]
    contrasts = unfused((sums.sum(0) - scores) * weighed.importance)
    return expansion.class_cross(weighed.probs, contrasts, overlap), None, None
