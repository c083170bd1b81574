"""An importance proposal for each component's latent normals, fitted to one observation.

Y informs at most m directions of the d latents. Along them the proposal is Student's t about a
Gauss-Newton fit, and across them it is the prior. The other directions still bend the
measurements, so each particle's centre moves to undo that. The move is a shear, which keeps
volume, so the proposal's density stays exact.

All components use the same random numbers, so errors cancel between components that are alike.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.latents import LatentModel, floored_means
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import diagonals, epsilon, select, tiny
from bregmi.core.xla import inner

# These shape the proposal alone: a poor choice costs particles, which the estimators notice.
_MAX_STEPS = 48  # heavy tails in eight dimensions take about 20
_SETTLED = 0.1  # nats gained by a step
_FIRST_RADIUS, _RETREAT = 2.0, 0.3  # of the trust region, in prior deviations of any one latent
_MOST_SHIFT = 3.0  # prior deviations; beyond them a shear has run away
# Of Student's t. Fewer cover a skewed posterior better, and waste more particles on a normal one.
FREEDOM = 8


class Fit(NamedTuple):
    """Each component linearised at a point near its mode, in r = min(m, d) directions."""

    point: Array  # (K, d)
    height: Array  # (K,), the log-posterior there, up to a constant
    means: Array  # (K, m), at the point
    basis: Array  # (K, r, d), orthonormal rows or zeros
    slopes: Array  # (K, m, r), of the noise model's link along the basis
    weighted: Array  # the slopes times the likelihood's curvature
    factor: Factor  # of the posterior precision along the basis
    along: Array  # (K, r), the point's coordinates
    centre: Array  # (K, r), where one more step would go

    @property
    def stiffness(self) -> Array:
        """(K,), a bound on the likelihood's largest curvature in the latents."""
        return jnp.abs(self.slopes.mT @ self.weighted).sum(-1).max(-1)


class _Search(NamedTuple):
    number: Array | int
    settled: Array
    radius: Array
    trial: Array
    best: Array
    goal: Array  # of a whole step from the best point
    height: Array  # the log-posterior at the best point
    means: Array
    slopes: Array


def mean_to_median(model: LatentModel, x: Array, rows: int) -> Array | float:
    """How much the uninformed latents raise an intensity, (K, n), from prior draws `x` (K, S, n).

    A mode in many dimensions is darker than a typical draw, so the fit is made to signals that are
    raised by this factor. The power is the share of the latents that y does not inform.
    """
    d = model.shape[1]
    if not (model.noise.counts_photons and model.form.is_linear) or d <= rows:
        return 1.0
    median = model.decode(jnp.zeros(model.shape, x.dtype))
    return jnp.where(median > 0, jnp.clip(x.mean(1) / median, 1, 4), 1) ** (1 - rows / d)


def fit_modes(
    model: LatentModel, y: Array, raised: Array | float = 1.0, start: Array | None = None
) -> Fit:
    """Search from `start` (d,); by default from near the prior's centre."""
    count, d = model.shape
    if start is None:
        # The centre itself can be a stationary point, as it is for a quadratic Φ.
        start = jnp.sin(jnp.arange(1, d + 1, dtype=y.dtype)) * (0 if model.form.is_linear else 0.1)
    end = _search(model, y, raised, jnp.broadcast_to(start, model.shape))
    point, slopes = end.best, end.slopes
    basis, along = jnp.broadcast_to(jnp.eye(d, dtype=y.dtype), (count, d, d)), point
    if d > len(y):
        basis = _orthonormal_rows(slopes)
        slopes, along = slopes @ basis.mT, inner(basis, point[:, None])
    score, curvature = model.noise.working_terms(y, end.means)
    weighted = slopes * curvature[..., None]
    factor = factorize(_plus_identity(slopes.mT @ weighted))
    step = _solve(factor, inner(slopes, score[..., None], 1) - along)
    centre = along + step * jnp.minimum(end.radius / _largest(step), 1)[:, None]
    return Fit(point, end.height, end.means, basis, slopes, weighted, factor, along, centre)


def _linearize(model: LatentModel, z: Array, raised: Array | float, m: int) -> tuple[Array, Array]:
    """The means at `z`, and the Jacobian of their link, (K, m, d)."""

    def link(z: Array) -> tuple[Array, Array]:
        means = floored_means(model.form, raised * model.decode(z))
        return model.noise.link(means, jax.lax.stop_gradient(means)), means

    count, d = z.shape
    identity = jnp.broadcast_to(jnp.eye(min(m, d), dtype=z.dtype), (count, min(m, d), min(m, d)))
    if d <= m:
        _, push, means = jax.linearize(link, z, has_aux=True)
        return means, jax.vmap(push, 1, 2)(identity)
    _, pull, means = jax.vjp(link, z, has_aux=True)
    return means, jax.vmap(pull, 1, 1)(identity)[0]


def _gauss_newton_step(slopes: Array, score: Array, curvature: Array, z: Array) -> Array:
    """The move to the peak of the quadratic fit, by a system of the smaller size."""
    root = jnp.sqrt(jnp.maximum(curvature, 1e-30))
    rows, residuals = slopes * root[..., None], score / root
    if z.shape[1] <= score.shape[1]:
        factor = factorize(_plus_identity(rows.mT @ rows))
        return _solve(factor, inner(rows, residuals[..., None], 1) - z)
    factor = factorize(_plus_identity(rows @ rows.mT))
    return inner(rows, _solve(factor, residuals + inner(rows, z[:, None]))[..., None], 1) - z


def _search(model: LatentModel, y: Array, raised: Array | float, start: Array) -> _Search:
    """Gauss-Newton steps in a trust region, for all components at once."""
    (count, d), m = model.shape, len(y)

    def step(state: _Search) -> _Search:
        z = state.trial
        means, slopes = _linearize(model, z, raised, m)
        score, curvature = model.noise.working_terms(y, means)
        move = _gauss_newton_step(slopes, score, curvature, z)
        height, length = (
            model.noise.log_likelihood(y, means) - (z**2).sum(-1) / 2,
            (move**2).sum(-1),
        )
        better = (height >= state.height) & (length < jnp.inf)
        # A component that is hopelessly behind need not settle, nor one that a shear will finish.
        enough = _SETTLED + 0.05 * jnp.maximum(state.height.max() - height - 10, 0)
        # A step that overshoots can gain little too, but the next one then promises much.
        promise = inner(curvature, inner(slopes, move[:, None]) ** 2) / 2
        close = (height - state.height < enough) & (promise < 10 * enough)
        close |= length < 0.1 if d > m else promise + length < _SETTLED**2
        taken = _largest(z - state.best)
        grown = jnp.where(state.number > 0, jnp.maximum(state.radius, 2 * taken), state.radius)
        radius = jnp.where(better, grown, _RETREAT * taken)
        kept = state.best, state.goal, state.height, state.means, state.slopes
        found = z, z + move, height, means, slopes
        best, goal, height, means, slopes = jax.vmap(select)(
            better | (state.number == 0), found, kept
        )
        settled = state.settled | better & close | (radius < epsilon(y))
        share = jnp.where(settled, 0, jnp.minimum(radius / _largest(goal - best), 1))
        trial = best + share[:, None] * (goal - best)
        return _Search(state.number + 1, settled, radius, trial, best, goal, height, means, slopes)

    ones = jnp.ones(count, y.dtype)
    blank = (jnp.zeros((count, m, *rest), y.dtype) for rest in [(), (d,)])
    first = _Search(0, ones < 0, _FIRST_RADIUS * ones, start, start, start, -jnp.inf * ones, *blank)
    return jax.lax.while_loop(lambda s: ~s.settled.all() & (s.number < _MAX_STEPS), step, first)


def _largest(moves: Array) -> Array:
    return jnp.maximum(jnp.abs(moves).max(-1), tiny(moves))


def _solve(factor: Factor, vectors: Array) -> Array:
    return inner(factor.whitener, inner(factor.whitener, vectors[:, None])[..., None], 1)


def normals_per_pair(model: LatentModel, rows: int) -> int:
    d = model.shape[1]
    return min(rows, d) + FREEDOM + (d if d > rows else 0)


def mirrored_pairs(
    model: LatentModel, fit: Fit, normals: Array, own: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Latents (K, S, 2, d), and the log of prior over proposal at each, (K, S, 2).

    The two of a pair lie on opposite sides of the centre, and share their uninformed part.

    Args:
        normals: (S, `normals_per_pair`).
        own: a component, and latents (d,) that are to be its first particle. The other components
            then get the particle that the same random numbers would have given them.
    """
    basis, factor, rank = fit.basis, fit.factor, fit.basis.shape[1]
    offsets, scales, whole = jnp.split(normals, [rank, rank + FREEDOM], -1)
    spare, offsets = offsets[0], offsets * jax.lax.rsqrt((scales**2).mean(-1, keepdims=True))
    centres, is_partial = fit.centre[:, None], rank < model.shape[1]
    if own is not None:
        component, given = own
        own_basis = basis[component]
        along = own_basis @ given if is_partial else given
    if is_partial:
        if own is not None:
            whole = whole.at[0].set(given + (whole[0] - given) @ own_basis.T @ own_basis)
            # A direction that the basis dropped moves nothing, so a spare normal stands for it.
            along += jnp.where(own_basis.any(-1), 0, spare)
        across = whole - whole @ basis.mT @ basis
        centres = _sheared_centres(model, fit, across)
    if own is not None:
        offsets = offsets.at[0].set((along - centres[component, 0]) @ factor.root[component])
    signs = jnp.array([1, -1], normals.dtype)[:, None]
    along = centres[:, :, None] + signs * (offsets @ factor.whitener)[:, :, None]
    latents = across[:, :, None] + along @ basis[:, None] if is_partial else along
    power = (FREEDOM + rank) / 2
    constant = math.lgamma(power) - math.lgamma(FREEDOM / 2) - rank * math.log(FREEDOM / 2) / 2
    density = constant - power * jnp.log1p((offsets**2).sum(-1) / FREEDOM)
    return latents, -(along**2).sum(-1) / 2 - (density + factor.half_logdet[:, None])[..., None]


def _sheared_centres(model: LatentModel, fit: Fit, across: Array) -> Array:
    """Centres (K, S, r) that undo how `across` bends the measurements, to within their noise."""
    gain, centre = fit.weighted @ fit.factor.precision, fit.centre[:, None]
    # A bend must shrink to the posterior's width, 1 / √stiffness, and each round shrinks it by some
    # factor, so the rounds grow as a logarithm. Each costs one evaluation of every pair's means.
    # Too few leave the density exact, but the weights uneven.
    rounds = jnp.clip(jnp.log(fit.stiffness.max() + 1) - 4, 1, 24)

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        bend = model.noise.link(model.means(across + state[1] @ fit.basis), fit.means[:, None])
        bend -= (state[1] - fit.along[:, None]) @ fit.slopes.mT
        shift = jnp.where(jnp.isfinite(bend), bend, 0) @ gain
        return state[0] + 1, centre - jnp.clip(shift, -_MOST_SHIFT, _MOST_SHIFT)

    start = jnp.broadcast_to(centre, (*across.shape[:2], centre.shape[-1]))
    return jax.lax.while_loop(lambda state: state[0] <= rounds, refine, (jnp.int32(1), start))[1]


def _plus_identity(gram: Array) -> Array:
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
