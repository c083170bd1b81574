"""`mutual_information` and `estimate`."""

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from bregmi.channels import Channel, raise_if_nan
from bregmi.core import checks
from bregmi.core.draws import Plan, flat_mesh
from bregmi.core.numerics import common_precision, compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.result import Estimate
from bregmi.inference.methods import Method, choose_method
from bregmi.priors import Prior

_REPLICATES = 32
UNRESOLVED = (
    "sampling cannot resolve this information: the posterior is too narrow or too far from "
    "Gaussian for the draws, or for float32, to follow. bm.estimate gives bounds on it, and "
    "method='lower_bound' gives a bound to train on. Less light, more noise, float64 or a simpler "
    "prior can make it resolvable; for a GaussianMixture under photon noise, try method='adaptive'"
)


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
    `prior`. Under `jit`, an invalid model gives NaN for both the value and the gradient. So does
    one that sampling cannot resolve; outside `jit` both raise a ValueError with the cause.

    Args:
        target: "signal" for I(X;Y), "class" for I(C;Y) or "nuisance" for I(N;Y).
        num_samples: Monte Carlo draws of Y in total. They are not used where a formula exists.
        method: "auto" picks the most accurate method that serves the problem.
        mesh: devices to spread the draws over; it changes the result only by rounding, or by
            where an iterative method stops.
    """
    plan = Plan(checks.as_count("num_samples", num_samples), 1, flat_mesh(mesh))
    chosen, channel = choose_method("estimator", method, channel, prior, target)
    result = _quickest(checks.as_key(key), channel, prior, target, plan, chosen, True)
    checks.require_true(result.is_resolved is None or result.is_resolved, UNRESOLVED)
    value = result.value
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
    key: Array,
    channel: Channel,
    prior: Prior,
    target: str,
    plan: Plan,
    method: str,
    first_try: bool = False,
) -> Estimate:
    """`estimate` for any plan. With one replicate, `stderr` is only what no spread could show."""
    chosen, channel = choose_method("estimator", method, channel, prior, target)
    if first_try and chosen.first_try is not None:
        chosen = chosen._replace(estimator=chosen.first_try, first_try=None)
    result = _quickest(key, channel, prior, target, plan, chosen, False)
    raise_if_nan(result.value, channel)
    return result


def _quickest(
    key: Array, channel: Channel, prior: Prior, target: str, plan: Plan, method: Method, bare: bool
) -> Estimate:
    """Outside `jit` and `vmap`, the costly samplers compile only for problems that need them."""
    if method.first_try is not None and checks.are_concrete((key, channel, prior)):
        quick = method._replace(estimator=method.first_try)
        result = _run(key, channel, prior, target, plan, quick, bare)
        if checks.concrete(result.is_resolved):
            return result
    return _run(key, channel, prior, target, plan, method, bare)


@compiled("target", "plan", "method", "bare")
def _run(
    key: Array, channel: Channel, prior: Prior, target: str, plan: Plan, method: Method, bare: bool
) -> Estimate:
    """A `bare` result has only its verdict and its value, which is NaN if it is not resolved."""
    result = method.estimator(key, *common_precision((channel, prior)), target, plan)
    if bare:
        resolved = result.is_resolved
        value = result.value if resolved is None else result.value * jnp.where(resolved, 1, jnp.nan)
        return Estimate(value, None, None, None, is_resolved=resolved)  # type: ignore[arg-type]
    taken = plan.num_samples if result.num_samples is None else result.num_samples
    return unchecked_replace(result, method=method.name, num_samples=jnp.asarray(taken, jnp.int32))
