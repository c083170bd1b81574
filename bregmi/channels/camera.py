"""A camera: shot noise, a full well, read noise, gain and offset."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi.channels.base import StandardForm
from bregmi.channels.photons import PhotonChannel
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.pytree import unchecked_replace
from bregmi.noise import CameraNoise, NoiseModel


class CameraChannel(PhotonChannel):
    """Y = `offset` + `gain` · (min(Pois(ΦX + λ), `full_well`) + `read_noise` · N(0, 1)).

    Every setting is a scalar or (m,). Readings are real, and may be below the offset.

    Args:
        phi: (m, n), not negative; or a function from one signal to its m rates.
        dark_current: λ, in electrons.
        read_noise: its standard deviation, in electrons.
        gain: units of Y for each electron. Like `offset`, it does not affect information.
        full_well: the most electrons that a pixel holds, a whole number; None for no limit.
    """

    read_noise: Array
    gain: Array
    offset: Array
    full_well: Array | None

    saved_as = "CameraChannel"
    _ROW_SETTINGS = ("dark_current", "read_noise", "gain", "offset", "full_well")  # type: ignore[assignment]

    def __init__(
        self,
        phi: ArrayLike | Callable[[Array], Array],
        dark_current: ArrayLike = 0.0,
        *,
        read_noise: ArrayLike,
        gain: ArrayLike = 1.0,
        offset: ArrayLike = 0.0,
        full_well: ArrayLike | None = None,
        **fields: Any,
    ) -> None:
        self._set_phi(phi, real=True)
        settings = {"read_noise": read_noise, "gain": gain, "offset": offset}
        self._set(**{name: self._per_row(name, value) for name, value in settings.items()})
        checks.check_nonnegative("read_noise", self.read_noise)
        checks.require("gain", self.gain, lambda gain: gain > 0, "be positive")
        if full_well is not None:
            well = self._per_row("full_well", full_well)
            rule = "be a whole number of electrons, at least 1"
            checks.require("full_well", well, lambda w: (w >= 1) & (w == np.floor(w)), rule)
            full_well = well
        self._set(full_well=full_well)
        super().__init__(self.phi, dark_current, **fields)

    def noise_model(self) -> NoiseModel:
        if self._overrides(CameraChannel, "likelihood"):
            return super().noise_model()
        well = no_derivative(self.full_well, "full_well is a whole number, and has no derivative")
        return CameraNoise(self.read_noise, well)

    def standard_form(self, signed: bool = False) -> StandardForm:
        """In electrons."""
        log_jacobian = -jnp.log(jnp.broadcast_to(self.gain, len(self.phi))).sum()
        form = super().standard_form(signed)
        return unchecked_replace(
            form, origin=self.offset, scale=1 / self.gain, log_jacobian=log_jacobian
        )
