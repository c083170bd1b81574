"""Finitely many signals: a constellation, a library of spectra or a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.functions import apply_map
from bregmi.core.pytree import unchecked_replace
from bregmi.core.settings import precise
from bregmi.priors.base import Prior
from bregmi.priors.mapped import as_mapping
from bregmi.priors.tables import class_indices


class Discrete(Prior):
    """X is `atoms[k]` with probability `weights[k]`.

    Args:
        weights: (K,), summing to 1.
        atoms: (K, n), real or complex.
        labels: (K,) classes counted from 0; by default each atom is its own class.
        num_classes: needed only when `labels` is traced, or to keep empty last classes.
    """

    atoms: Array

    saved_as = "Discrete"

    def __init__(
        self,
        weights: ArrayLike,
        atoms: ArrayLike,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
    ) -> None:
        self._set_components(weights, labels, num_classes)
        atoms = checks.as_array("atoms", atoms)
        checks.check_shape("atoms", atoms, (len(self.weights), None))
        self._set(atoms=atoms)

    @classmethod
    def fit(cls, key: Array, X: Any, y: Any = None) -> "Discrete":
        """Every row of `X` as an equally likely atom. The key is unused, as nothing is random."""
        atoms = checks.as_array("X", X)
        checks.check_shape("X", atoms, (None, None))
        labels = None if y is None else class_indices(y, len(atoms))
        return cls(np.full(len(atoms), 1 / len(atoms), np.finfo(atoms.dtype).dtype), atoms, labels)

    @property
    def dimension(self) -> int:
        return self.atoms.shape[-1]

    def sample_components(self, key: Array, components: Array) -> Array:
        return self.atoms[components]

    @precise
    def map(self, matrix: ArrayLike | Callable[[Array], Array]) -> "Discrete":
        return unchecked_replace(self, atoms=apply_map(as_mapping(matrix, self), self.atoms))

    def as_numpyro(self) -> Any:
        import numpyro.distributions as dist

        from bregmi.priors.supports import Refusal, SupportedMixture, mixing

        points = dist.Delta(self.atoms, event_dim=1)
        return SupportedMixture(mixing(self.weights), points, Refusal("atoms have no density"))


class SignedAtoms(Discrete):
    """Draws from a prior that `is_signed`, which a channel must treat as it treats that prior."""

    is_signed = True
