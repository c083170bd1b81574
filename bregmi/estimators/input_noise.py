"""Information under a continuous prior with a mixture of input noise, by the chain rule.

I(X;Y) = I(X,N;Y) − I(N;Y|X) and I(N;Y) = I(X;Y) + I(N;Y|X) − I(X;Y|N), where knowing one source
leaves the channel with only the other.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.input_noise import in_measurements, needs_joint
from bregmi.core.draws import Plan
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.gaussian import gaussian_information
from bregmi.estimators.result import Estimate
from bregmi.priors import Prior


def with_input_noise(method: Callable[..., Estimate]) -> Callable[..., Estimate]:
    """Extend a method to mixtures of input noise, and to the nuisance."""

    def run(key: Array, channel: Any, prior: Prior, target: str, plan: Plan) -> Estimate:
        if not needs_joint(channel, target):
            return method(key, channel, prior, target, plan)
        first, second, third = jax.random.split(key, 3)
        if target == "nuisance":
            alone: GaussianChannel = unchecked_replace(channel, input_noise=None)
            return _difference(
                method(first, alone, prior, "signal", plan),
                run(second, channel, prior, "signal", plan),
                gaussian_information(third, alone, channel.input_noise, "signal", plan),
            )
        wide, joint = in_measurements(channel, prior)
        both = method(first, wide, joint, target, plan)
        if target == "class":
            return both
        alone = unchecked_replace(wide, phi=wide.phi[:, prior.dimension :])
        return _difference(gaussian_information(second, alone, joint.noise, "signal", plan), both)

    return run


def _difference(less: Estimate, *terms: Estimate) -> Estimate:
    """The sum of independent `terms` minus `less`. Noise below zero is cut, but not its slope."""
    value = sum(term.value for term in terms) - less.value
    return Estimate(
        value - jax.lax.stop_gradient(jnp.minimum(value, 0)),
        jnp.linalg.norm(jnp.stack([term.stderr for term in (less, *terms)])),
        jnp.maximum(sum(term.lower for term in terms) - less.upper, 0),
        jnp.maximum(sum(term.upper for term in terms) - less.lower, 0),
        terms[0].ess,
        num_samples=terms[0].num_samples,
        is_resolved=jnp.array(
            [t.is_resolved for t in (less, *terms) if t.is_resolved is not None]
        ).all(),
    )
