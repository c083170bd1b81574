"""What every prior has: weighted components, each with a class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.pytree import Pytree, static
from bregmi.core.sampling import categorical_quantile, uniforms

MAX_CLASSES = 2**20


class Prior(Pytree):
    """A mixture over signals X with n features.

    Attributes:
        weights: (K,) probabilities of the components.
        labels: (K,) class of each component, counted from 0.
        num_classes: how many classes there are; some may be empty.
    """

    weights: Array
    labels: Array
    num_classes: int = static()

    @property
    def dimension(self) -> int:
        """n, the number of features."""
        raise NotImplementedError

    def sample_components(self, key: Array, components: Array) -> Array:
        """One signal from each of the given components, (len(components), n)."""
        raise NotImplementedError

    @property
    def given_labels(self) -> Array | None:
        """`labels`, or None where each component is its own class."""
        return vars(self)["labels"]

    @property
    def class_weights(self) -> Array:
        return self.sum_by_class(self.weights)

    def sum_by_class(self, values: Array) -> Array:
        """Sum (K, ...) over the components of each class."""
        if self.given_labels is None:
            return values
        return jax.ops.segment_sum(values, self.labels, self.num_classes)

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Independent signals, (num_samples, n), and their classes."""
        return _sample(checks.as_key(key), self, checks.as_count("num_samples", num_samples))

    def is_valid(self) -> Array:
        """Whether weights and labels are usable; this is the check that works under `jit`."""
        valid = (self.weights >= 0).all()
        valid &= jnp.abs(self.weights.sum() - 1) <= 2 * checks.WEIGHT_SUM_TOLERANCE
        if self.given_labels is not None:
            valid &= ((self.labels >= 0) & (self.labels < self.num_classes)).all()
        return valid

    def _set_components(self, weights: Any, labels: Any, num_classes: int | None) -> None:
        weights = checks.as_array("weights", weights, real=True)
        checks.check_weights("weights", weights)
        if labels is None:
            num_classes = len(weights)
        else:
            labels, num_classes = _as_labels(labels, len(weights), num_classes)
        self._set(weights=weights, labels=labels, num_classes=num_classes)


def _labels(prior: Prior) -> Array:
    return jnp.arange(prior.num_classes) if prior.given_labels is None else prior.given_labels


# Default labels are no leaf, so such a prior is all floats and compiles to the cheaper rules.
# The property comes after the class body, where it would have become the field's default.
Prior.labels = property(_labels)  # type: ignore[assignment, misc]


def _as_labels(labels: Any, count: int, num_classes: int | None) -> tuple[Array, int]:
    if num_classes is not None:
        num_classes = checks.as_count("num_classes", num_classes, high=MAX_CLASSES)
    if checks.is_traced(labels):
        labels = jnp.asarray(labels)
        checks.check_shape("labels", labels, (count,))
        if num_classes is None:
            raise ValueError("labels are traced, so give num_classes as a Python integer")
        return labels.astype(jnp.int32), num_classes
    labels = np.asarray(labels)
    checks.check_shape("labels", labels, (count,))
    limit = num_classes or MAX_CLASSES
    if labels.dtype.kind not in "biuf" or not np.all(
        (labels >= 0) & (labels < limit) & (labels == np.floor(labels))
    ):
        raise ValueError(f"labels must be whole numbers from 0 to {limit - 1}")
    with jax.ensure_compile_time_eval():
        return jax.device_put(labels.astype(np.int32)), num_classes or int(labels.max()) + 1


@compiled("num_samples")
def _sample(key: Array, prior: Prior, num_samples: int) -> tuple[Array, Array]:
    component_key, signal_key = jax.random.split(key)
    u = uniforms(component_key, (num_samples,), prior.weights.dtype)
    components = categorical_quantile(u, jnp.cumsum(prior.weights))
    return prior.sample_components(signal_key, components), prior.labels[components]
