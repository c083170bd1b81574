"""Which priors, channels and targets go together, and why a result can be NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from bregmi.channels import Channel, GaussianChannel, PoissonChannel, check_problem
from bregmi.core import checks
from bregmi.priors import Discrete, GaussianMixture, Prior

TARGETS = ("signal", "class", "nuisance")


class Method(NamedTuple):
    """An implementation, and the (channel, prior) pairs that it serves."""

    name: str
    serves: Callable[[Any, Any], bool]
    run: Callable[..., Any]
    automatic: bool = True


def has_gaussian_output(channel: Channel, prior: Prior) -> bool:
    return isinstance(channel, GaussianChannel) and isinstance(prior, GaussianMixture | Discrete)


def has_finite_rates(channel: Channel, prior: Prior) -> bool:
    real_atoms = isinstance(prior, Discrete) and not np.iscomplexobj(prior.atoms)
    return isinstance(channel, PoissonChannel) and real_atoms


def choose_method(
    methods: tuple[Method, ...], name: str, channel: Channel, prior: Prior, target: str
) -> Method:
    """The first of `methods` with this name that serves the problem; "auto" matches any default."""
    check_problem(channel, prior)
    checks.check_choice("target", target, TARGETS)
    checks.check_choice("method", name, dict.fromkeys(["auto", *(each.name for each in methods)]))
    if target == "nuisance" and getattr(channel, "input_noise", None) is None:
        raise ValueError("target='nuisance' needs a GaussianChannel with input_noise")
    serving = [each for each in methods if each.serves(channel, prior)]
    for method in serving:
        if method.name == name or (name == "auto" and method.automatic):
            return method
    pair = f"a {type(prior).__name__} prior on a {type(channel).__name__}"
    if serving:
        names = ", ".join(dict.fromkeys(repr(each.name) for each in serving))
        raise ValueError(f"method={name!r} does not serve {pair}; use {names}")
    if isinstance(channel, GaussianChannel):
        raise ValueError(f"{pair} is not supported: a complex problem needs Gaussians or atoms")
    raise ValueError(
        f"{pair} is not supported: Poisson rates need real signals that are not negative"
    )


def raise_if_nan(result: Array, channel: Channel) -> None:
    """If a concrete `result` is NaN, say why a problem whose parts passed their checks fails."""
    numbers = checks.concrete(result)
    if numbers is None or not np.isnan(numbers).any():
        return
    if isinstance(channel, PoissonChannel):
        raise ValueError(
            "the rates phi @ x + dark_current must be finite and not negative; check the prior for "
            f"negative atoms or signals, or for values too large for {channel.phi.dtype}"
        )
    raise ValueError(
        "noise_cov is zero, or too small beside the signal, in some direction of the output. With "
        "no noise a continuous signal has infinite information and atoms have no density. Raise "
        "noise_cov or, if it is under 1e-6 of a singular covariance, use float64"
    )
