"""A lower bound on I(C;Y) that needs rows of data and no prior, and its compiled ascent.

For any classifier q, I(C;Y) ≥ H(C) + E log q(C|Y). Here Y = Φ(X + E) with X a training row and E
white noise, and q is the class posterior of a Gaussian mixture, learned along with Φ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bregmi.core.numerics import compiled

BATCH = 128
_NOISE_ROWS = 4096
_FULL_COVARIANCES = 16  # with more measurements than this, those of q are diagonal
_RATES = (0.04, 0.015)  # for Φ, and for q
# Late in an ascent, q is mixed with a constant, so that hopeless rows stop pulling at Φ. Any
# earlier, a whole class that starts out wrong would be given up.
_FLOOR = 0.5
_UNUSED = -1e9


def bucket(size: int, least: int) -> int:
    """The size to pad to, so that similar problems share one compilation."""
    return max(least, 1 << (size - 1).bit_length())


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


class Rows(NamedTuple):
    """Training rows in random order, their classes and white noise, padded and on the device."""

    x: Array
    classes: Array
    noise: Array
    size: int

    @classmethod
    def of(cls, rng: np.random.Generator, x: np.ndarray, classes: np.ndarray) -> "Rows":
        count, width = bucket(len(x), 1024), bucket(x.shape[1], 16)
        arrays = (
            padded(x.astype(np.float32), count, width),
            padded(classes.astype(np.int32), count),
            rng.standard_normal((_NOISE_ROWS, width), np.float32),
        )
        return cls._make((*jax.device_put(arrays), len(x)))


class Model(NamedTuple):
    """Φᵀ (d, m); the natural parameters of q, one column a component; each component's class."""

    phi: Any
    table: Any
    labels: Any

    @classmethod
    def of(cls, phi: np.ndarray, centres: np.ndarray, labels: np.ndarray, room: int) -> "Model":
        """q at unit covariances, with `room` for components. Padding gets no gradient."""
        m, count = phi.shape[1], -(-room // 16) * 16
        m = bucket(m, 4) if m <= _FULL_COVARIANCES else m
        table = np.zeros((_statistics(np.zeros((1, m))).shape[1], count), np.float32)
        table[0] = _UNUSED
        table[0, : len(labels)] = -(centres**2).sum(1) / 2
        table[1 : 1 + centres.shape[1], : len(labels)] = centres.T
        phi = padded(phi.astype(np.float32), bucket(len(phi), 16), m)
        return cls(phi, table, padded(labels.astype(np.int32), count))

    def logits(self, x: Any) -> Any:
        return _statistics(x @ self.phi[: x.shape[1]]) @ self.table


def _statistics(y: Any) -> Any:
    """1, y and the products of its entries, in NumPy or in JAX."""
    xp = y.__array_namespace__()
    one = xp.concat([xp.ones_like(y[:, :1]), y], axis=1)
    if y.shape[1] > _FULL_COVARIANCES:
        return xp.concat([one, y * y], axis=1)
    return (one[:, :, None] * one[:, None]).reshape(len(y), -1)


@compiled()
def ascend(
    model: Model, rows: Rows, first: Any, count: Any, deviation: Any, reach: Array, steps: Any
) -> tuple[Model, Array]:
    """Adam on `count` rows from `first` on, and the mean log-loss of its last steps.

    Args:
        deviation: of the noise.
        reach: (d, 1), the size of a step in each row of `model.phi`.
    """
    adam = optax.scale_by_adam(0.9, 0.99)

    def loss(params: tuple[Array, Array], x: Array, classes: Array, floor: Array) -> Array:
        logits = Model(params[0] * reach, params[1], None).logits(x)
        own = jnp.where(model.labels == classes[:, None], logits, _UNUSED)
        log_q = jax.nn.logsumexp(own, 1) - jax.nn.logsumexp(logits, 1)
        return -jnp.logaddexp(log_q, floor).mean()

    def step(number: Array, carry: Any) -> Any:
        params, state, recent = carry
        # lax.rem, as % compiles to several operations more.
        chosen = jax.lax.rem(number * BATCH + jnp.arange(BATCH), count)
        chosen = jax.lax.rem(first + chosen, rows.size)
        offset = jax.lax.rem(number * 977, _NOISE_ROWS - BATCH)
        x = rows.x[chosen] + deviation * jax.lax.dynamic_slice_in_dim(rows.noise, offset, BATCH)
        left = (1 - number / steps).astype(x.dtype)
        floor = jnp.where(left < 0.5, np.log(_FLOOR), _UNUSED).astype(x.dtype)
        value, gradient = jax.value_and_grad(loss)(params, x, rows.classes[chosen], floor)
        moves, state = adam.update(gradient, state)
        params = tuple(p - r * left * v for p, r, v in zip(params, _RATES, moves, strict=True))
        return params, state, 0.98 * recent + 0.02 * value

    params = model.phi / reach, model.table
    start = params, adam.init(params), jnp.float32(0)
    (phi, table), _, recent = jax.lax.fori_loop(0, steps, step, start)
    return Model(phi * reach, table, model.labels), recent
