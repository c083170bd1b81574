"""What channels that count photons share: rates that are not negative, and a dark current."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.channels.base import Channel, StandardForm, at_least
from bregmi.core import checks
from bregmi.core.settings import precise
from bregmi.noise import CameraNoise, PoissonNoise


class PhotonChannel(Channel):
    """Photons arrive at the `rates` ΦX + λ; under a `GaussianMixture`, at max(ΦX, 0) + λ."""

    dark_current: Array

    nonnegative = True
    _ROW_SETTINGS = ("dark_current",)

    def __init__(
        self,
        phi: ArrayLike | Callable[[Array], Array],
        dark_current: ArrayLike = 0.0,
        **fields: Any,
    ) -> None:
        self._set_phi(phi, real=True)
        self._set(dark_current=self._per_row("dark_current", dark_current))
        checks.check_nonnegative("dark_current", self.dark_current)
        self._set_fields(fields)

    @precise
    def rates(self, x: Array) -> Array:
        """Mean counts (..., m) of the signals `x` (..., n)."""
        return self.apply(x) + self.dark_current

    def means(self, x: Array) -> Array:
        return self.rates(x)

    @property
    def is_linear(self) -> bool:
        return not callable(self.phi) and not self._overrides(PhotonChannel, *_MEANS)

    def standard_form(self, signed: bool = False) -> StandardForm:
        light, dark = Partial(type(self).apply, self), self.dark_current
        least = jnp.zeros_like(dark)
        if self._overrides(PhotonChannel, "rates", "means"):  # the dark current is inside them
            light, dark, least = Partial(type(self).means, self), least, dark
        valid = (self.dark_current >= 0).all() & (callable(self.phi) or (self.phi >= 0).all())
        return StandardForm(
            Partial(at_least, least, light) if signed else light,
            dark * jnp.where(valid, 1, jnp.nan),
            self.noise_model(),
            is_linear=self.is_linear and not signed,
        )

    @property
    def has_photon_noise(self) -> bool:  # type: ignore[override]
        if self.has_poisson_noise:
            return True
        noise = jax.eval_shape(lambda channel: channel.noise_model(), self)
        return type(noise) in (PoissonNoise, CameraNoise)

    def explain_nan(self) -> str:
        return (
            "the rates phi @ x + dark_current must be finite and not negative; check the prior for "
            f"negative atoms or signals, or for values too large for {self.dark_current.dtype}"
        )

    def traced_for(self, n: int, dtype: Any) -> Self:
        channel = super().traced_for(n, dtype)
        channel._check_rows(*self._ROW_SETTINGS)
        return channel


_MEANS = "apply", "rates", "means"
