"""What both channels have: a measurement matrix."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.padding import with_padded_rows
from bregmi.core.pytree import Pytree
from bregmi.priors import Prior

MAX_ROWS = 4096


class Channel(Pytree):
    """m noisy linear measurements of a signal with n features.

    Attributes:
        phi: (m, n), the measurement matrix Φ.
    """

    phi: Array

    def sample(self, key: Array, x: ArrayLike) -> Array:
        """Simulate measurements (..., m) of the signals `x` (..., n), with independent noise."""
        x = checks.as_array("x", x)
        checks.check_shape("x", x, (*x.shape[:-1], self.phi.shape[1]))
        y = with_padded_rows(lambda rows: _measure(checks.as_key(key), self, rows), x)
        checks.require("x", y, lambda y: y == y, "give rates phi @ x that are not negative")
        return y

    def as_measurements(self, y: ArrayLike) -> Array:
        """`y` as an array (..., m) that this channel could have produced."""
        y = checks.as_array("y", y, like=self.phi)
        checks.check_shape("y", y, (*y.shape[:-1], len(self.phi)))
        return y

    def measure(self, key: Array, x: Array) -> Array:
        """`sample` for rows (count, n), without checks."""
        raise NotImplementedError

    def _set_phi(self, phi: Any, real: bool) -> None:
        phi = checks.as_array("phi", phi, real=real)
        checks.check_shape("phi", phi, (None, None))
        checks.as_count("the number of rows of phi", len(phi), high=MAX_ROWS)
        self._set(phi=phi)


@compiled()
def _measure(key: Array, channel: Channel, x: Array) -> Array:
    return channel.measure(key, x)


def check_problem(channel: Channel, prior: Prior) -> None:
    """Raise unless `channel` can measure signals from `prior`."""
    if not isinstance(channel, Channel):
        raise ValueError(f"channel must be a bregmi channel, not {type(channel).__name__}")
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a bregmi prior, not {type(prior).__name__}")
    if channel.phi.ndim != 2 or prior.weights.ndim != 1:
        raise ValueError("channel and prior must not be batched; map over them with jax.vmap")
    if channel.phi.shape[1] != prior.dimension:
        raise ValueError(
            f"phi has {channel.phi.shape[1]} columns, but the prior has {prior.dimension} features"
        )
