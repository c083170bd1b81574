"""A design problem: parameters in, objective out."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bregmi import constraints
from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.core.draws import Plan
from bregmi.core.pytree import Pytree, as_argument, static, unchecked_replace
from bregmi.estimators.result import unbiased
from bregmi.inference import Estimate
from bregmi.inference.information import estimate_with
from bregmi.inference.methods import TARGETS
from bregmi.priors import Prior

Target = str | Mapping[str, ArrayLike] | Callable[[Array, Channel], Array]


class Problem(Pytree):
    """Arrays are leaves and choices are static, so only a new choice compiles anything."""

    build: Callable[[Any], Channel]
    prior: Prior
    target: dict[str, Array] | Callable[[Array, Channel], Array]
    project: Any
    monitor: Callable[[Channel], Any] | None
    optimizer: Any  # from `as_optimizer`
    scales: Array | None  # of the features, where the parameters are Φ and there is a prior
    designs_phi: bool = static()  # the parameters are Φ itself
    counts_photons: bool = static()  # and it is that of a Poisson channel
    plan: Plan = static()
    method: str = static()

    def objective(self, params: Any, key: Array) -> tuple[Array, Estimate]:
        """The value to ascend, and the same with its diagnostics."""
        channel = self.build(params)
        if callable(self.target):
            value = jnp.asarray(self.target(key, channel))
            if value.shape != () or value.dtype.kind != "f":
                raise ValueError(f"target must return a real scalar, not {jax.typeof(value)}")
            return value, unbiased(value, jnp.zeros_like(value), 0)
        keys = [key] if len(self.target) == 1 else jax.random.split(key, len(self.target))
        terms = [
            (weight, estimate_with(each, channel, self.prior, name, self.plan, self.method))
            for each, (name, weight) in zip(keys, self.target.items(), strict=True)
        ]
        total = unchecked_replace(
            terms[0][1],
            value=sum(weight * term.value for weight, term in terms),
            stderr=sum(jnp.abs(weight) * term.stderr for weight, term in terms),
            lower=sum(jnp.minimum(weight * t.lower, weight * t.upper) for weight, t in terms),
            upper=sum(jnp.maximum(weight * t.lower, weight * t.upper) for weight, t in terms),
        )
        return total.value, total

    def watch(self, params: Any) -> Any:
        return None if self.monitor is None else self.monitor(self.build(params))


def as_target(target: Target) -> Any:
    """A function that `jit` can take, or a checked weight for each name."""
    if callable(target):
        return as_argument(target)
    weights = {target: 1.0} if isinstance(target, str) else target
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(f"target must be a name, weights for names or a function, not {target!r}")
    converted = {}
    for name, weight in weights.items():
        checks.check_choice("target", name, TARGETS)
        converted[name] = checks.as_array(f"target[{name!r}]", weight, real=True)
        checks.check_shape(f"target[{name!r}]", converted[name], ())
    return converted


def with_phi(channel: Channel, phi: Array) -> Channel:
    return unchecked_replace(channel, phi=phi)


def as_projection(constraint: Any, counts_photons: bool) -> Any:
    """One projection for `constraint`, which also keeps a Poisson Φ from going below 0."""
    project = constraints.combine(constraint)
    if not counts_photons:
        return project
    # A user's own projection may both need Φ ≥ 0 and undo it.
    bound = constraints.nonnegative()
    return constraints.combine([bound, project, bound] if project.is_custom else [bound, project])
