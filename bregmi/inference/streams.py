"""Random numbers from an integer hash, which fuses with the code that uses them.

On a CPU each call to `jax.random` compiles a loop of its own, and particles need a dozen.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.sampling import normal_quantile, unit_interval
from bregmi.core.xla import computed_once

_GOLDEN = np.uint32(0x9E3779B9)


class Stream(NamedTuple):
    """Two 32-bit words. Like a key, it is drawn from once, or else only branched."""

    first: Array
    second: Array

    @classmethod
    def of(cls, key: Array) -> "Stream":
        words = jax.random.key_data(key)
        return cls(words[0], words[-1]).branch(0)

    def branch(self, number: Array | int) -> "Stream":
        """An independent stream for each `number`."""
        second = _mix(_mix(self.second + jnp.uint32(number) * _GOLDEN) + self.first + _GOLDEN)
        return Stream(_mix(self.second ^ _mix(second + self.first)), second)

    def key(self) -> Array:
        return jax.random.wrap_key_data(jnp.stack(self), impl="threefry2x32")

    def uniforms(self, shape: tuple[int, ...], dtype: Any) -> Array:
        counter = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        return unit_interval(_mix(_mix(counter + self.first) ^ self.second), dtype)

    def normals(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return computed_once(normal_quantile(self.uniforms(shape, dtype)))


@jax.jit
def _mix(word: Array) -> Array:
    """The finaliser of MurmurHash3: one to one, and each bit in affects every bit out."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
