"""Parameters as any pytree: which leaves are optimised, and which stay as they are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bregmi.core import checks


def split(params: Any) -> tuple[Any, Any]:
    """Two trees like `params`, of arrays to optimise and of the rest, each None elsewhere.

    Floats are optimised. So are integers in dicts, lists and tuples, where they are starting
    values; in any other node, such as a network's layer, they are sizes or indices.
    """

    def is_optimised(path: tuple, leaf: Any) -> bool:
        if checks.is_numbers(leaf) or isinstance(leaf, float | complex):
            return True
        if not isinstance(leaf, int | np.ndarray | np.generic | jax.Array):
            return hasattr(leaf, "__array__")
        dtype = np.dtype(type(leaf)) if isinstance(leaf, int) else leaf.dtype
        in_layer = any(isinstance(step, jax.tree_util.GetAttrKey) for step in path)
        is_start = jnp.issubdtype(dtype, jnp.integer) and not in_layer
        return is_start or jnp.issubdtype(dtype, jnp.inexact)

    def part(optimised: bool) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if is_optimised(path, leaf) == optimised else None,
            params,
            is_leaf=checks.is_numbers,
        )

    arrays = checks.as_arrays("params", part(True))
    if not jax.tree.leaves(arrays):
        raise ValueError("params must hold at least one number to optimise")
    return arrays, part(False)


def merge(arrays: Any, rest: Any) -> Any:
    """The inverse of `split`."""
    if not jax.tree.leaves(rest):
        return arrays
    return jax.tree.map(
        lambda a, b: a if b is None else b, arrays, rest, is_leaf=lambda x: x is None
    )
