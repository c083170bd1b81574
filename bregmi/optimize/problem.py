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
from bregmi.inference import Estimate
from bregmi.inference.information import estimate_with
from bregmi.inference.methods import TARGETS
from bregmi.priors import Prior
from bregmi.priors.base import with_guards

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
    nonnegative: bool = static()  # and the channel needs Φ ≥ 0
    plan: Plan = static()
    method: str = static()
    first_try: bool = static(default=False)  # see `Method.first_try`
    guard_share: ArrayLike = 0.0  # for any input noise that `build` makes or reads from its closure

    def guarded(self, share: ArrayLike) -> "Problem":
        """The problem with `share` of each fitted guard. A function as the target has none."""
        if callable(self.target):
            return self
        build, prior = with_guards((self.build, self.prior), share)
        return unchecked_replace(self, build=build, prior=prior, guard_share=share)

    def objective(self, params: Any, key: Array) -> tuple[Array, Estimate]:
        """The value to ascend, and the same with its diagnostics."""
        channel = self.build(params)
        if callable(self.target):
            value = jnp.asarray(self.target(key, channel))
            if value.shape != () or value.dtype.kind != "f":
                raise ValueError(f"target must return a real scalar, not {jax.typeof(value)}")
            return value, Estimate(
                value, jnp.zeros_like(value), value, value, num_samples=jnp.int32(0)
            )
        channel = with_guards(channel, self.guard_share)
        keys = [key] if len(self.target) == 1 else jax.random.split(key, len(self.target))
        terms = [
            (
                weight,
                estimate_with(
                    each, channel, self.prior, name, self.plan, self.method, self.first_try
                ),
            )
            for each, (name, weight) in zip(keys, self.target.items(), strict=True)
        ]
        total = _weighted_sum(terms)
        return total.value, total

    def has_first_try(self) -> bool:
        """Whether the method may be the adaptive one, whatever channel `build` gives."""
        if callable(self.target) or self.prior.latent_dimension is None:
            return False
        # Gaussians have methods of their own on most channels.
        return self.method == "adaptive" or (self.method == "auto" and not self.prior.is_signed)

    def watch(self, params: Any) -> Any:
        return None if self.monitor is None else self.monitor(self.build(params))


def _weighted_sum(terms: list[tuple[Array, Estimate]]) -> Estimate:
    """It is resolved only if every term is, and reports the draws of the term that took most."""
    # A weight of zero cancels even an infinite bound.
    ends = [
        weight * jnp.where(weight == 0, 0, jnp.stack([t.lower, t.upper])) for weight, t in terms
    ]
    verdicts = [term.is_resolved for _, term in terms if term.is_resolved is not None]
    return unchecked_replace(
        terms[0][1],
        value=sum(weight * term.value for weight, term in terms),
        stderr=sum(jnp.abs(weight) * term.stderr for weight, term in terms),
        lower=sum(pair.min() for pair in ends),
        upper=sum(pair.max() for pair in ends),
        num_samples=jnp.array([term.num_samples for _, term in terms]).max(),
        is_resolved=jnp.array(verdicts).all() if verdicts else None,
    )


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


def as_projection(constraint: Any, nonnegative: bool) -> Any:
    """One projection for `constraint`, which also keeps Φ ≥ 0 if `nonnegative`."""
    project = constraints.combine(constraint)
    if not nonnegative:
        return project
    # A user's own projection may both need Φ ≥ 0 and undo it.
    bound = constraints.nonnegative()
    return constraints.combine([bound, project, bound] if project.is_custom else [bound, project])
