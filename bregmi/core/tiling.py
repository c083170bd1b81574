"""Work on items in groups whose sizes are traced, by padding each group to whole tiles."""

import jax.numpy as jnp
from jax import Array

from bregmi.core.xla import order_of

# Up to this many entries, copying a matrix for each vector is quicker than sorting the vectors.
_GATHERED_ENTRIES = 2**20


def tile_layout(groups: Array, num_groups: int, tile: int) -> tuple[Array, Array, Array]:
    """Places in which each run of `tile` holds items of one group.

    Returns the item in each place, whether that place is padding, and the place of each item.
    """
    count, order = len(groups), order_of(groups, num_groups)
    padding = -jnp.bincount(groups, length=num_groups) % tile
    shifts = jnp.cumsum(padding) - padding
    places = jnp.zeros_like(order).at[order].set(jnp.arange(count) + shifts[groups[order]])
    size = (count + num_groups * (tile - 1)) // tile * tile
    held = jnp.full(size, -1).at[places].set(jnp.arange(count))
    # Padding copies its tile's first item, or the last of all if the tile is unused.
    return jnp.where(held < 0, jnp.repeat(held[::tile], tile), held), held < 0, places


def apply_own(matrices: Array, own: Array, vectors: Array) -> Array:
    """The rows `matrices[own[d]] @ vectors[d]`."""
    tile = len(own) // (2 * len(matrices))
    if tile < 2 or len(own) * matrices[0].size <= _GATHERED_ENTRIES:
        return jnp.einsum("dij,dj->di", matrices[own], vectors)
    sources, _, places = tile_layout(own, len(matrices), tile)
    tiles = vectors[sources.reshape(-1, tile)]
    products = jnp.einsum("tij,tdj->tdi", matrices[own[sources[::tile]]], tiles)
    return products.reshape(len(sources), -1)[places]
