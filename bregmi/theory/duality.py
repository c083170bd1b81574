"""Legendre duality of the Bregman matrix, entry by entry (Wang et al., Theorem 4, corrected)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.numerics import compiled, epsilon
from bregmi.core.pytree import as_argument
from bregmi.core.settings import precise
from bregmi.theory.bregman import Generator, as_pair, bregman_matrix

_NEWTON_STEPS = 200
_SHORTEST_STEP = 2.0**-60
# The point, the steps taken, whether the last one helped, and its length before damping.
_Search = tuple[Array, Array, Array, Array]


@precise
def inverse_gradient(f: Generator, slope: Array, start: Array) -> Array:
    """The x with ∇f(x) = `slope`, for a strictly convex f that is finite at `start`; else NaN."""

    def residual(x: Array) -> Array:
        value, gradient = jax.value_and_grad(f)(x)
        return jnp.where(jnp.isfinite(value), gradient - slope, jnp.nan)  # NaN outside the domain

    return jax.lax.custom_root(residual, start, _damped_newton, _solve)


def _solve(product: Callable[[Array], Array], right: Array) -> Array:
    def iterate(product: Callable[[Array], Array], right: Array) -> Array:
        return cg(product, right, tol=8 * epsilon(right))[0]

    # `cg` sets its tolerance from `right`, which reverse mode cannot transpose without this.
    return jax.lax.custom_linear_solve(product, right, iterate, symmetric=True)


def _damped_newton(residual: Callable[[Array], Array], start: Array) -> Array:
    def size(vector: Array) -> Array:
        return jnp.linalg.norm(vector.ravel())

    def step(state: _Search) -> _Search:
        x, count, _, _ = state
        error, curvature = jax.linearize(residual, x)
        direction = _solve(curvature, error)

        def no_better(length: Array) -> Array:
            return ~(size(residual(x - length * direction)) < size(error))

        length = jax.lax.while_loop(
            lambda t: (t > _SHORTEST_STEP) & no_better(t), lambda t: t / 2, jnp.ones((), x.dtype)
        )
        improves = length > _SHORTEST_STEP
        return jnp.where(improves, x - length * direction, x), count + 1, improves, size(direction)

    first = start, jnp.array(0), jnp.array(True), size(start)
    x, _, _, last = jax.lax.while_loop(lambda s: s[2] & (s[1] < _NEWTON_STEPS), step, first)
    # Where no root exists the search stalls too, but with Newton's step still long.
    reach = size(x) + size(start) + 1
    converged = (last <= epsilon(x) ** 0.5 * reach) & jnp.isfinite(residual(x)).all()
    return jnp.where(converged, x, jnp.nan)


def _conjugate(f: Generator, start: Array, slope: Array) -> Array:
    x = inverse_gradient(f, slope, jax.lax.stop_gradient(start))
    return (slope * x).sum() - f(x)


_compiled_conjugate = compiled()(_conjugate)


def legendre_conjugate(f: Generator, slope: ArrayLike, *, start: ArrayLike | None = None) -> Array:
    """f*(`slope`) = sup ⟨slope, x⟩ − f(x), for a smooth, strictly convex, scalar f.

    It is differentiable, and its gradient is the maximiser. `slope` must be a value of ∇f.

    Args:
        start: a point inside the domain of f, where Newton's method starts; by default all ones.
    """
    slope = checks.as_array("slope", slope, real=True)
    start = checks.as_array("start", jnp.ones_like(slope) if start is None else start, real=True)
    checks.check_shape("start", start, slope.shape)
    value = _compiled_conjugate(as_argument(f), start.astype(slope.dtype), slope)
    rule = "be strictly convex, be finite at start, and have slope among its gradients"
    checks.require("f", value, lambda v: v == v, rule)
    return value


def dual_bregman_matrix(F: Generator, x: ArrayLike, y: ArrayLike) -> Array:
    """D_f*(∇f(y), ∇f(x)) for each entry f of F, which equals `bregman_matrix(F, x, y)`.

    Each entry must be strictly convex, and has its own conjugate and its own dual points.
    """
    x, y = as_pair(checks.as_array("x", x, real=True), checks.as_array("y", y, real=True))
    divergence = _dual(as_argument(F), x, y)
    checks.require("F", divergence, lambda d: d == d, "be strictly convex in every entry")
    return divergence


@compiled()
def _dual(F: Generator, x: Array, y: Array) -> Array:
    value = jax.eval_shape(F, x)

    def of_entry(index: Array) -> Array:
        def f(point: Array) -> Array:
            return jnp.ravel(F(point))[index]

        slopes = jax.grad(f)(y), jax.grad(f)(x)
        return bregman_matrix(lambda slope: _conjugate(f, (x + y) / 2, slope), *slopes)

    return jax.lax.map(of_entry, jnp.arange(value.size)).reshape(value.shape)
