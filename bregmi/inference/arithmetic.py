"""Small operations, written so that XLA compiles them rightly and quickly on a CPU."""

import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import unfused


def inner(a: Array, b: Array, axis: int = -1) -> Array:
    """Σ a b. Left to fuse, XLA's CPU backend in jax 0.10 can get a broadcast product wrong."""
    return unfused(a * b).sum(axis)


def log_sum(logs: Array) -> Array:
    """Log-sum-exp over the last axis, which compiles to less than `jax.nn`'s."""
    top = jnp.maximum(logs.max(-1), jnp.finfo(logs.dtype).min)
    return top + jnp.log(unfused(jnp.exp(logs - top[..., None])).sum(-1))


def computed_once(finite: Array) -> Array:
    """The same numbers. XLA copies cheap operations into each of their users, but no division."""
    return finite / (1 + 0 * finite)
