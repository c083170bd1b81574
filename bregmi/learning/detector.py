"""The noise of the detectors, as a fit and its decoders see it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.pytree import Pytree, static

# Of the gamma law of an unknown brightness: nine rows in ten get from a sixth of the mean light
# to 2.4 times it.
BRIGHTNESS_SHAPE = 2.0


class Detector(Pytree):
    """Shot noise, read noise and errors of gain. A Gaussian instrument has none of them.

    Its own noise is white in the rows, as Φ is orthonormal, so it is handled with the ridge.

    Attributes:
        reads_shape: whether a row's brightness is unknown, so that only its shape counts.
        dark_current, read_variance: in counts. Like `tolerance`, they are scalars or (m,).
        tolerance: the relative standard deviation of each filter's transmission.
    """

    counts_photons: bool = static(default=False)
    reads_shape: bool = static(default=False)
    dark_current: Any = 0.0
    read_variance: Any = 0.0
    tolerance: Any = 0.0

    def summed(self, copies: np.ndarray) -> "Detector":
        """For the sums of so many detectors behind copies of each filter."""
        if not self.counts_photons:
            return self
        dark, read = self.dark_current * copies, self.read_variance * copies
        return Detector(True, self.reads_shape, dark, read, self.tolerance / copies**0.5)

    def variance(self, signal: Any) -> Any:
        """Of the reading of each `signal`, which is Φx."""
        if not self.counts_photons:
            return 0 * signal
        return signal.clip(0) + self.dark_current + self._electronic_variance(signal)

    def read(self, rng: np.random.Generator, signal: np.ndarray) -> np.ndarray:
        if not self.counts_photons:
            return signal
        counts = rng.poisson(np.maximum(signal, 0) + self.dark_current)
        return rng.normal(counts, np.sqrt(self._electronic_variance(signal)))

    def read_smoothly(self, signal: Array, normals: list[Array]) -> Array:
        """`read` from two sets of standard `normals`, with a slope in `signal`.

        The count is the Cornish-Fisher expansion of Poisson's quantile, r + √r ε + (ε² − 1)/6,
        rounded. Its slope is that of r + √(r + ¼) ε, where the ¼ keeps it finite in the dark.
        """
        if not self.counts_photons:
            return signal
        rates, (shot, electronic) = jnp.maximum(signal, 0) + self.dark_current, normals
        smooth = rates + jnp.sqrt(rates + 0.25) * shot
        # The skew fades out below one count, or a dark detector would fire.
        skew = jnp.minimum(jnp.sqrt(2 * rates), 1) * (shot**2 - 1) / 6
        counts = jnp.maximum(jnp.round(rates + jnp.sqrt(rates) * shot + skew), 0)
        spread = jnp.sqrt(self._electronic_variance(signal) + 1e-12)
        return smooth + jax.lax.stop_gradient(counts - smooth) + spread * electronic

    def features(self, y: Any) -> Any:
        """What a network reads: for counts the generalised Anscombe transform, whose noise is even.

        At an unknown brightness, it reads their direction and the logarithm of their length.
        """
        if not self.counts_photons:
            return y
        xp, light = y.__array_namespace__(), y - self.dark_current * self.reads_shape
        roots = xp.sqrt(xp.maximum(light + self.read_variance, 0) + 3 / 8)
        if not self.reads_shape:
            return roots
        length = xp.sqrt((roots**2).sum(-1, keepdims=True))
        return xp.concat([roots / length, xp.log(length)], axis=-1)

    def _electronic_variance(self, signal: Any) -> Any:
        return self.read_variance + (self.tolerance * signal) ** 2
