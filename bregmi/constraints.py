"""Constraints for `design`. Each is a projection: call it on Φ to get the nearest feasible matrix.

On a pytree of parameters, a constraint acts on each array. A sequence of these constraints is
met jointly, in any order; your own projections run where you place them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.factor import polar_factor
from bregmi.core.numerics import adjoint, compiled, norm, rms, symmetric, usable_rms
from bregmi.core.pytree import Pytree, as_argument

__all__ = ["box", "combine", "energy", "nonnegative", "orthonormal", "photon_budget", "unit_rows"]

Projection = Callable[[Any], Any]
_ROUNDS = 40
# As a share of the parameters' size. A shorter one is lost to rounding in float32, and a longer
# one meets bounds that a real step would not.
_TRIAL_STEP = 0.01


class Constraint(Pytree):
    """One of our projections. Its numbers are leaves, so new ones need no recompilation."""

    def __call__(self, params: Any) -> Any:
        return _project(self, checks.as_arrays("phi", params))

    def project(self, phi: Array) -> Array:
        raise NotImplementedError

    def allowed(self, phi: Array, direction: Array) -> Array:
        """The part of a `direction` from a feasible `phi` that the projection does not undo."""
        # Bounds and budgets act on each column alone, so each takes a step of its own size.
        return _by_trial_step(self.project, phi, direction, axis=0 if phi.ndim == 2 else None)


def _by_trial_step(project: Projection, params: Any, direction: Any, axis: int | None) -> Any:
    def length(leaf: Array) -> Array:
        return _TRIAL_STEP * usable_rms(leaf, axis, otherwise=usable_rms(leaf))

    def nudge(leaf: Array, way: Array) -> Array:
        return leaf + length(leaf) * (way / usable_rms(way, axis))

    def recover(leaf: Array, way: Array, moved: Array) -> Array:
        return ((moved - leaf) / length(leaf) * rms(way, axis)).astype(leaf.dtype)

    return jax.tree.map(recover, params, direction, project(jax.tree.map(nudge, params, direction)))


@compiled()
def _project(constraint: Constraint, params: Any) -> Any:
    return jax.tree.map(constraint.project, params)


class _Norm(Constraint):
    """Fixes a norm, by rescaling."""

    def goal(self) -> tuple[Array, int | None]:
        """The norm to reach, and the axis along which it is taken."""
        raise NotImplementedError

    def factor(self, phi: Array) -> Array:
        size, axis = self.goal()
        return size.astype(phi.real.dtype) / norm(phi, axis)

    def project(self, phi: Array) -> Array:
        (size, axis), factor = self.goal(), self.factor(phi)
        # Every direction is equally near to zero, so take the flat one.
        flat = size.astype(factor.dtype) / (phi.size if axis is None else phi.shape[axis]) ** 0.5
        is_zero = jnp.isinf(factor)
        return jnp.where(is_zero, flat, phi * jnp.where(is_zero, 0, factor))

    def allowed(self, phi: Array, direction: Array) -> Array:
        # A formula, as the error of a trial step would swamp the slopes of small features.
        axis = self.goal()[1]
        unit = phi / norm(phi, axis)
        return direction - unit * (unit.conj() * direction).real.sum(axis, keepdims=True)


class _Energy(_Norm):
    total: Array

    def goal(self) -> tuple[Array, int | None]:
        return jnp.sqrt(self.total), None


class _UnitRows(_Norm):
    def goal(self) -> tuple[Array, int | None]:
        return jnp.ones(()), -1


class _Orthonormal(Constraint):
    def project(self, phi: Array) -> Array:
        if phi.ndim != 2 or phi.shape[0] > phi.shape[1]:
            raise ValueError(f"orthonormal rows need a wide matrix, but phi has shape {phi.shape}")
        return polar_factor(phi)

    def allowed(self, phi: Array, direction: Array) -> Array:
        return direction - symmetric(direction @ adjoint(phi)) @ phi


def _real(phi: Array) -> Array:
    if jnp.iscomplexobj(phi):
        raise ValueError("bounds and photon budgets need a real phi, but it is complex")
    return phi


class _Nonnegative(Constraint):
    def project(self, phi: Array) -> Array:
        return jnp.maximum(_real(phi), 0)


class _Box(Constraint):
    low: Array
    high: Array

    def project(self, phi: Array) -> Array:
        return jnp.clip(_real(phi), self.low.astype(phi.dtype), self.high.astype(phi.dtype))


class _PhotonBudget(Constraint):
    def project(self, phi: Array, low: Array | float = 0.0, high: Array | float = 1.0) -> Array:
        """Lower each column by the least amount that brings its sum, within the bounds, to 1."""
        phi = _real(phi)

        def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (interval[0] + interval[1]) / 2
            over = jnp.clip(phi - middle, low, high).sum(0) > 1
            return jnp.where(over, middle, interval[0]), jnp.where(over, interval[1], middle)

        # Measuring from each column's top keeps the search exact however large the entries are.
        top = jnp.maximum(phi.max(0), 0)
        within = jnp.clip(phi, low, high)
        phi = phi - top
        start = -jnp.minimum(top, jnp.where(jnp.all(high >= 1), 1, jnp.inf)), jnp.zeros_like(top)
        level = jax.lax.fori_loop(0, jnp.finfo(phi.dtype).nmant + 2, halve, start)[1]
        return jnp.where(within.sum(0) > 1, jnp.clip(phi - level, low, high), within)


class _Joint(Constraint):
    """Bounds, a budget and a norm at once.

    The nearest point of a convex set with a given norm is the set's projection of a multiple of Φ.
    """

    limits: tuple[Constraint, ...]
    norm: _Norm | None

    def _limit(self, phi: Array) -> Array:
        low, high = jnp.array(-jnp.inf, phi.dtype), jnp.array(jnp.inf, phi.dtype)
        for limit in self.limits:
            box = limit if isinstance(limit, _Box) else _Box(jnp.zeros_like(low), high)
            low = jnp.maximum(low, box.low.astype(phi.dtype))
            high = jnp.minimum(high, box.high.astype(phi.dtype))
        if any(isinstance(limit, _PhotonBudget) for limit in self.limits):
            return _PhotonBudget().project(phi, low, high)
        return _Box(low, high).project(phi)

    def project(self, phi: Array) -> Array:
        fixed = self.norm
        if fixed is None:
            return self._limit(phi)
        if all(isinstance(limit, _Nonnegative) for limit in self.limits):
            return fixed.project(self._limit(phi))

        def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (interval[0] + interval[1]) / 2
            short = fixed.factor(self._limit(phi * jnp.exp(middle))) > 1
            return jnp.where(short, middle, interval[0]), jnp.where(short, interval[1], middle)

        phi = fixed.project(phi)
        reach = jnp.full_like(fixed.factor(phi), 16)
        return self._limit(phi * jnp.exp(jax.lax.fori_loop(0, _ROUNDS, halve, (-reach, reach))[1]))

    def allowed(self, phi: Array, direction: Array) -> Array:
        if self.norm is None:
            return super().allowed(phi, direction)
        if all(isinstance(limit, _Nonnegative) for limit in self.limits):
            return _Nonnegative().allowed(phi, self.norm.allowed(phi, direction))
        return _by_trial_step(self.project, phi, direction, axis=None)

    def is_met(self, phi: Array) -> Array:
        """Whether a projected `phi` meets every part, which it cannot if they conflict."""
        parts = self.limits if self.norm is None else (*self.limits, self.norm)
        moves = [jnp.abs(part.project(phi) - phi).max() for part in parts]
        return jnp.stack(moves).max() <= 1e-3 * jnp.abs(phi).max()


class _Chain(Pytree):
    steps: tuple[Projection, ...]

    @property
    def parts(self) -> list[Projection]:
        """The projections from which `combine` makes this chain."""
        return _flatten(self.steps)

    def __call__(self, params: Any) -> Any:
        for step in self.steps:
            params = step(params)
        return params

    def allowed(self, params: Any, direction: Any) -> Any:
        """The part of a `direction` from feasible `params` that the projection does not undo."""
        if not self.steps:
            return direction
        if len(self.steps) == 1 and isinstance(self.steps[0], Constraint):
            return jax.tree.map(self.steps[0].allowed, params, direction)
        return _by_trial_step(self, params, direction, axis=None)

    @property
    def is_custom(self) -> bool:
        """Whether any step is a user's own projection."""
        return not all(isinstance(step, Constraint) for step in self.steps)

    @property
    def has_corners(self) -> bool:
        """Whether it confines Φ to a polytope, many of whose corners can be local optima."""
        return any(isinstance(part, _Box | _PhotonBudget) for part in _flatten(self))

    def is_met(self, params: Any) -> Array:
        joints = [step for step in self.steps[-1:] if isinstance(step, _Joint)]
        return jnp.array([j.is_met(x) for j in joints for x in jax.tree.leaves(params)]).all()


def energy(total: ArrayLike) -> Constraint:
    """tr ΦΦᴴ = `total`."""
    total = checks.as_array("total", total, real=True)
    checks.check_shape("total", total, ())
    checks.require("total", total, lambda value: value > 0, "be positive")
    return _Energy(total)


def unit_rows() -> Constraint:
    """Each row has norm 1."""
    return _UnitRows()


def orthonormal() -> Constraint:
    """ΦΦᴴ = I. It does not combine with bounds, so it does not serve a Poisson channel."""
    return _Orthonormal()


def nonnegative() -> Constraint:
    """Φ ≥ 0."""
    return _Nonnegative()


def box(low: ArrayLike, high: ArrayLike) -> Constraint:
    """`low` ≤ Φ ≤ `high`, as scalars or arrays that broadcast to Φ. They may be infinite."""
    low, high = jnp.asarray(low, float), jnp.asarray(high, float)
    checks.require("low", low <= high, lambda ordered: ordered, "not exceed high, nor be NaN")
    return _Box(low, high)


def photon_budget() -> Constraint:
    """Φ ≥ 0 and each column sums to at most 1: a photon reaches at most one detector."""
    return _PhotonBudget()


def combine(constraints: Projection | Sequence[Projection]) -> _Chain:
    """One projection from a sequence of them, as `design` applies it."""
    steps: list[Projection] = []
    for ours, group in itertools.groupby(
        _flatten(constraints), lambda c: isinstance(c, Constraint)
    ):
        run = list(group)
        steps += [_join(run)] if ours else map(as_argument, run)
    return _Chain(tuple(steps))


def _flatten(constraints: Any) -> list[Any]:
    if isinstance(constraints, _Chain):
        return constraints.parts
    if isinstance(constraints, _Joint):
        return [*constraints.limits, *([] if constraints.norm is None else [constraints.norm])]
    if isinstance(constraints, list | tuple):
        return [each for part in constraints for each in _flatten(part)]
    if constraints in (energy, unit_rows, orthonormal, nonnegative, box, photon_budget):
        raise ValueError(f"constraint {constraints.__name__} must be called, as in unit_rows()")
    if not callable(constraints):
        raise ValueError(f"constraint must be a projection or a sequence, not {constraints!r}")
    return [constraints]


def _join(run: list[Any]) -> Constraint:
    if len(run) == 1:
        return run[0]
    norms = [each for each in run if isinstance(each, _Norm)]
    if len(norms) > 1 or any(isinstance(each, _Orthonormal) for each in run):
        raise ValueError(
            "constraint can hold one of energy and unit_rows, with any bounds, or orthonormal "
            "alone. A Poisson channel is always bounded below by 0"
        )
    return _Joint(tuple(c for c in run if not isinstance(c, _Norm)), norms[0] if norms else None)
