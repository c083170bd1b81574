"""Every method, best first: the problems it serves, its conditioner and its estimator."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bregmi.channels import Channel, check_problem
from bregmi.conditioners.atoms import condition_atoms
from bregmi.conditioners.base import Conditioner
from bregmi.conditioners.gaussian_light import condition_gaussian_light
from bregmi.conditioners.gaussians import condition_gaussians
from bregmi.conditioners.importance import from_prior_draws, from_proposal
from bregmi.conditioners.input_noise import extend_to_input_noise
from bregmi.conditioners.laplace import laplace
from bregmi.conditioners.latents import has_draws, has_latents
from bregmi.conditioners.nuts import nuts
from bregmi.conditioners.push import has_gaussian_output
from bregmi.conditioners.rates import has_gaussian_light
from bregmi.conditioners.topics import condition_topics
from bregmi.core import checks
from bregmi.estimators import sampled
from bregmi.estimators.atoms import discrete_information
from bregmi.estimators.gaussian import gaussian_information
from bregmi.estimators.gaussian_light import gaussian_light_information
from bregmi.estimators.gu_goodman import gu_goodman_information
from bregmi.estimators.input_noise import with_input_noise
from bregmi.estimators.laplace import laplace_information
from bregmi.estimators.leave_one_out import leave_one_out_information
from bregmi.estimators.lower_bound import lower_bound
from bregmi.estimators.result import Estimate
from bregmi.estimators.topics import topic_information
from bregmi.priors import Discrete, GammaTopics, Prior

TARGETS = ("signal", "class", "nuisance")


class Method(NamedTuple):
    """Both run under `jit`, and either may be None.

    Attributes:
        conditioner: `(channel, prior, target) -> Conditioner`, for `posterior`.
        estimator: `(key, channel, prior, target, plan) -> Estimate`, for information.
        automatic: whether "auto" may choose it.
        first_try: a part of the estimator that compiles much sooner, and gives the same result
            wherever it is resolved.
    """

    name: str
    serves: Callable[[Any, Any], bool]
    conditioner: Any
    estimator: Any
    automatic: bool = True
    first_try: Any = None


def _has_atoms(channel: Channel, prior: Prior) -> bool:
    return isinstance(prior, Discrete) and has_draws(channel, prior)


def _has_any_atoms(channel: Channel, prior: Prior) -> bool:
    is_batch = isinstance(prior, Discrete) and has_gaussian_output(channel, prior)
    return is_batch or _has_atoms(channel, prior)


def _has_topics(channel: Channel, prior: Prior) -> bool:
    return isinstance(prior, GammaTopics) and channel.is_linear and channel.has_poisson_noise


def _has_sampler(channel: Channel, prior: Prior) -> bool:
    return has_draws(channel, prior) and not isinstance(prior, Discrete)


def _has_latent_rates(channel: Channel, prior: Prior) -> bool:
    is_papers = channel.is_linear and channel.has_poisson_noise and not prior.is_signed
    return is_papers and has_latents(channel, prior)


def _of_atoms(key: Any, channel: Channel, prior: Discrete, *options: Any) -> Estimate:
    exact: Any = (
        gaussian_information if has_gaussian_output(channel, prior) else discrete_information
    )
    return exact(key, channel, prior, *options)


def _conditioner(run: Callable[..., Conditioner], **options: Any) -> Callable[..., Conditioner]:
    return extend_to_input_noise(partial(run, **options))


def _estimator(samplers: tuple[sampled.Sampler, ...]) -> Callable[..., Estimate]:
    return with_input_noise(partial(sampled.sampled_information, samplers))


_EXACT = (
    Method("exact", has_gaussian_output, condition_gaussians, gaussian_information),
    Method("exact", _has_atoms, condition_atoms, discrete_information),
    Method("exact", _has_topics, condition_topics, topic_information),
)
METHODS = (
    *_EXACT,
    Method(
        "moment_matching", has_gaussian_light, condition_gaussian_light, gaussian_light_information
    ),
    Method(
        "adaptive",
        has_latents,
        _conditioner(from_proposal, anneals=True),
        _estimator(sampled.ADAPTIVE),
        first_try=_estimator(sampled.ADAPTIVE[:1]),
    ),
    Method("importance", has_latents, _conditioner(from_proposal), _estimator(sampled.IMPORTANCE)),
    Method("annealed", has_latents, None, _estimator(sampled.ANNEALED)),
    Method(
        "prior_draws", _has_sampler, _conditioner(from_prior_draws), _estimator(sampled.PRIOR_DRAWS)
    ),
    # Where information is exact, it is its own best lower bound.
    *(Method("lower_bound", each.serves, None, each.estimator, False) for each in _EXACT),
    Method("lower_bound", _has_sampler, None, partial(lower_bound, _of_atoms), False),
    Method("leave_one_out", _has_any_atoms, None, leave_one_out_information, False),
    Method("nuts", has_latents, _conditioner(nuts), None, False),
    Method("laplace", has_latents, _conditioner(laplace), None, False),
    Method("wang", has_latents, _conditioner(laplace), None, False),
    Method("laplace", _has_latent_rates, None, partial(laplace_information, True), False),
    Method("wang", _has_latent_rates, None, partial(laplace_information, False), False),
    Method("gu_goodman", has_gaussian_output, None, partial(gu_goodman_information, False), False),
    Method(
        "gu_goodman_zero_mean",
        has_gaussian_output,
        None,
        partial(gu_goodman_information, True),
        False,
    ),
)


def choose_method(
    role: str, name: str, channel: Channel, prior: Prior, target: str
) -> tuple[Method, Channel]:
    """The first method of this name that serves the problem, and the channel, ready for it.

    Args:
        role: "conditioner" or "estimator", which the method must have.
    """
    channel = check_problem(channel, prior)
    methods = [each for each in METHODS if getattr(each, role) is not None]
    checks.check_choice("target", target, TARGETS)
    checks.check_choice("method", name, dict.fromkeys(["auto", *(each.name for each in methods)]))
    if target == "nuisance" and channel.input_noise is None:
        raise ValueError("target='nuisance' needs a GaussianChannel with input_noise")
    serving = [each for each in methods if each.serves(channel, prior)]
    for method in serving:
        if method.name == name or (name == "auto" and method.automatic):
            return method, channel
    pair = f"a {type(prior).__name__} prior on a {type(channel).__name__}"
    if serving:
        names = ", ".join(dict.fromkeys(repr(each.name) for each in serving))
        raise ValueError(f"method={name!r} does not serve {pair}; use {names}")
    raise ValueError(
        f"{pair} is not supported: a complex problem needs Gaussians or atoms, on a linear "
        "Gaussian channel. Other channels need real signals"
    )
