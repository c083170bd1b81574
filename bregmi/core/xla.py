"""Code that exists only to work round XLA's CPU backend. All of it was measured on jax 0.10.2.

Two are faults: sums of broadcast products can be miscompiled (jax#39103, a regression in 0.10.2),
and batched LAPACK calls can deadlock (jaxlib 0.10.0 to 0.11.0). The rest only save time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def unfused(array: Array) -> Array:
    """`array`, computed in full before the product or sum that uses it.

    XLA's CPU backend would pull a broadcast multiplication into that product, and run up to ten
    times slower. In jax 0.10 it also miscompiles a sum of such a product that is broadcast again.
    It does not pull in a select, and it drops optimisation barriers too early.
    """
    return jnp.where(array == array, array, jnp.nan)


def inner(a: Array, b: Array, axis: int = -1) -> Array:
    """Σ a b. Left to fuse, XLA's CPU backend in jax 0.10 can get a broadcast product wrong."""
    return unfused(a * b).sum(axis)


def log_sum(logs: Array, axis: int = -1) -> Array:
    """Log-sum-exp over one axis, which compiles to less than `jax.nn`'s."""
    top = jnp.maximum(jax.lax.stop_gradient(logs).max(axis), jnp.finfo(logs.dtype).min)
    return top + jnp.log(unfused(jnp.exp(logs - jnp.expand_dims(top, axis))).sum(axis))


def computed_once(finite: Array) -> Array:
    """The same numbers. XLA copies cheap operations into each of their users, but no division."""
    return finite / (1 + 0 * finite)


def order_of(keys: Array, bound: int) -> Array:
    """A stable argsort of `keys` in [0, `bound`). XLA sorts one array much faster than two."""
    count = len(keys)
    if bound * count >= 2**31:
        return jnp.argsort(keys)
    return jnp.sort(keys.clip(0, bound - 1) * count + jnp.arange(count), stable=False) % count


def unbatched(decomposition: Callable) -> Callable:
    """A LAPACK routine that takes one matrix at a time, under any `vmap`. It has no derivative.

    In jaxlib 0.10.0 to 0.11.0 a batched call waits on the thread pool that runs it, so two at once
    can deadlock (fixed upstream in commit 859992407d).
    """
    return jax.custom_batching.sequential_vmap(lambda matrix: tuple(decomposition(matrix)))


def without_loops(key: Array) -> Array:
    """A Philox key from any other.

    On a CPU, each use of a Threefry key compiles a loop of its own, and particles need a dozen.
    XLA cannot compile Philox's `mulhi` in a sharded program, so several devices keep the key given.
    """
    if jax.device_count() > 1:
        return key
    words = jax.random.key_data(key)
    # An odd multiplier keeps the first word from cancelling a small change in the last.
    word = words[-1:] if len(words) == 1 else words[:1] * jnp.uint32(0x9E3779B9) + words[-1:]
    return jax.random.wrap_key_data(word, impl="philox2x32")
