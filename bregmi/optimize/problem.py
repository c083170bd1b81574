"""A design problem: parameters in, objective out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from bregmi.channels import Channel
from bregmi.core.pytree import Pytree, static, unchecked_replace
from bregmi.information import Estimate, estimate, mutual_information
from bregmi.information.api import REPLICATES
from bregmi.information.result import standard_error, unbiased
from bregmi.priors import Prior

# The final estimate takes this many times the draws of a step.
_FINAL_DRAWS = 16


class Problem(Pytree):
    """Arrays are leaves and choices are static, so only a new choice compiles anything."""

    build: Callable[[Any], Channel]
    prior: Prior
    target: dict[str, Array] | Callable[[Array, Channel], Array]
    project: Any
    monitor: Callable[[Channel], Any] | None
    revives_rows: bool = static()
    num_samples: int = static()
    method: str = static()
    mesh: Mesh | None = static()

    def objective(self, params: Any, key: Array) -> tuple[Array, Any]:
        """The value to ascend, and what the monitor sees."""
        channel = self.build(params)
        watched = None if self.monitor is None else self.monitor(jax.lax.stop_gradient(channel))
        if callable(self.target):
            value = jnp.asarray(self.target(key, channel))
            if value.shape != () or value.dtype.kind != "f":
                raise ValueError(f"target must return a real scalar, not {jax.typeof(value)}")
            return value, watched
        terms = self._each_target(mutual_information, key, channel, self.num_samples)
        return jnp.stack([weight * term for weight, term in terms]).sum(), watched

    def assess(self, params: Any, key: Array) -> Estimate:
        if callable(self.target):
            keys = jax.random.split(key, REPLICATES // 2)
            values = jax.lax.map(lambda each: self.objective(params, each)[0], keys)
            return unbiased(values.mean(), standard_error(values))
        count = _FINAL_DRAWS * self.num_samples
        terms = self._each_target(estimate, key, self.build(params), count)
        ends = jnp.array([[weight * t.lower, weight * t.upper] for weight, t in terms])
        return unchecked_replace(
            terms[0][1],
            value=sum(weight * term.value for weight, term in terms),
            stderr=jnp.linalg.norm(jnp.stack([weight * term.stderr for weight, term in terms])),
            lower=ends.min(1).sum(),
            upper=ends.max(1).sum(),
        )

    def _each_target(self, function: Callable, key: Array, channel: Channel, count: int) -> list:
        assert isinstance(self.target, dict)
        keys = [key] if len(self.target) == 1 else jax.random.split(key, len(self.target))
        options = {"num_samples": count, "method": self.method, "mesh": self.mesh}
        return [
            (weight, function(each, channel, self.prior, target=name, **options))
            for each, (name, weight) in zip(keys, self.target.items(), strict=True)
        ]


def with_phi(channel: Channel, phi: Array) -> Channel:
    return unchecked_replace(channel, phi=phi)
