"""A proposal for each component's latent normals, adapted to one observation.

Y informs at most m directions of the d latents. Along them the proposal is a Gauss-Newton fit,
which needs only m×m solves; across them it is the prior. Those other directions still bend the
measurements, so each particle's centre moves to undo that: a shear, which keeps volume.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import diagonals, epsilon, select
from bregmi.core.xla import inner
from bregmi.inference.sensor import Sensor
from bregmi.inference.streams import Stream

Decoder = Callable[[Array], Array]

_MAX_STEPS = 24
_SETTLED = 0.1  # nats gained by a step
_RETREAT = 0.3
_MOST_SHIFT = 3.0  # prior deviations; beyond them a shear has run away
# Student's t, because a Poisson posterior has one heavy tail and the fit is only approximate.
_FREEDOM = 8


def decode_all(decode: Decoder, latents: Array) -> Array:
    """Signals (K, S, n) from latents (K, S, d)."""
    return jax.vmap(decode, 1, 1)(latents)


class Fit(NamedTuple):
    """Each component linearised at a point near its mode, in r = min(m, d) directions."""

    point: Array  # (K, d)
    means: Array  # (K, m), at the point
    basis: Array  # (K, r, d), orthonormal rows or zeros
    slopes: Array  # (K, m, r), of the natural parameter along the basis
    weighted: Array  # the slopes times the likelihood's curvature
    factor: Factor  # of the posterior precision along the basis
    along: Array  # (K, r), the point's coordinates
    centre: Array  # (K, r), where one more step would go

    @property
    def stiffness(self) -> Array:
        """(K,), a bound on the likelihood's largest curvature in the latents."""
        return jnp.abs(self.slopes.mT @ self.weighted).sum(-1).max(-1)


class Problem(NamedTuple):
    """One observation `y` of signals `decode(latents)`, for latents of `shape` (K, d)."""

    sensor: Sensor
    decode: Decoder
    shape: tuple[int, int]
    y: Array

    def means(self, latents: Array) -> Array:
        return self.sensor.means(decode_all(self.decode, latents))

    def curvature(self, means: Array) -> Array:
        """In the natural parameter. The secant to y lets one step cross orders of magnitude."""
        if self.sensor.offset is None:
            return jnp.ones_like(means)
        logs = self.sensor.contrast(jnp.maximum(self.y, 1), means)
        return jnp.where((self.y > 0) & (logs != 0), (self.y - means) / logs, means)


class _Search(NamedTuple):
    number: Array | int
    settled: Array
    length: Array  # the share of the way from the best point to its goal
    trial: Array
    best: Array
    goal: Array
    record: Array  # the log-posterior at the best point
    means: Array
    slopes: Array


def typical_lift(sensor: Sensor, decode: Decoder, x: Array, d: int) -> Array | float:
    """How much the uninformed latents raise an intensity, (K, n), from prior draws `x` (K, S, n).

    A mode in many dimensions is darker than a typical draw, so the fit is made to lifted signals.
    """
    if sensor.offset is None or d <= len(sensor.phi):
        return 1.0
    centre = decode(jnp.zeros((len(x), d), x.dtype))
    ratio = jnp.where(centre > 0, jnp.clip(x.mean(1) / centre, 1, 4), 1)
    return ratio ** (1 - len(sensor.phi) / d)


def fit_modes(problem: Problem, lift: Array | float = 1.0) -> Fit:
    (count, d), y = problem.shape, problem.y
    point, means, slopes = _search(problem, lift)
    basis, along = jnp.broadcast_to(jnp.eye(d, dtype=y.dtype), (count, d, d)), point
    if d > len(y):
        basis = _orthonormal_rows(slopes)
        slopes, along = slopes @ basis.mT, inner(basis, point[:, None])
    weighted = slopes * problem.curvature(means)[..., None]
    factor = factorize(_regularised(slopes.mT @ weighted))
    centre = along + _solve(factor, inner(slopes, (y - means)[..., None], 1) - along)
    return Fit(point, means, basis, slopes, weighted, factor, along, centre)


def _search(problem: Problem, lift: Array | float) -> tuple[Array, Array, Array]:
    """A point near each mode, its mean measurements, and the slopes of their natural parameter.

    Gauss-Newton steps start from the prior's centre, and are shortened wherever they do not help.
    """
    sensor, decode, (count, d), y = problem
    rows = jnp.broadcast_to(sensor.phi, (count, *sensor.phi.shape))

    def step(state: _Search) -> _Search:
        z, record = state.trial, state.record
        x, pull = jax.vjp(lambda z: lift * decode(z), z)
        means, slopes = sensor.means(x), jax.vmap(pull, 1, 1)(rows)[0]
        slopes = slopes if sensor.offset is None else slopes / means[..., None]
        root = jnp.sqrt(problem.curvature(means))
        factor = factorize(_regularised((slopes @ slopes.mT) * root[..., None] * root[:, None]))
        solved = _solve(factor, (y - means) / root + root * inner(slopes, z[:, None]))
        goal = inner(slopes, (root * solved)[..., None], 1)
        score, move = (
            sensor.log_likelihood(y, means) - (z**2).sum(-1) / 2,
            ((goal - z) ** 2).sum(-1),
        )
        better = (score >= record) & (move < jnp.inf)
        # A component that is hopelessly behind need not settle, nor one that a shear will finish.
        enough = _SETTLED + 0.05 * jnp.maximum(record.max() - score - 10, 0)
        # A step that overshoots can gain little too, but the next one then promises much.
        promise = ((root * inner(slopes, (goal - z)[:, None])) ** 2).sum(-1) / 2
        close = (score - record < enough) & (promise < 10 * enough) | (
            move < (0.1 if d > len(y) else 1e-8)
        )
        settled = state.settled | better & close
        length = jnp.where(better, jnp.minimum(2 * state.length, 1), _RETREAT * state.length)
        best, goal = select(better[:, None], (z, goal), (state.best, state.goal))
        moving = ~settled & (state.number < _MAX_STEPS - 2) & (length > 1e-3)
        trial = jnp.where(moving[:, None], best + length[:, None] * (goal - best), best)
        record = jnp.where(better, score, record)
        return _Search(state.number + 1, settled, length, trial, best, goal, record, means, slopes)

    zeros, ones = jnp.zeros((count, d), y.dtype), jnp.ones(count, y.dtype)
    blank = (jnp.zeros((count, len(y), *rest), y.dtype) for rest in [(), (d,)])
    start = _Search(0, ones < 0, ones, zeros, zeros, zeros, -jnp.inf * ones, *blank)
    end = jax.lax.while_loop(lambda s: ~s.settled.all() & (s.number < _MAX_STEPS), step, start)
    return end.best, end.means, end.slopes


def _solve(factor: Factor, vectors: Array) -> Array:
    return inner(factor.whitener, inner(factor.whitener, vectors[:, None])[..., None], 1)


def mirrored_pairs(
    stream: Stream, problem: Problem, fit: Fit, normals: Array, given: Array | None = None
) -> tuple[Array, Array]:
    """Latents (K, 2 S, d), first halves first, and the log of prior over proposal at each.

    A pair keeps the uninformed part of its row of `normals` (K, S, d). Where `given` (K, S) is
    true, its first half is that row itself.
    """
    basis, factor, rank = fit.basis, fit.factor, fit.basis.shape[1]
    fresh = stream.normals((*normals.shape[:2], rank + _FREEDOM), normals.dtype)
    offsets = fresh[..., :rank] * jax.lax.rsqrt((fresh[..., rank:] ** 2).mean(-1))[..., None]
    along, centres = normals, fit.centre[:, None]
    if rank < normals.shape[-1]:
        along = normals @ basis.mT
        across = normals - along @ basis
        centres = _straightened(problem, fit, across)
        # A direction that the basis dropped moves nothing, so a spare normal stands for it.
        along += jnp.where(basis.any(-1)[:, None], 0, fresh[..., :rank])
    if given is not None:
        offsets = jnp.where(given[..., None], (along - centres) @ factor.root, offsets)
    signs = jnp.array([1, -1], normals.dtype)[:, None, None]
    along = centres[:, None] + signs * (offsets @ factor.whitener)[:, None]
    latents = along if rank == normals.shape[-1] else across[:, None] + along @ basis[:, None]
    power = (_FREEDOM + rank) / 2
    constant = math.lgamma(power) - math.lgamma(_FREEDOM / 2) - rank * math.log(_FREEDOM / 2) / 2
    density = constant - power * jnp.log1p((offsets**2).sum(-1) / _FREEDOM)
    ratios = -(along**2).sum(-1) / 2 - (density + factor.half_logdet[:, None])[:, None]
    return latents.reshape(len(normals), -1, normals.shape[-1]), ratios.reshape(len(normals), -1)


def _straightened(problem: Problem, fit: Fit, across: Array) -> Array:
    """Centres (K, S, r) that undo how `across` bends the measurements, to within their noise."""
    gain, centre = fit.weighted @ fit.factor.precision, fit.centre[:, None]
    rounds = jnp.clip(jnp.log(fit.stiffness.max() + 1) - 4, 1, _MAX_STEPS)

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        means = problem.means(across + state[1] @ fit.basis)
        bend = problem.sensor.contrast(means, fit.means[:, None])
        bend -= (state[1] - fit.along[:, None]) @ fit.slopes.mT
        shift = jnp.where(jnp.isfinite(bend), bend, 0) @ gain
        return state[0] + 1, centre - jnp.clip(shift, -_MOST_SHIFT, _MOST_SHIFT)

    start = jnp.broadcast_to(centre, (*across.shape[:2], centre.shape[-1]))
    return jax.lax.while_loop(lambda state: state[0] <= rounds, refine, (jnp.int32(1), start))[1]


def _regularised(gram: Array) -> Array:
    """I + `gram`, raised just enough to stay definite when it is huge and singular."""
    size = gram.shape[-1]
    extra = 1 + 8 * size * epsilon(gram) * diagonals(gram)
    return gram + extra[..., None] * jnp.eye(size, dtype=gram.dtype)


def _orthonormal_rows(rows: Array) -> Array:
    """Modified Gram-Schmidt on (K, m, d); a row that depends on earlier ones becomes zero."""
    least = 4 * epsilon(rows) * (rows**2).sum(-1) + 1e-30
    index = jnp.arange(rows.shape[1])[:, None]

    def step(i: Array, rows: Array) -> Array:
        square = (rows[:, i] ** 2).sum(-1)
        scale = jnp.where(square > least[:, i], jax.lax.rsqrt(square), 0)
        unit = (rows[:, i] * scale[:, None])[:, None]
        shares = jnp.where(index > i, inner(rows, unit)[..., None], 0)
        return jnp.where(index == i, unit, rows - shares * unit)

    return jax.lax.fori_loop(0, rows.shape[1], step, rows)
