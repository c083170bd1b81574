"""Components sorted into equal tiles of one class each.

Labels are traced, so a sum within each class would otherwise cost a matrix product for every class.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bregmi.core.tiling import tile_layout
from bregmi.estimators.labels import LabelInformation, Term


def in_tiles(
    estimate: Callable[[LabelInformation, Any], Term],
    estimator: LabelInformation,
    components: Any,
    features: int,
) -> Term:
    """`estimate(estimator, components)` on the same mixture, in tiles that are padded to be full.

    Larger tiles share their `features` for each draw more widely, but need more padding.
    """
    labels, count, classes = estimator.labels, len(estimator.weights), estimator.num_classes
    typical = count / max(classes, 1)
    tile = int(min((typical * features) ** 0.5, typical / 2))
    if labels is None or tile < 2 * estimator.tile:
        return estimate(estimator, components)
    sources, is_padding, places = tile_layout(labels, classes, tile)
    weights = jnp.where(is_padding, 0, estimator.weights[sources])
    tiled = LabelInformation(weights, labels[sources], classes, tile)
    term = estimate(tiled, jax.tree.map(lambda leaf: leaf[sources], components))
    return term._replace(gradient=jax.tree.map(lambda slopes: slopes[places], term.gradient))
