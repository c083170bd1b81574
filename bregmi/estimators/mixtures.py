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

from bregmi.conditioners.push import Components
from bregmi.core.draws import Plan, average
from bregmi.core.factor import Factor
from bregmi.core.numerics import diagonals, epsilon, tiny
from bregmi.core.sampling import normal_quantile
from bregmi.core.tiling import apply_own
from bregmi.core.xla import unfused
from bregmi.estimators.control_variates import GaussianControlVariate, gaussian_control
from bregmi.estimators.labels import LabelInformation, Responsibilities, Term, can_expand
from bregmi.estimators.mixture_scores import MixtureScores, Quadratic, Whitened, about
from bregmi.estimators.tiles import in_tiles

# The share of each covariance's slope that is transposed, which gives the least variance.
_TRANSPOSED = 0.15


def mixture_information(
    key: Array,
    plan: Plan,
    estimator: LabelInformation,
    mixture: Components,
    factor: Factor,
    repeat: Array | None,
    controlled: bool,
) -> Term:
    """I(G; Y) for a mixture whose covariances have this factor."""
    count, m = mixture.means.shape
    expands = count > max(m, 8) * (1 if estimator.labels is None else estimator.num_classes)
    estimate = functools.partial(_tiled_information, key, plan, repeat, controlled, expands)
    if not expands:
        return estimate(estimator, (mixture, factor))
    return in_tiles(estimate, estimator, (mixture, factor), m * m)


def _tiled_information(
    key: Array,
    plan: Plan,
    repeat: Array | None,
    controlled: bool,
    expands: bool,
    estimator: LabelInformation,
    components: tuple[Components, Factor],
) -> Term:
    mixture, factor = components
    means = mixture.means
    count, m = means.shape
    precision = factor.precision
    slopes = about(means, precision)
    control = gaussian_control(estimator, mixture, factor) if controlled else None

    def moments(kind: Callable[..., MixtureScores], y: Array, own: Array, weight: Array) -> Any:
        scores = kind(estimator, means, factor, slopes, y)
        posterior = estimator.weigh(scores.log_likelihoods, own, weight)
        return posterior.with_gradient(_moments(scores, posterior, estimator, y, control))

    kernel, width = functools.partial(moments, Whitened), count * (m + 1)
    if expands:
        reach = jnp.abs(means) + jnp.sqrt(diagonals(mixture.covs))
        size = (reach[:, None] * jnp.abs(precision) * reach[..., None]).sum((1, 2)).max()
        fast = functools.partial(moments, Quadratic)
        kernel = functools.partial(jax.lax.cond, can_expand(size), fast, kernel)
        width = max(count, len(estimator.as_tiles(means)) * m * m, width // 16)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own, normals = estimator.pick(u[0]), normal_quantile(u[1:])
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
    if control is not None:
        gradient = control.restore(gradient, controls, estimator, means, precision)
    return estimator.term(series, plan.num_samples, gradient)


def _moments(
    scores: MixtureScores,
    posterior: Responsibilities,
    estimator: LabelInformation,
    y: Array,
    control: GaussianControlVariate | None,
) -> tuple[Array, Any]:
    """Σ_draws r_k (−s_k, 1) (s − s_G)ᵀ less the control's share, and the control's own sums."""
    probs, importance = posterior.probs, posterior.importance
    sums = scores.scores(probs)
    score, class_scores = sums.sum(0), None
    own: Array | float
    if estimator.labels is None:
        # A draw whose component is certain adds nothing but rounding error.
        counts, contrasts, own = probs.max(0) < 1 - 4 * epsilon(probs), sums, 1.0
        importance *= counts if control is None else counts | (control.share > 0)
    else:
        class_scores = sums / jnp.maximum(posterior.class_probs, tiny(sums))[:, None]
        contrasts, own = score - class_scores, 0.0
    controls = None
    if control is not None:
        controls = control.controls(y, posterior, score, class_scores)
        contrasts, own = contrasts + control.share * (control.slope @ y), own - control.share
    return scores.cross(unfused(probs * importance), unfused(contrasts), own), controls
