"""`mutual_information` and `estimate`."""

from jax import Array
from jax.sharding import Mesh

from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.core.draws import Plan, flat_mesh
from bregmi.core.numerics import common_precision, compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.methods import METHODS
from bregmi.estimators.result import Estimate
from bregmi.inference.support import Method, choose_method, raise_if_nan
from bregmi.priors import Prior

_REPLICATES = 32


def mutual_information(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: str = "signal",
    num_samples: int = 2048,
    method: str = "auto",
    mesh: Mesh | None = None,
) -> Array:
    """Mutual information in nats, as a scalar whose gradient is the papers' closed form.

    It is differentiable once, in either mode, in every floating-point array of `channel` and
    `prior`. Under `jit`, an invalid model gives NaN for both the value and the gradient.

    Args:
        target: "signal" for I(X;Y), "class" for I(C;Y) or "nuisance" for I(N;Y).
        num_samples: Monte Carlo draws of Y in total. They are not used where a formula exists.
        method: "auto" picks the most accurate method that serves the problem.
        mesh: devices to spread the draws over; the result does not depend on it.
    """
    plan = Plan(checks.as_count("num_samples", num_samples), 1, flat_mesh(mesh))
    chosen = choose_method(METHODS, method, channel, prior, target)
    value = _value(checks.as_key(key), channel, prior, target, plan, chosen)
    raise_if_nan(value, channel)
    return value


def estimate(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: str = "signal",
    num_samples: int = 16384,
    method: str = "auto",
    mesh: Mesh | None = None,
) -> Estimate:
    """`mutual_information` with its standard error and diagnostics.

    The draws are split into 32 independent replicates, whose spread gives the standard error,
    so `num_samples` is rounded up to a multiple of 32.
    """
    plan = Plan(checks.as_count("num_samples", num_samples), _REPLICATES, flat_mesh(mesh))
    return estimate_with(checks.as_key(key), channel, prior, target, plan.times(1), method)


def estimate_with(
    key: Array, channel: Channel, prior: Prior, target: str, plan: Plan, method: str
) -> Estimate:
    """`estimate` for any plan. With one replicate, `stderr` is only what no spread could show."""
    chosen = choose_method(METHODS, method, channel, prior, target)
    result = _estimate(key, channel, prior, target, plan, chosen)
    raise_if_nan(result.value, channel)
    return result


def _run(
    key: Array, channel: Channel, prior: Prior, target: str, plan: Plan, method: Method
) -> Estimate:
    result = method.run(key, *common_precision((channel, prior)), target, plan)
    return unchecked_replace(result, method=method.name, num_samples=plan.num_samples)


_estimate = compiled("target", "plan", "method")(_run)


@compiled("target", "plan", "method")
def _value(
    key: Array, channel: Channel, prior: Prior, target: str, plan: Plan, method: Method
) -> Array:
    return _run(key, channel, prior, target, plan, method).value
