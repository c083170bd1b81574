"""The Bregman matrix of any differentiable function (Wang et al., Definitions 2 to 4)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.draws import map_rows
from bregmi.core.factor import factorize
from bregmi.core.numerics import adjoint, common_dtype, compiled, symmetric, tiny
from bregmi.core.pytree import as_argument
from bregmi.core.settings import precise

Generator = Callable[[Array], Array]


@precise
def as_pair(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Two points of one shape and type."""
    x, y = checks.as_array("x", x), checks.as_array("y", y)
    checks.check_shape("y", y, x.shape)
    dtype = common_dtype(x, y)
    return x.astype(dtype), y.astype(dtype)


@precise
def bregman_matrix(F: Generator, x: ArrayLike, y: ArrayLike) -> Array:
    """D_F(x, y) = F(x) − F(y) − DF(y)(x − y), with the shape of F's value (eq 26).

    `x` and `y` are single points of any one shape; use `jax.vmap` for many. The result carries
    the rounding error of F(x) and F(y), so close points need float64 or `local_metric`.
    """
    x, y = as_pair(x, y)
    at_y, slope = jax.jvp(F, (y,), (x - y,))
    divergence = F(x) - at_y - slope
    checks.require("F", divergence, lambda d: d == d, "be defined at x and differentiable at y")
    return divergence


@precise
def local_metric(F: Generator, z: ArrayLike) -> Array:
    """D²F(z), the metric in D_F(z, z + dz) ≈ ½ dzᵀ D²F(z) dz (eq 27 to 32).

    Its shape is that of F's value, followed by that of `z` twice.
    """
    return jax.jacfwd(jax.jacfwd(F))(checks.as_array("z", z, real=True))


def precedes(
    a: ArrayLike, b: ArrayLike, *, cone: str = "orthant", tolerance: ArrayLike = 1e-5
) -> Array:
    """Whether a ⪯ b, meaning that b − a lies in the cone (eq 21). Neither order may hold.

    Args:
        a, b: arrays of one shape. `a` may also be the scalar 0.
        cone: "orthant" compares entry by entry, and "semidefinite" as symmetric matrices.
        tolerance: the rounding error to forgive, relative to the largest entry of `a` and `b`.
    """
    checks.check_choice("cone", cone, ("orthant", "semidefinite"))
    real = cone == "orthant"
    a, b = checks.as_array("a", a, real=real), checks.as_array("b", b, real=real)
    if a.shape != b.shape:
        checks.check_shape("a", a, b.shape, ())
        checks.require("a", a, lambda value: value == 0, "have the shape of b, or be 0")
    if not real and (b.ndim != 2 or b.shape[0] != b.shape[1]):
        raise ValueError(f"the semidefinite cone holds square matrices, but b has shape {b.shape}")
    tolerance = checks.as_array("tolerance", tolerance, real=True)
    checks.check_nonnegative("tolerance", tolerance)
    return _precedes(a, b, tolerance, cone)


@compiled("cone")
def _precedes(a: Array, b: Array, tolerance: Array, cone: str) -> Array:
    size = jnp.maximum(jnp.abs(a), jnp.abs(b)).max()
    gap = (b - a) / jnp.maximum(size, tiny(size))
    if cone == "orthant":
        return (gap >= -tolerance).all()
    # A Cholesky factor exists only strictly inside the cone, so the boundary needs some slack.
    slack = jnp.maximum(tolerance, 8 * len(gap) * jnp.finfo(size.dtype).eps)
    factor = factorize(symmetric(gap) + slack * jnp.eye(len(gap), dtype=gap.dtype))
    return jnp.isfinite(factor.half_logdet) & (jnp.abs(gap - adjoint(gap)) <= slack).all()


def _as_outcomes(x: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array]:
    x = checks.as_array("x", x)
    checks.check_shape("x", x, (None, *x.shape[1:]))
    uniform = np.full(len(x), 1 / len(x), jnp.finfo(x.dtype).dtype)
    weights = checks.as_array("weights", uniform if weights is None else weights, real=True)
    checks.check_shape("weights", weights, (len(x),))
    checks.check_weights("weights", weights)
    return x, weights


def bregman_risk(
    F: Generator, x: ArrayLike, estimates: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """E D_F(X, g) over the outcomes `x` (K, ...), which are equally likely by default.

    `estimates` holds g for each outcome, (K, ...), or one estimate for them all.
    """
    x, weights = _as_outcomes(x, weights)
    estimates = checks.as_array("estimates", estimates)
    checks.check_shape("estimates", estimates, x.shape, x.shape[1:])
    risk = _risk(as_argument(F), x, estimates, weights)
    checks.require("F", risk, lambda d: d == d, "be defined at x and differentiable at estimates")
    return risk


@compiled()
def _risk(F: Generator, x: Array, estimates: Array, weights: Array) -> Array:
    pairs = x, jnp.broadcast_to(estimates, x.shape)
    # Short chunks also keep clear of batches over 16,384, which jax 0.10 can miscompile on a CPU.
    each = map_rows(lambda pair: bregman_matrix(F, *pair), pairs, max(x[0].size, 256), None)
    return jnp.tensordot(weights / weights.sum(), each, 1)


def conditional_mean(
    x: ArrayLike, observed: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """E[X | observed] for each of the outcomes `x` (K, ...), given a number (K,) seen with each.

    Among estimates that depend on `observed` alone it has the least `bregman_risk`, in any
    ordering that makes D_F non-negative (Theorem 5). For a channel, use `posterior(...).mean`.
    """
    x, weights = _as_outcomes(x, weights)
    observed = jnp.asarray(observed)
    checks.check_shape("observed", observed, (len(x),))
    return _conditional_mean(x, observed, weights)


@compiled()
def _conditional_mean(x: Array, observed: Array, weights: Array) -> Array:
    groups = jnp.unique(observed, return_inverse=True, size=len(x))[1]
    weights = jnp.maximum(weights, 1e-30)  # an impossible observation gets its plain mean
    shares = weights / jax.ops.segment_sum(weights, groups, len(x))[groups]
    return jax.ops.segment_sum((shares * x.T).T, groups, len(x))[groups]
