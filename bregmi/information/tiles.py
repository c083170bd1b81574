"""Components sorted into equal tiles of one class each.

Labels are traced, so a sum within each class would otherwise cost a matrix product for every class.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bregmi.core.tiling import tile_layout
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
    sources, is_padding, places = tile_layout(labels, classes, tile)
    weights = jnp.where(is_padding, 0, overlap.weights[sources])
    tiled = Overlap(weights, labels[sources], classes, tile)
    term = estimate(tiled, jax.tree.map(lambda leaf: leaf[sources], components))
    return term._replace(gradient=jax.tree.map(lambda slopes: slopes[places], term.gradient))
