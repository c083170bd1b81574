"""The vector Poisson channel (Wang et al., eq 1)."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi.channels.base import Channel
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.sampling import poisson_quantile, uniforms
from bregmi.core.settings import precise


class PoissonChannel(Channel):
    """Y ~ Pois(ΦX + λ), independently in each row. Counts are stored as floats.

    Args:
        phi: (m, n), not negative.
        dark_current: λ, the mean count with no signal: a scalar or (m,), not negative.
    """

    dark_current: Array

    def __init__(self, phi: ArrayLike, dark_current: ArrayLike = 0.0) -> None:
        self._set_phi(phi, real=True)
        checks.check_nonnegative("phi of a Poisson channel", self.phi)
        dark_current = checks.as_array("dark_current", dark_current, like=self.phi, real=True)
        checks.check_shape("dark_current", dark_current, (), (len(self.phi),))
        checks.check_nonnegative("dark_current", dark_current)
        self._set(dark_current=dark_current)

    @precise
    def rates(self, x: Array) -> Array:
        """Mean counts (..., m) of the signals `x` (..., n)."""
        return x @ self.phi.T + self.dark_current

    def measure(self, key: Array, x: Array) -> Array:
        reason = "Poisson counts have no pathwise derivative; differentiate mutual_information"
        rates = no_derivative(self.rates(x), reason)
        return poisson_quantile(uniforms(key, rates.shape, rates.dtype), rates)

    def as_measurements(self, y: ArrayLike) -> Array:
        y = super().as_measurements(y)
        checks.require("y", y, np.isrealobj, "hold real counts")
        checks.require("y", y, lambda y: y >= 0, "hold counts, but some are negative")
        checks.require("y", y, lambda y: y == np.floor(y), "hold counts, but some are fractional")
        return y
