"""Annealed importance sampling (Neal, 2001), for posteriors that no simple proposal covers.

Chains move from the prior to the posterior as the likelihood's power rises from 0 to 1, with one
Hamiltonian step at each power. A chain that starts from an exact posterior draw can run backwards,
and its weight then errs on the other side (Grosse et al., 2015).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.inference.proposal import Particles, Proposal, decode_all, inner

_STEP = 0.9  # in units of the narrowest posterior spread at the mode
_KEPT_MOMENTUM = 0.8
_RESAMPLE_EVERY = 16


class _Chains(NamedTuple):
    latents: Array
    momenta: Array
    log_likelihoods: Array
    forces: Array


def anneal(
    key: Array, fit: Proposal, normals: Array, steps: Array | int, given: Array | None = None
) -> Particles:
    """Run chains from the standard `normals` (K, S, d).

    Where `given` (K, S) is true, the start is a posterior draw: it is the particle, and its chain
    runs backwards to find its weight. Without `given`, the chains are resampled as they go.
    """
    sensor, y = fit.sensor, fit.y
    stiffness = jnp.abs(fit.gram).sum(-1).max(-1)[:, None]  # bounds the largest eigenvalue
    span = jnp.log1p(4 * stiffness + 1e-3)
    backwards = False if given is None else given

    def means_at(latents: Array) -> Array:
        return sensor.means(decode_all(fit.decode, latents))

    def placed(latents: Array, momenta: Array) -> _Chains:
        means, pull = jax.vjp(means_at, latents)
        scores = y - means if sensor.offset is None else (y - means) / means
        return _Chains(latents, momenta, sensor.log_likelihood(y, means), pull(scores)[0])

    def power_at(time: Array) -> Array:
        progress = jnp.clip(time / steps, 0, 1).astype(y.dtype)
        return jnp.expm1(span * jnp.where(backwards, 1 - progress, progress)) / jnp.expm1(span)

    def step(index: Array, state: tuple[_Chains, Array]) -> tuple[_Chains, Array]:
        chains, log_weights = state
        noise_key, accept_key, pick_key = jax.random.split(jax.random.fold_in(key, index), 3)
        noise = jax.random.normal(noise_key, normals.shape, y.dtype)
        momenta = _KEPT_MOMENTUM * chains.momenta + (1 - _KEPT_MOMENTUM**2) ** 0.5 * noise
        # The first pass only fills in the state, so that the model is compiled once.
        is_first, power = index < 0, power_at(index + 0.5)
        momenta = jnp.where(is_first, noise, momenta)
        angle = jnp.where(is_first, 0, _STEP * jax.lax.rsqrt(1 + power * stiffness))[..., None]
        kick = angle * power[..., None] / 2
        z, pushed = chains.latents, momenta + kick * chains.forces
        cos, sin = jnp.cos(angle), jnp.sin(angle)  # the prior's own motion is an exact rotation
        trial = placed(cos * z + sin * pushed, cos * pushed - sin * z)
        ended = trial.momenta + kick * trial.forces
        work = inner(ended - trial.momenta, ended + trial.momenta)
        work += inner(pushed - momenta, pushed + momenta)
        ratio = power * (trial.log_likelihoods - chains.log_likelihoods) - work / 2
        accepted = is_first | (-jax.random.exponential(accept_key, ratio.shape, y.dtype) < ratio)
        chains = jax.tree.map(
            lambda new, old: jnp.where(
                accepted[..., None] if new.ndim == 3 else accepted, new, old
            ),
            trial._replace(momenta=ended),
            chains._replace(momenta=-momenta),
        )
        log_weights += jnp.abs(power_at(index + 1.5) - power) * chains.log_likelihoods
        if given is None:
            due = ((index + 1) % _RESAMPLE_EVERY == 0) & (index + 1 < steps)
            return _resampled(pick_key, chains, log_weights, due)
        return chains, log_weights

    zeros = jnp.zeros(normals.shape[:2], y.dtype)
    start = _Chains(normals, normals, zeros, jnp.zeros_like(normals))
    chains, log_weights = jax.lax.fori_loop(-1, steps, step, (start, zeros))
    latents = (
        chains.latents if given is None else jnp.where(given[..., None], normals, chains.latents)
    )
    means = means_at(latents)
    return Particles(latents, means, sensor.log_likelihood(y, means), log_weights)


def _resampled(
    key: Array, chains: _Chains, log_weights: Array, due: Array
) -> tuple[_Chains, Array]:
    """Systematic resampling within each component, which keeps its mean weight."""
    size = log_weights.shape[1]
    levels = (jnp.arange(size) + jax.random.uniform(key, dtype=log_weights.dtype)) / size
    cumulative = jnp.cumsum(jax.nn.softmax(log_weights), 1)[:, None, :-1]
    picked = jnp.where(due, (levels[:, None] >= cumulative).sum(-1), jnp.arange(size))
    mean = jax.nn.logsumexp(log_weights, 1, keepdims=True) - jnp.log(size)
    chains = jax.tree.map(lambda leaf: jax.vmap(lambda a, i: a[i])(leaf, picked), chains)
    return chains, jnp.where(due, mean, log_weights)
