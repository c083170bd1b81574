"""Rounding batch sizes up, so that batches of many sizes share a few compiled programs."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.compilation import is_transformed

T = TypeVar("T")

# Sizes double up to here, and then grow by a half or a third. Finer steps waste less work and
# compile more often: these give 11 programs for 1 to 500 rows.
_LAST_DOUBLED = 256


def padded_size(count: int) -> int:
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if _LAST_DOUBLED < count <= power * 3 // 4 else power


def with_padded_rows(function: Callable[[Array], T], rows: Array) -> T:
    """`function` of `rows` (..., n), given to it as (count, n). Its outputs have a row for each.

    Under a transformation the caller's program has one size anyway, so nothing is added.
    """
    batch, n = rows.shape[:-1], rows.shape[-1]
    count = math.prod(batch)
    if is_transformed() or len(rows.devices()) > 1:
        results = function(rows.reshape(count, n))
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)
    if rows.shape == (padded_size(count), n):
        return function(rows)
    # In NumPy, since JAX would compile the padding and the slicing for each size.
    extra = (0, padded_size(count) - count), (0, 0)
    padded = np.pad(np.asarray(rows).reshape(count, n), extra, "edge")
    return _first_rows(function(_placed_like(padded, rows)), batch)


def with_padded_count(draw: Callable[[int], T], count: int) -> T:
    """`draw(count)`, for a function whose first rows do not depend on how many follow."""
    if is_transformed() or count == padded_size(count):
        return draw(count)
    return _first_rows(draw(padded_size(count)), (count,))


def move_to_front(array: Array, axis: int) -> Array:
    """`jnp.moveaxis(array, axis, 0)`, without compiling for each size."""
    if is_transformed() or len(array.devices()) > 1:
        return jnp.moveaxis(array, axis, 0)
    return _placed_like(np.moveaxis(np.asarray(array), axis, 0), array)


def _first_rows(results: T, batch: tuple[int, ...]) -> T:
    def trim(leaf: Array) -> Array:
        kept = np.asarray(leaf)[: math.prod(batch)]
        return _placed_like(kept.reshape(batch + leaf.shape[1:]), leaf)

    return jax.tree.map(trim, results)


def _placed_like(values: np.ndarray, array: Any) -> Array:
    """On the devices of `array`, unless it is split among them in a way that needs its size."""
    keeps_place = array.committed and array.sharding.is_fully_replicated
    return jax.device_put(values, array.sharding if keeps_place else None)
