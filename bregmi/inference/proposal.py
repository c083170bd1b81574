"""A proposal for each component's latent normals, adapted to one observation.

Y informs at most m directions of the d latents. Along them the proposal is a Gauss-Newton fit,
which needs only m×m solves; across them it is the prior. Those other directions still bend the
measurements, so each particle's centre moves to undo that: a shear, which keeps volume.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.factor import factorize
from bregmi.core.numerics import diagonals, epsilon, unfused
from bregmi.inference.sensor import Sensor

Decoder = Callable[[Array], Array]

_MAX_STEPS = 24
_SETTLED = 0.1  # nats gained by a step
_STEP_LENGTHS = (0.0, 1.0, 0.5, 0.2, 0.03)
# Student's t, because a Poisson posterior has one heavy tail and the fit is only approximate.
_FREEDOM = 8


class Particles(NamedTuple):
    """Weighted latents of each component; the weights average to its evidence."""

    latents: Array  # (K, S, d)
    means: Array  # (K, S, m)
    log_likelihoods: Array  # (K, S)
    log_weights: Array  # (K, S): likelihood × prior / proposal


def inner(a: Array, b: Array, axis: int = -1) -> Array:
    """Σ a b. Left to fuse, XLA's CPU backend in jax 0.10 can get a broadcast product wrong."""
    return unfused(a * b).sum(axis)


def decode_all(decode: Decoder, latents: Array) -> Array:
    """Signals (K, S, n) from latents (K, S, d)."""
    return jax.vmap(decode, 1, 1)(latents)


def typical_lift(sensor: Sensor, decode: Decoder, normals: Array) -> Array:
    """How much the uninformed latents raise an intensity on average, (K, n), from `normals`.

    A mode in many dimensions is darker than a typical draw, so the fit is made to lifted signals.
    """
    share = max(1 - len(sensor.phi) / normals.shape[-1], 0) ** 0.5
    x = decode_all(decode, jnp.pad(share * normals, ((0, 0), (1, 0), (0, 0))))
    if sensor.offset is None:
        return jnp.ones_like(x[:, 0])
    return jnp.where(x[:, 0] > 0, jnp.clip(x[:, 1:].mean(1) / x[:, 0], 1, 4), 1)


class Proposal:
    """Built inside compiled code, for one `y` and latents of `shape` (K, d)."""

    def __init__(
        self, sensor: Sensor, decode: Decoder, shape: tuple[int, int], y: Array, lift: Any = 1.0
    ) -> None:
        self.sensor, self.decode, self.y = sensor, decode, y
        self.mode, self.fitted, slopes, self.gram = self._search(shape, lambda z: lift * decode(z))
        self.is_square = shape[1] <= len(y)
        identity = jnp.eye(min(shape[1], len(y)), dtype=y.dtype)
        if self.is_square:
            self.basis = jnp.broadcast_to(identity, (shape[0], *identity.shape))
        else:
            self.basis = _orthonormal_rows(slopes)
        reduced = slopes @ self.basis.mT
        weighted = reduced * self._curvature(self.fitted)[..., None]
        self.factor = factorize(_regularised(reduced.mT @ weighted))
        self.gain = weighted @ self.factor.precision
        self.centre = inner(self.basis, self.mode[:, None])[:, None]

    def _curvature(self, means: Array) -> Array:
        """In the natural parameter. The secant to y lets one step cross orders of magnitude."""
        if self.sensor.offset is None:
            return jnp.ones_like(means)
        logs = jnp.log(jnp.maximum(self.y, 1) / means)
        return jnp.where((self.y > 0) & (jnp.abs(logs) > 0.01), (self.y - means) / logs, means)

    def _means(self, latents: Array) -> Array:
        return self.sensor.means(decode_all(self.decode, latents))

    def _search(self, shape: tuple[int, int], decode: Decoder) -> tuple[Array, ...]:
        """A point near the mode, its mean measurements, their natural slopes and the curvature."""
        sensor, y = self.sensor, self.y
        lengths = jnp.array(_STEP_LENGTHS, y.dtype)[:, None]
        rows = jnp.broadcast_to(sensor.phi, (shape[0], *sensor.phi.shape))

        def step(state: tuple) -> tuple:
            count, _, z, _ = state
            x, pull = jax.vjp(decode, z)
            means, slopes = sensor.means(x), jax.vmap(pull, 1, 1)(rows)[0]
            slopes = slopes if sensor.offset is None else slopes / means[..., None]
            root = jnp.sqrt(self._curvature(means))
            gram = (slopes @ slopes.mT) * root[..., None] * root[:, None]
            whitener = factorize(_regularised(gram)).whitener
            residual = (y - means) / root + root * inner(slopes, z[:, None])
            solved = inner(whitener, inner(whitener, residual[:, None])[..., None], -2)
            move = inner(slopes, (root * solved)[..., None], 1) - z
            trials = z[:, None] + lengths * jnp.nan_to_num(move)[:, None]
            scores = sensor.log_likelihood(y, sensor.means(decode_all(decode, trials)))
            scores -= (trials**2).sum(-1) / 2
            scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
            best, gains = scores.argmax(1), scores.max(1) - scores[:, 0]
            # A component that is hopelessly behind need not settle.
            behind = scores.max() - scores.max(1)
            moving = (gains > _SETTLED + 0.02 * jnp.maximum(behind - 10, 0)).any()
            moved = jnp.take_along_axis(trials, best[:, None, None], 1)[:, 0]
            return count + 1, moving, moved, (z, means, slopes, gram)

        (count, d), m = shape, len(y)
        z, *fit = (jnp.zeros((count, *s), y.dtype) for s in [(d,), (d,), (m,), (m, d), (m, m)])
        state = jax.lax.while_loop(
            lambda s: s[1] & (s[0] < _MAX_STEPS), step, (0, True, z, (*fit,))
        )
        return state[3]

    def particles(self, key: Array, normals: Array, given: Array | None = None) -> Particles:
        """Mirrored pairs, first halves first, that keep the uninformed part of `normals` (K, S, d).

        Where `given` (K, S) is true, the first of the pair is that row of `normals` itself.
        """
        rank = self.basis.shape[1]
        fresh = jax.random.normal(key, (*normals.shape[:2], rank + _FREEDOM), normals.dtype)
        offsets = fresh[..., :rank] * jax.lax.rsqrt((fresh[..., rank:] ** 2).mean(-1))[..., None]
        along = normals @ self.basis.mT
        across = normals - along @ self.basis
        centres = self.centre
        if not self.is_square:
            bent = self._means(across + centres @ self.basis)
            centres -= jnp.nan_to_num(self.sensor.contrast(bent, self.fitted[:, None])) @ self.gain
        if given is not None:
            # A direction that the basis dropped moves nothing, so a spare normal stands for it.
            along += jnp.where(self.basis.any(-1)[:, None], 0, fresh[..., :rank])
            offsets = jnp.where(given[..., None], (along - centres) @ self.factor.root, offsets)
        steps = offsets @ self.factor.whitener
        along = jnp.concatenate([centres + steps, centres - steps], 1)
        latents = jnp.tile(across, (1, 2, 1)) + along @ self.basis
        means = self._means(latents)
        log_likelihoods = self.sensor.log_likelihood(self.y, means)
        power = (_FREEDOM + rank) / 2
        constant = (
            math.lgamma(power) - math.lgamma(_FREEDOM / 2) - rank * math.log(_FREEDOM / 2) / 2
        )
        density = constant - power * jnp.log1p((offsets**2).sum(-1) / _FREEDOM)
        density += self.factor.half_logdet[:, None]
        log_weights = log_likelihoods - (along**2).sum(-1) / 2 - jnp.tile(density, 2)
        return Particles(latents, means, log_likelihoods, log_weights)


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
        unit = (rows[:, i] * jnp.where(square > least[:, i], jax.lax.rsqrt(square), 0)[:, None])[
            :, None
        ]
        shares = jnp.where(index > i, inner(rows, unit)[..., None], 0)
        return jnp.where(index == i, unit, rows - shares * unit)

    return jax.lax.fori_loop(0, rows.shape[1], step, rows)
