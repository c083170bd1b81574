"""The prior of HX or f(X), for any prior of X."""

from collections.abc import Callable
from typing import Any, Self

from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.functions import apply_map, traced_map
from bregmi.core.numerics import common_dtype
from bregmi.core.pytree import unchecked_replace
from bregmi.priors.base import Prior


class MappedPrior(Prior):
    """What `Prior.map` returns where there is no closed form. Its latents are those of `source`.

    Attributes:
        mapping: a real matrix, or a function from one signal of `source` to a real vector.
    """

    source: Prior
    mapping: Any

    saved_as = "MappedPrior"

    def __init__(
        self,
        weights: Any,
        labels: Any,
        num_classes: int | None,
        source: Prior,
        mapping: Any,
    ) -> None:
        self._set_components(weights, labels, num_classes)
        if not isinstance(source, Prior) or source.weights.shape != self.weights.shape:
            raise ValueError("source must be a prior with a component for each weight")
        mapping = as_mapping(mapping, source)
        if common_dtype(source, mapping).kind == "c":
            raise ValueError("only atoms, and Gaussians under a matrix, have a complex map")
        self._set(source=source, mapping=mapping)

    @property
    def is_signed(self) -> bool:  # type: ignore[override]
        return self.source.is_signed

    @property
    def dimension(self) -> int:
        return len(self.mapping)

    @property
    def latent_dimension(self) -> int | None:
        return self.source.latent_dimension

    def missed_slope(self) -> Array:
        return self.source.missed_slope()

    def is_valid(self) -> Array:
        return super().is_valid() & self.source.is_valid()

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        return Partial(_composed, self.mapping, self.source.decoder())

    def sample_components(self, key: Array, components: Array) -> Array:
        return apply_map(self.mapping, self.source.sample_components(key, components))

    def sample_each(self, key: Array, draws: int, common: bool = False) -> Array:
        return apply_map(self.mapping, self.source.sample_each(key, draws, common))

    def as_gaussians(self) -> Any:
        if callable(self.mapping) or (gaussians := self.source.as_gaussians()) is None:
            return None
        classes = {"labels": self.given_labels, "num_classes": self.num_classes}
        return unchecked_replace(gaussians.map(self.mapping), weights=self.weights, **classes)

    def guarded(self, share: ArrayLike = 1.0) -> Self:
        return unchecked_replace(self, source=self.source.guarded(share))

    def held(self, hold: Callable[[Any], Any]) -> Self:
        return unchecked_replace(self, source=self.source.held(hold))


def as_mapping(mapping: Any, source: Prior) -> Any:
    """A checked matrix, or a traced function, that takes the signals of `source`."""
    if callable(mapping):
        return traced_map("the map", mapping, source.dimension, common_dtype(source))
    matrix = checks.as_array("matrix", mapping)
    checks.check_shape("matrix", matrix, (None, source.dimension))
    return matrix


def _composed(mapping: Any, decode: Partial, normals: Array) -> Array:
    return apply_map(mapping, decode(normals))
