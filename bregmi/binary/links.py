"""Channels built from logits, for `design(key, build, prior, params=...)` (Wang et al., eq 53)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bregmi.channels import Channel, PoissonChannel
from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.pytree import Pytree, assemble, unchecked_replace


def _link(logits: Array, rounded: Array) -> Array:
    return jnp.where(rounded, logits > 0, jax.nn.sigmoid(logits))


def _check_names(params: Any, *names: str) -> None:
    if not isinstance(params, dict) or set(params) != set(names):
        raise ValueError(f"params must be a dict of {' and '.join(map(repr, names))}")


class LogisticLink(Pytree):
    """Builds `channel` with Φ = 1 / (1 + exp(−M)), from the parameters `{"logits": M}`.

    With `rounded`, Φ is 1 where M is positive and 0 elsewhere, and has no slope in M.
    """

    channel: Channel
    rounded: Array

    def __init__(self, channel: Channel, rounded: ArrayLike = False) -> None:
        if not isinstance(channel, Channel):
            raise ValueError(f"channel must be a bregmi channel, not {type(channel).__name__}")
        if callable(channel.phi):
            raise ValueError("a design of zeros and ones needs a matrix phi, not a function")
        self._set(channel=channel, rounded=jnp.asarray(rounded, bool))

    def __call__(self, params: dict[str, Array]) -> Channel:
        _check_names(params, "logits")
        checks.check_shape("logits", params["logits"], self.channel.phi.shape)
        return unchecked_replace(self.channel, phi=_link(params["logits"], self.rounded))


class Micromirrors(Pytree):
    """Builds the Poisson channel of masks B shown in turn, from `{"logits": M, "log_times": s}`.

    Φ = diag(t) B, with B as in `LogisticLink` and dwell times t = `exposure` · softmax(s). The
    dark counts are `dark_rate` · t. The signal and `dark_rate` are in counts per unit of time.
    """

    exposure: Array
    dark_rate: Array
    rounded: Array

    def __init__(
        self, exposure: ArrayLike, dark_rate: ArrayLike = 0.0, rounded: ArrayLike = False
    ) -> None:
        exposure = checks.as_array("exposure", exposure, real=True)
        checks.check_shape("exposure", exposure, ())
        checks.require("exposure", exposure, lambda value: value > 0, "be positive")
        dark_rate = checks.as_array("dark_rate", dark_rate, real=True)
        checks.check_shape("dark_rate", dark_rate, ())
        checks.check_nonnegative("dark_rate", dark_rate)
        self._set(exposure=exposure, dark_rate=dark_rate, rounded=jnp.asarray(rounded, bool))

    def times(self, params: dict[str, Array]) -> Array:
        return self.exposure * jax.nn.softmax(params["log_times"])

    def __call__(self, params: dict[str, Array]) -> PoissonChannel:
        _check_names(params, "logits", "log_times")
        checks.check_shape("logits", params["logits"], (None, None))
        checks.check_shape("log_times", params["log_times"], params["logits"].shape[:1])
        return _show(self, params)


@compiled()
def _show(mirrors: Micromirrors, params: dict[str, Array]) -> PoissonChannel:
    times = mirrors.times(params)
    phi = times[:, None] * _link(params["logits"], mirrors.rounded)
    return assemble(PoissonChannel, phi=phi, dark_current=mirrors.dark_rate * times)
