"""Priors of a chosen size, so that their shapes follow no values and share compiled programs."""

from typing import TypeVar

import jax
import numpy as np

from bregmi.core.pytree import unchecked_replace
from bregmi.priors.base import Prior

P = TypeVar("P", bound=Prior)


def pad_components(prior: P, size: int) -> P:
    """`prior` with weightless repeats up to `size` components. Every array must run over them."""
    count, dtype = len(prior.weights), prior.weights.dtype

    def repeated(leaf: jax.Array) -> np.ndarray:
        rows = np.asarray(leaf)[np.arange(size) % count]
        return rows.astype(dtype) if rows.dtype.kind == "f" else rows

    padded = unchecked_replace(
        jax.tree.map(repeated, prior),
        weights=np.pad(np.asarray(prior.weights), (0, size - count)),
        num_classes=size if prior.given_labels is None else prior.num_classes,
    )
    return jax.device_put(padded)
