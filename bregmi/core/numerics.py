"""Small numerical helpers that keep float32 accurate."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.compilation import bounded_jit
from bregmi.core.settings import automatically_sharded, precise

P = ParamSpec("P")
T = TypeVar("T")


def compiled(*static_argnames: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` under bregmi's own settings, which keeps a bounded number of programs."""
    return lambda function: precise(bounded_jit(automatically_sharded(function), static_argnames))


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def tiny(array: Array) -> float:
    return float(jnp.finfo(array.dtype).tiny)


@precise
def common_dtype(*trees: Any) -> Any:
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    return jnp.result_type(*(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)))


@precise
def common_precision(tree: T) -> T:
    """`tree` with every floating-point leaf at the highest precision among them."""
    real = jnp.finfo(common_dtype(tree)).dtype

    def promote(leaf: Array) -> Array:
        floating = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf.astype(jnp.promote_types(leaf.dtype, real)) if floating else leaf

    return jax.tree.map(promote, tree)


def norm(array: Array, axis: int | None = None) -> Array:
    """The Euclidean norm, without overflow or underflow. A given `axis` is kept."""
    kept = axis is not None
    largest = jnp.maximum(jnp.abs(array).max(axis, keepdims=kept), tiny(array))
    return largest * jnp.sqrt((jnp.abs(array / largest) ** 2).sum(axis, keepdims=kept))


def rms(array: Array, axis: int | None = None) -> Array:
    """The root mean square. A given `axis` is kept."""
    return norm(array, axis) / (array.size if axis is None else array.shape[axis]) ** 0.5


def usable_rms(array: Array, axis: int | None = None, otherwise: Array | float = 1.0) -> Array:
    """`rms` as a unit to measure in, so never 0."""
    size = rms(array, axis)
    return jnp.where(size > 0, size, otherwise)


def all_finite(tree: Any) -> Array:
    checks = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def select(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def vmap_unless_one(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`, except that a batch of one is traced as it is, which compiles faster."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))


def adjoint(matrices: Array) -> Array:
    return matrices.mT.conj()


def symmetric(matrices: Array) -> Array:
    return (matrices + adjoint(matrices)) / 2


def diagonals(matrices: Array) -> Array:
    # A masked sum fuses with its neighbours, where jnp.diagonal gathers.
    return jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), matrices.real, 0).sum(-1)


def log1p_minus(x: Array, log1p_x: Array) -> Array:
    """log(1 + x) − x, given log(1 + x), without cancellation near 0."""
    small = jnp.abs(x) < 3 * epsilon(x) ** 0.2
    near = jnp.where(small, x, 0)
    u = near / (2 + near)  # log(1 + x) = 2 atanh(u)
    series = -near * u + 2 * u**3 * (1 / 3 + u**2 * (1 / 5 + u**2 / 7))
    return jnp.where(small, series, log1p_x - x)


@jax.custom_batching.custom_vmap
def in_whole_batch(condition: Array) -> Array:
    """`condition`, or under `vmap` whether it holds everywhere, so `cond` runs one branch."""
    return condition


@in_whole_batch.def_vmap
def _in_whole_batch_rule(_size: int, _batched: Any, condition: Array) -> tuple[Array, bool]:
    return in_whole_batch(condition.all(0)), False
