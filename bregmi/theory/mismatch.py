"""Relative entropy from mismatched estimation (Wang et al., Theorem 8)."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.conditioners.push import Components, Source, locations
from bregmi.core import checks, covariance, gaussian
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import Plan, average
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import common_dtype, common_precision, compiled, diagonals, epsilon
from bregmi.core.sampling import categorical_quantile, normal_quantile
from bregmi.core.tiling import apply_own
from bregmi.priors import Discrete, GaussianMixture, LogNormalMixture, Prior

MAX_FEATURES = 1024
# The integrand is smooth in log γ and decays at both ends, so the trapezoid rule converges fast.
_STEP = 0.75
_LEAST_SNR = 1e-3  # divided by n, which bounds the largest variance


def relative_entropy(key: Array, p: Prior, q: Prior, *, num_samples: int = 2**17) -> Array:
    """D(p ‖ q) in nats: ½ ∫ E_p ‖E_p[X|Y] − E_q[X|Y]‖² dγ, where Y = √γ X + N.

    The result is infinite where p puts mass on a set that q does not. In float32, a component that
    is under 1% as wide in some oblique direction as along the features counts as singular.

    Args:
        p, q: real `GaussianMixture` or `Discrete` priors, or two `LogNormalMixture` ones, with the
            same features, at most 1,024.
        num_samples: draws in total, shared among the values of γ.
    """
    if isinstance(p, LogNormalMixture) and isinstance(q, LogNormalMixture):
        p, q = p.logarithm, q.logarithm  # an invertible map keeps the divergence
    for name, prior in (("p", p), ("q", q)):
        if not isinstance(prior, GaussianMixture | Discrete) or common_dtype(prior).kind == "c":
            raise ValueError(
                f"{name} must be a real GaussianMixture or Discrete, unless both are log-normal"
            )
    if p.dimension != q.dimension:
        raise ValueError(f"p has {p.dimension} features, but q has {q.dimension}")
    checks.as_count("the number of features", p.dimension, high=MAX_FEATURES)
    count = checks.as_count("num_samples", num_samples)
    p, q = no_derivative((p, q), "relative_entropy has no derivative")
    return _relative_entropy(checks.as_key(key), cast(Source, p), cast(Source, q), count)


def _standardized(p: Source, q: Source) -> list[Components]:
    """Both priors in units where no feature's variance passes 1, which leaves D(p ‖ q) as it is."""
    n, centre = p.dimension, p.weights @ locations(p)

    def centred(prior: Source) -> Components:
        means = locations(prior) - centre
        is_atoms = isinstance(prior, Discrete)
        covs = jnp.zeros((1, n, n), means.dtype) if is_atoms else covariance.dense(prior.covs, n)  # type: ignore[union-attr]
        return Components(prior.weights / prior.weights.sum(), means, covs)

    pair = [centred(p), centred(q)]
    spread = jnp.sqrt(sum(w @ (means**2 + diagonals(covs)) for w, means, covs in pair))
    spread = jnp.where(spread > 0, spread, 1)
    return [Components(w, m / spread, covs / spread / spread[:, None]) for w, m, covs in pair]


def _score(mixture: Components, factor: Factor, origin: Array, offset: Array) -> Array:
    """∇ log p(y) at y = `origin` + `offset`, (n, draws). The two stay apart to spare rounding."""
    white = factor.whitener @ (origin - mixture.means[..., None] + offset)
    logs = gaussian.log_density(white, factor.half_logdet[:, None], 1)
    probs = jax.nn.softmax(jnp.log(mixture.weights)[:, None] + logs, 0)
    return -(probs[:, None] * (factor.whitener.mT @ white)).sum(0)


@compiled("count")
def _relative_entropy(key: Array, p: Source, q: Source, count: int) -> Array:
    valid = p.is_valid() & q.is_valid()
    true, assumed = _standardized(*common_precision((p, q)))
    n, dtype, eps = p.dimension, true.means.dtype, epsilon(true.means)
    snrs = np.exp(np.arange(np.log(_LEAST_SNR / n), -2 * np.log(eps), _STEP))
    plan = Plan(-(-count // len(snrs)))
    # Rare components are drawn more often: they may be the ones that q misses.
    proposal = 0.9 * true.weights + 0.1 / len(true.weights)
    cumulative = jnp.cumsum(proposal)
    width = n * (len(true.weights) + len(assumed.weights) + n)

    def at_snr(node: tuple[Array, Array]) -> tuple[Array, Array]:
        snr, node_key = node
        covs = jnp.concatenate([true.covs, assumed.covs]) + jnp.eye(n, dtype=dtype) / snr
        factor, split = factorize(covs), len(true.covs)
        of_p, of_q = (jax.tree.map(lambda x, s=s: x[s], factor) for s in np.s_[:split, split:])

        def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
            own = categorical_quantile(u[0], cumulative)
            # Atoms share one root.
            offsets = apply_own(of_p.root, jnp.minimum(own, split - 1), normal_quantile(u[1:]).T)
            y = true.means[own].T, offsets.T
            # Tweedie's formula: the conditional means differ by 1/γ times the scores' difference.
            gap = _score(true, of_p, *y) - _score(assumed, of_q, *y)
            return (gap**2).sum(0) * weight * (true.weights / proposal)[own] / (2 * snr), None

        height = average(integrand, node_key, plan, dimension=n + 1, width=width, dtype=dtype)[0]
        return height[0], (diagonals(factor.root) ** 2 > 100 * eps * diagonals(covs)).all()

    nodes = jnp.asarray(snrs, dtype), jax.random.split(key, len(snrs))
    heights, resolved = jax.lax.map(at_snr, nodes)
    # Once the noise is lost in the rounding of a singular covariance, later nodes mean nothing.
    end = jnp.cumprod(resolved).sum()
    heights = jnp.where(jnp.arange(len(snrs)) < end, heights, 0)
    last, earlier = heights[end - 1], heights[end - 3]
    # Past either end the integrand falls geometrically, unless the integral diverges.
    total = _STEP * (heights.sum() + (heights[0] + last) / np.expm1(_STEP))
    diverges = (last > 0.6 * earlier) & (last > 1000 * eps * total) & (last > 10 * eps)
    return jnp.where(valid, jnp.where(diverges, jnp.inf, total), jnp.nan)
