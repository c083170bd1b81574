"""Components sorted into equal tiles of one class each.

Labels are traced, so a sum within each class would otherwise cost a matrix product for every class.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bregmi.information.overlap import Overlap, Term


def in_tiles(
    estimate: Callable[[Overlap, Any], Term], overlap: Overlap, components: Any, features: int
) -> Term:
    """`estimate(overlap, components)` on the same mixture, tiled and padded with empty components.

    Larger tiles share their `features` for each draw more widely, but need more padding.
    """
    labels, count, classes = overlap.labels, len(overlap.weights), overlap.num_classes
    typical = count / max(classes, 1)
    tile = int(min((typical * features) ** 0.5, typical / 2))
    if labels is None or tile < 2 * overlap.tile:
        return estimate(overlap, components)
    order = jnp.argsort(labels)
    padding = -jnp.bincount(labels, length=classes) % tile
    shifts = jnp.cumsum(padding) - padding
    places = jnp.zeros_like(order).at[order].set(jnp.arange(count) + shifts[labels[order]])
    size = (count + classes * (tile - 1)) // tile * tile
    held = jnp.full(size, -1).at[places].set(jnp.arange(count))
    # Padding copies its tile's first component, or the last of all if the tile is unused.
    sources = jnp.where(held < 0, jnp.repeat(held[::tile], tile), held)
    weights = jnp.where(held < 0, 0, overlap.weights[sources])
    tiled = Overlap(weights, labels[sources], classes, tile)
    term = estimate(tiled, jax.tree.map(lambda leaf: leaf[sources], components))
    return term._replace(gradient=jax.tree.map(lambda slopes: slopes[places], term.gradient))
