"""The vector Poisson channel (Wang et al., eq 1)."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.channels.photons import PhotonChannel
from bregmi.core import checks
from bregmi.core.pytree import assemble
from bregmi.core.settings import precise
from bregmi.noise import NoiseModel, PoissonNoise


class PoissonChannel(PhotonChannel):
    """Y ~ Pois(ΦX + λ), independently in each row. Counts are stored as floats.

    Under a `GaussianMixture`, whose signals can be negative, the rates are max(ΦX, 0) + λ.

    Args:
        phi: (m, n), not negative; or a function from one signal to its m rates.
        dark_current: λ, the mean count with no signal: a scalar or (m,), not negative.
    """

    saved_as = "PoissonChannel"

    def __init__(
        self,
        phi: ArrayLike | Callable[[Array], Array],
        dark_current: ArrayLike = 0.0,
        **fields: Any,
    ) -> None:
        super().__init__(phi, dark_current, **fields)

    def likelihood(self, means: Array) -> Any:
        import numpyro.distributions as dist

        return dist.Poisson(means)

    @property
    def has_poisson_noise(self) -> bool:  # type: ignore[override]
        return not self._overrides(PoissonChannel, "likelihood", "noise_model")

    def noise_model(self) -> NoiseModel:
        is_own = self._overrides(PoissonChannel, "likelihood")
        return super().noise_model() if is_own else PoissonNoise()

    def as_measurements(self, y: ArrayLike) -> Array:
        if not self.has_poisson_noise:
            return super().as_measurements(y)
        checks.require("y", checks.as_array("y", y), np.isrealobj, "hold real counts")
        y = super().as_measurements(y)
        checks.require("y", y, lambda y: y >= 0, "hold counts, but some are negative")
        checks.require("y", y, lambda y: y == np.floor(y), "hold counts, but some are fractional")
        return y

    def check_possible(self, y: Array) -> None:
        if self.is_linear and self.has_poisson_noise and not checks.is_traced(self):
            lit = np.any(np.asarray(self.phi), 1) | (np.asarray(self.dark_current) > 0)
            checks.require("y", y, lambda y: lit | (y == 0), "be 0 where row and dark current are")

    def blank(self, rows: int, dtype: Any) -> "PoissonChannel | None":
        if not (self.is_linear and self.has_poisson_noise):
            return None
        phi = np.zeros((rows, self.phi.shape[1]), self.phi.dtype)
        return assemble(PoissonChannel, phi=phi, dark_current=np.zeros(rows, dtype))

    def with_rows(self, start: Array, rows: Any) -> Self:
        dark_current = jnp.broadcast_to(rows.dark_current, len(rows.phi))
        return self._with_blocks(start, phi=rows.phi, dark_current=dark_current)

    def bregman_generator(self) -> Callable[[Array], Array]:
        if self.is_linear and self.has_poisson_noise:
            return Partial(_generator, self)
        return super().bregman_generator()


@precise
def _generator(channel: PoissonChannel, x: Array) -> Array:
    checks.check_shape("x", x, channel.phi.shape[1:])
    return xlogy(x, channel.rates(x)[:, None])
