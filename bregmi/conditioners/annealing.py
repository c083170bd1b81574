"""Annealed importance sampling (Neal, 2001), for posteriors that no simple proposal covers.

Chains move from the prior to the posterior as the likelihood's power rises from 0 to 1, with one
Hamiltonian step at each power. A chain that starts from an exact posterior draw can run backwards,
and its weight then errs on the other side (Grosse et al., 2015).

All components use the same random numbers, so errors cancel between components that are alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.latents import LatentModel
from bregmi.core.sampling import normal_quantile, uniforms
from bregmi.core.xla import computed_once, unfused

# These two set how fast chains mix, and leave the weights valid at any value.
_STEP = 0.9  # in units of the narrowest posterior spread at the mode; longer steps are rejected
_KEPT_MOMENTUM = 0.8  # more travels further, and forgets a bad direction more slowly
_RESAMPLE_EVERY = 16
_RECORDED_SHARE = 4  # one more step at full power for every four of the annealing


class _Chains(NamedTuple):
    latents: Array
    momenta: Array
    forces: Array
    log_likelihoods: Array
    log_weights: Array


def anneal(
    key: Array, model: LatentModel, y: Array, stiffness: Array, normals: Array, steps: int
) -> tuple[Array, Array]:
    """Latents and log-weights of chains from `normals` (groups, S, d), for each component.

    Chains are resampled within their group, so the groups are independent estimates.
    """
    groups, size, d = normals.shape
    step = _stepper(key, model, y, stiffness, lambda time: time / steps)

    def stage(number: Array, chains: _Chains) -> _Chains:
        first = number * _RESAMPLE_EVERY - 1
        # Systematic resampling needs one offset, which a golden-ratio sequence spreads evenly.
        offset = (offsets + 0.618034 * number) % 1
        chains = _resampled(offset, chains, groups)
        return jax.lax.fori_loop(0, _RESAMPLE_EVERY, lambda i, c: step(first + i, c), chains)

    offsets = uniforms(key, (groups, 1), y.dtype)
    start = _start(jnp.broadcast_to(normals.reshape(-1, d), (model.shape[0], groups * size, d)))
    chains = jax.lax.fori_loop(0, steps // _RESAMPLE_EVERY + 1, stage, start)
    return chains.latents.reshape(-1, *normals.shape), chains.log_weights.reshape(-1, groups, size)


def anneal_both_ways(
    key: Array,
    model: LatentModel,
    y: Array,
    stiffness: Array,
    starts: Array,
    backwards: Array,
    steps: Array,
    records: int,
) -> tuple[Array, Array]:
    """Latents (K, S, records, d) that each chain visits at full power, and its log-weight (K, S).

    Where `backwards` (K, S) is true, that chain's row of `starts` is a posterior draw.
    """
    stride = jnp.maximum(steps // (_RECORDED_SHARE * records), 1)
    total = steps + stride * records
    step = _stepper(
        key, model, y, stiffness, lambda time: jnp.where(backwards, total - time, time) / steps
    )

    def leg(state: tuple[Array, _Chains], number: Array) -> tuple[tuple[Array, _Chains], Array]:
        last = total - (2 * records - 1 - number) * stride
        end = jnp.where(number < records, number * stride, last).astype(jnp.int32)
        chains = jax.lax.fori_loop(state[0], end, step, state[1])
        return (end, chains), chains.latents

    start = jnp.int32(-1), _start(starts)
    (_, chains), visited = jax.lax.scan(leg, start, jnp.arange(2 * records, dtype=jnp.int32))
    latents = jnp.where(backwards[..., None], visited[:records], visited[records:])
    return jnp.moveaxis(latents, 0, 2), chains.log_weights


def _start(normals: Array) -> _Chains:
    still, zeros = jnp.zeros_like(normals), jnp.zeros_like(normals[..., 0])
    return _Chains(normals, still, still, zeros, zeros)


def _stepper(
    key: Array, model: LatentModel, y: Array, stiffness: Array, progress: Callable[[Array], Array]
) -> Callable[[Array, _Chains], _Chains]:
    """Step −1 only fills in the state, so that the model is compiled once."""
    noise, stiffness = model.noise, stiffness[:, None]
    # The posterior's precision grows by the same factor at each step.
    span = jnp.log1p(4 * stiffness + 1e-3)

    def power_at(time: Array) -> Array:
        return jnp.expm1(span * jnp.clip(progress(time), 0, 1).astype(y.dtype)) / jnp.expm1(span)

    def step(index: Array, chains: _Chains) -> _Chains:
        z, is_first, power = chains.latents, index < 0, power_at(index + 0.5)
        u = uniforms(jax.random.fold_in(key, index + 1), (z.shape[1], z.shape[2] + 1), y.dtype)
        fresh = jnp.where(is_first, 1, (1 - _KEPT_MOMENTUM**2) ** 0.5)
        momenta = _KEPT_MOMENTUM * chains.momenta + fresh * computed_once(normal_quantile(u[:, 1:]))
        angle = jnp.where(is_first, 0, _STEP * jax.lax.rsqrt(1 + power * stiffness))[..., None]
        kick = angle * power[..., None] / 2
        pushed = momenta + kick * chains.forces
        # The prior's own motion is an exact rotation; this one needs no trigonometry.
        cos, sin = (4 - angle**2) / (4 + angle**2), 4 * angle / (4 + angle**2)
        moved, turned = cos * z + sin * pushed, cos * pushed - sin * z
        means, pull = jax.vjp(model.means, moved)
        log_likelihoods, (forces,) = noise.log_likelihood(y, means), pull(noise.score(y, means))
        ended = turned + kick * forces
        work = kick * (forces * (ended + turned) + chains.forces * (pushed + momenta))
        ratio = power * (log_likelihoods - chains.log_likelihoods) - unfused(work).sum(-1) / 2
        accepted = is_first | (jnp.log(u[:, 0]) < ratio)
        log_likelihoods = jnp.where(accepted, log_likelihoods, chains.log_likelihoods)
        return _Chains(
            jnp.where(accepted[..., None], moved, z),
            jnp.where(accepted[..., None], ended, -momenta),
            jnp.where(accepted[..., None], forces, chains.forces),
            log_likelihoods,
            chains.log_weights + jnp.abs(power_at(index + 1.5) - power) * log_likelihoods,
        )

    return step


def _resampled(offsets: Array, chains: _Chains, groups: int) -> _Chains:
    """Systematic resampling within each group of each component, which keeps its mean weight."""
    logs = chains.log_weights.reshape(len(chains.latents), groups, -1)
    size, top = logs.shape[-1], logs.max(-1, keepdims=True)
    cumulative = jnp.exp(logs - top) @ jnp.tri(size, dtype=logs.dtype).T / size
    levels = (jnp.arange(size) + offsets) / size * cumulative[..., -1:]
    picked = (levels[..., None] >= cumulative[..., None, :-1]).sum(-1)
    picked = (picked + size * jnp.arange(groups)[:, None]).reshape(len(logs), -1)
    chains = jax.tree.map(lambda leaf: jax.vmap(lambda a, i: a[i])(leaf, picked), chains)
    means = jnp.broadcast_to(top + jnp.log(cumulative[..., -1:]), logs.shape)
    return chains._replace(log_weights=means.reshape(picked.shape))
