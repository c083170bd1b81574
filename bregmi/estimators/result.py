"""What an estimate of information reports."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon
from bregmi.core.pytree import Pytree, static
from bregmi.core.settings import precise


class Estimate(Pytree):
    """Information in nats.

    Attributes:
        value: the estimate; differentiable, unlike the diagnostics below.
        stderr: its standard error; 0 where a formula gives the value.
        lower, upper: estimates of bounds on the information. Both are `value` unless the method
            has a bias that more draws do not remove.
        ess: the typical effective sample size, for methods that use importance sampling.
        method: the method that was used.
        num_samples: the draws of Y that `value` averages; 0 where a formula gives it.
        is_resolved: a sampling method's own verdict, or None. Read it as `resolved`.
    """

    value: Array
    stderr: Array
    lower: Array
    upper: Array
    ess: Array | None = None
    method: str = static(default="")
    num_samples: Array | int | None = None
    is_resolved: Array | None = None

    @property
    @precise
    def resolved(self) -> Array:
        """False if the bounds are so far apart that they, not `value`, are the answer."""
        if self.is_resolved is not None:
            return self.is_resolved
        return self.upper - self.lower <= 0.04 * abs(self.value) + 4 * self.stderr

    def __str__(self) -> str:
        if self.value.ndim:
            return repr(self)
        if not jax.device_get(self).resolved:  # in NumPy, so that printing compiles nothing
            return f"between {self.lower:.4g} and {self.upper:.4g} nats (not resolved)"
        return f"{self.value:.6g} ± {self.stderr:.2g} nats"


def unbiased(value: Array, stderr: Array, num_samples: int | None = None) -> Estimate:
    """`num_samples` is needed only where it is not what was asked for."""
    return Estimate(value, stderr, value, value, num_samples=num_samples)


def standard_error(replicates: Array, floor: Array | float = 0.0) -> Array:
    """The standard error of the mean of independent replicates, and of rounding it."""
    count = len(replicates)
    # Student's t is this much wider, so that ± 1.96 standard errors still covers 95%.
    variance = replicates.var() / max(count - 1, 1) * (1 + 1.25 / count) ** 2
    scale = 4 * epsilon(replicates) * replicates.mean()
    return jnp.hypot(jnp.hypot(jnp.sqrt(variance), floor), scale)
