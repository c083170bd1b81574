"""Annealed importance sampling (Neal, 2001), for posteriors that no simple proposal covers.

Chains move from the prior to the posterior as the likelihood's power rises from 0 to 1, with one
Hamiltonian step at each power. A chain that starts from an exact posterior draw can run backwards,
and its weight then errs on the other side (Grosse et al., 2015).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.proposal import Problem
from bregmi.core.xla import unfused
from bregmi.inference.streams import Stream

_STEP = 0.9  # in units of the narrowest posterior spread at the mode
_KEPT_MOMENTUM = 0.8
_RESAMPLE_EVERY = 16
_RECORDED_SHARE = 0.25  # of the steps, taken again at full power


class _Chains(NamedTuple):
    latents: Array
    momenta: Array
    forces: Array
    log_likelihoods: Array
    log_weights: Array


def anneal(
    stream: Stream, problem: Problem, stiffness: Array, normals: Array, steps: int
) -> tuple[Array, Array]:
    """Latents and log-weights of chains from `normals` (K, S, d), resampled as they go."""
    step = _stepper(stream.branch(0), problem, stiffness, lambda time: time / steps)

    def stage(number: Array, chains: _Chains) -> _Chains:
        first = number * _RESAMPLE_EVERY - 1
        chains = _resampled(stream.branch(number + 1), chains)
        return jax.lax.fori_loop(0, _RESAMPLE_EVERY, lambda i, c: step(first + i, c), chains)

    chains = jax.lax.fori_loop(0, steps // _RESAMPLE_EVERY + 1, stage, _start(normals))
    return chains.latents, chains.log_weights


def anneal_both_ways(
    stream: Stream,
    problem: Problem,
    stiffness: Array,
    normals: Array,
    given: Array,
    steps: int,
    records: int,
) -> tuple[Array, Array]:
    """Latents (K, S × records, d) that each chain visits at full power, and its log-weight.

    Where `given` (K, S) is true, the start is a posterior draw and the chain runs backwards.
    """
    stride = max(int(_RECORDED_SHARE * steps / records), 1)
    total = steps + stride * records
    step = _stepper(
        stream, problem, stiffness, lambda time: jnp.where(given, total - time, time) / steps
    )

    def leg(state: tuple[Array, _Chains], number: Array) -> tuple[tuple[Array, _Chains], Array]:
        end = jnp.where(
            number < records, number * stride, total - (2 * records - 1 - number) * stride
        )
        chains = jax.lax.fori_loop(state[0], end, step, state[1])
        return (end, chains), chains.latents

    start = jnp.int32(-1), _start(normals)
    (_, chains), visited = jax.lax.scan(leg, start, jnp.arange(2 * records, dtype=jnp.int32))
    latents = jnp.where(given[..., None], visited[:records], visited[records:])
    latents = jnp.moveaxis(latents, 0, 2).reshape(len(normals), -1, normals.shape[-1])
    return latents, jnp.repeat(chains.log_weights, records, 1)


def _start(normals: Array) -> _Chains:
    still, zeros = jnp.zeros_like(normals), jnp.zeros_like(normals[..., 0])
    return _Chains(normals, still, still, zeros, zeros)


def _stepper(
    stream: Stream, problem: Problem, stiffness: Array, progress: Callable[[Array], Array]
) -> Callable[[Array, _Chains], _Chains]:
    """Step −1 only fills in the state, so that the model is compiled once."""
    sensor, y, stiffness = problem.sensor, problem.y, stiffness[:, None]
    span = jnp.log1p(4 * stiffness + 1e-3)

    def power_at(time: Array) -> Array:
        return jnp.expm1(span * jnp.clip(progress(time), 0, 1).astype(y.dtype)) / jnp.expm1(span)

    def step(index: Array, chains: _Chains) -> _Chains:
        z, is_first, power = chains.latents, index < 0, power_at(index + 0.5)
        noise = stream.branch(2 * index + 2).normals(z.shape, y.dtype)
        fresh = jnp.where(is_first, 1, (1 - _KEPT_MOMENTUM**2) ** 0.5)
        momenta = _KEPT_MOMENTUM * chains.momenta + fresh * noise
        angle = jnp.where(is_first, 0, _STEP * jax.lax.rsqrt(1 + power * stiffness))[..., None]
        kick = angle * power[..., None] / 2
        pushed = momenta + kick * chains.forces
        # The prior's own motion is an exact rotation; this one needs no trigonometry.
        cos, sin = (4 - angle**2) / (4 + angle**2), 4 * angle / (4 + angle**2)
        moved, turned = cos * z + sin * pushed, cos * pushed - sin * z
        means, pull = jax.vjp(problem.means, moved)
        log_likelihoods, (forces,) = sensor.log_likelihood(y, means), pull(sensor.score(y, means))
        ended = turned + kick * forces
        work = kick * (forces * (ended + turned) + chains.forces * (pushed + momenta))
        ratio = power * (log_likelihoods - chains.log_likelihoods) - unfused(work).sum(-1) / 2
        level = jnp.log(stream.branch(2 * index + 3).uniforms(ratio.shape, y.dtype))
        accepted = is_first | (level < ratio)
        log_likelihoods = jnp.where(accepted, log_likelihoods, chains.log_likelihoods)
        return _Chains(
            jnp.where(accepted[..., None], moved, z),
            jnp.where(accepted[..., None], ended, -momenta),
            jnp.where(accepted[..., None], forces, chains.forces),
            log_likelihoods,
            chains.log_weights + jnp.abs(power_at(index + 1.5) - power) * log_likelihoods,
        )

    return step


def _resampled(stream: Stream, chains: _Chains) -> _Chains:
    """Systematic resampling within each component, which keeps its mean weight."""
    logs, size = chains.log_weights, chains.log_weights.shape[1]
    top = logs.max(1, keepdims=True)
    cumulative = jnp.exp(logs - top) @ jnp.tri(size, dtype=logs.dtype).T / size
    levels = (jnp.arange(size) + stream.uniforms((), logs.dtype)) / size * cumulative[:, -1:]
    picked = (levels[..., None] >= cumulative[:, None, :-1]).sum(-1)
    chains = jax.tree.map(lambda leaf: jax.vmap(lambda a, i: a[i])(leaf, picked), chains)
    return chains._replace(
        log_weights=jnp.broadcast_to(top + jnp.log(cumulative[:, -1:]), logs.shape)
    )
