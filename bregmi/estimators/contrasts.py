"""θ(ĝ_G) − θ(ĝ): the posterior mean of the statistic within a class, against that over all.

Arrays start (components, draws).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.xla import unfused
from bregmi.estimators.labels import LabelInformation
from bregmi.noise import NoiseModel

# Added to every probability, so that an impossible class still has a mean. Its share is zero.
_LEAST_PROBABILITY = 1e-30


class Centred(NamedTuple):
    """A statistic, and its `offset` from an origin that all of a draw's statistics share.

    Offsets keep small differences between large values, and values keep a mean that is near zero.
    """

    offset: Array
    value: Array

    @classmethod
    def about(cls, value: Array, origin: Array) -> "Centred":
        return cls(value - origin, value)

    def mean(self, probs: Array, axis: int) -> "Centred":
        """The mean along `axis`, which is kept."""
        return jax.tree.map(lambda g: unfused(probs[..., None] * g).sum(axis, keepdims=True), self)

    def contrast(self, noise: NoiseModel, other: "Centred") -> Array:
        return noise.contrast(self.offset - other.offset, self.value, other.value)


def class_means(estimator: LabelInformation, probs: Array, means: Centred) -> Centred:
    """For each component, the mean over its class."""
    if estimator.labels is None:
        return means
    probs += _LEAST_PROBABILITY
    within = probs / estimator.by_class(probs)[estimator.labels]
    return jax.tree.map(
        lambda g: estimator.by_class(unfused(within[..., None] * g))[estimator.labels], means
    )


def class_contrasts(
    noise: NoiseModel, estimator: LabelInformation, probs: Array, means: Centred
) -> Array:
    """θ(ĝ_G) − θ(ĝ), (K, draws, m), from each component's probability and posterior mean."""
    return class_means(estimator, probs, means).contrast(noise, means.mean(probs, 0))


def of_own(values: Array, own: Array) -> Array:
    """Each draw's entry for the component that it came from."""
    return values[own, jnp.arange(len(own)) % values.shape[1]]
