"""A channel whose noise is any numpyro distribution."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bregmi.channels.base import Channel, as_function
from bregmi.core.functions import TracedFunction
from bregmi.core.pytree import unchecked_replace
from bregmi.noise import LikelihoodNoise, NoiseModel


class LikelihoodChannel(Channel):
    """Y ~ `likelihood`(ΦX).

    Information is differentiable in Φ and in any array that `likelihood` reads.

    Args:
        phi: (m, n), or a function from one signal to its m means.
        likelihood: a JAX function from those means to a numpyro distribution of m independent
            entries, such as `lambda means: dist.Binomial(100, -jnp.expm1(-means / 100))`.
    """

    likelihood: Callable[[Array], Any]  # type: ignore[assignment]

    saved_as = "LikelihoodChannel"  # so that saving names the function as what it cannot hold

    def __init__(
        self, phi: ArrayLike | Callable[[Array], Array], likelihood: Callable[[Array], Any]
    ) -> None:
        self._set_phi(phi, real=True)
        if not callable(likelihood) or hasattr(type(likelihood), "log_prob"):
            kind = type(likelihood).__name__
            raise ValueError(f"likelihood must be a function of the means, not a {kind}")
        self._set(likelihood=as_function(likelihood))

    def noise_model(self) -> NoiseModel:
        return LikelihoodNoise(self.likelihood)

    def traced_for(self, n: int, dtype: Any) -> Self:
        channel = super().traced_for(n, dtype)
        likelihood = TracedFunction.of(self.likelihood, len(channel.phi), jnp.finfo(dtype).dtype)
        return unchecked_replace(channel, likelihood=likelihood)
