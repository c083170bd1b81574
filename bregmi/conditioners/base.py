"""What a conditioner answers.

`conditioner(channel, prior, target)` prepares whatever all observations share, and returns a map
from a key and one y to a `Belief`. The estimators of information build on the same parts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.core.xla import unfused


class Belief:
    """The posterior given one y. It lives inside compiled code, where unused parts cost nothing.

    Attributes:
        log_evidence: log p(y).
        component_probs: (K,), the posterior of the prior's components.
    """

    log_evidence: Array
    component_probs: Array

    def mean(self, mask: Array | None = None) -> Array:
        """E[X | y], (n,); with a (K,) `mask`, also given that the component is one of those."""
        raise NotImplementedError

    def covariance(self) -> Array:
        """Cov[X | y], (n, n)."""
        raise NotImplementedError

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Draws of X given y, (num_samples, n), and the component of each."""
        raise NotImplementedError

    def diagnostics(self) -> dict[str, Array]:
        """Where "resolved" is false, everything else that the belief answers is NaN."""
        return {}


class Conditioner(NamedTuple):
    """`condition(key, y)`, and about how many numbers one call holds, which sets chunk sizes."""

    condition: Callable[[Array, Array], Belief]
    width: int


class WeightedSamples(Belief):
    """Signals `x` (K, S or 1, n), and their log-joint (K, S) with y, less a constant `shift`."""

    def __init__(
        self, x: Array, log_joint: Array, shift: Array | float = 0.0, **diagnostics: Array
    ) -> None:
        self.x, self.log_joint, self.reported = x, unfused(log_joint), diagnostics
        self.log_evidence = jax.nn.logsumexp(self.log_joint) + shift
        self.component_probs = self.probs().sum(1)

    def probs(self, mask: Array | None = None) -> Array:
        kept = (
            self.log_joint if mask is None else jnp.where(mask[:, None], self.log_joint, -jnp.inf)
        )
        return jax.nn.softmax(kept, axis=(0, 1))

    def _probs_of_x(self, mask: Array | None = None) -> Array:
        probs = self.probs(mask)
        return probs if self.x.shape[1] > 1 else probs.sum(1, keepdims=True)

    def pick(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Indices into `log_joint`, drawn by its weights."""
        u = uniforms(key, (num_samples,), self.log_joint.dtype)
        flat = categorical_quantile(u, jnp.cumsum(self.probs()))
        return jnp.divmod(flat, self.log_joint.shape[1])

    def mean(self, mask: Array | None = None) -> Array:
        return jnp.tensordot(self._probs_of_x(mask), self.x, 2)

    def covariance(self) -> Array:
        centred = self.x - self.mean()
        weighted = centred * self._probs_of_x()[..., None]
        return jnp.tensordot(weighted, centred.conj(), ((0, 1), (0, 1)))

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        component, index = self.pick(key, num_samples)
        x = self.x[component, index if self.x.shape[1] > 1 else 0]
        return jnp.where(jnp.isnan(self.log_evidence), jnp.nan, x), component

    def diagnostics(self) -> dict[str, Array]:
        return self.reported
