"""`variational_information`: the Barber–Agakov bound, for a decoder that the user trains."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, check_problem
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative, with_slope, with_surrogate
from bregmi.core.functions import TracedFunction
from bregmi.core.numerics import common_dtype, common_precision, compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import uniforms
from bregmi.priors import Discrete, Prior, to_numpyro

hold = jax.lax.stop_gradient
_NOT_PATHWISE = "this prior's draws are not differentiable in its parameters; define transform"
_NO_ENTROPY = (
    "the bound for target='signal' holds the prior's entropy, so it needs a Discrete prior, or a "
    "real one with a known density in every direction; use target='class', or a Discrete of draws"
)


def variational_information(
    key: Array,
    channel: Channel,
    prior: Prior,
    decoder: Callable[[Array], Any],
    *,
    target: str = "class",
    num_samples: int = 2048,
) -> Array:
    """A lower bound on information in nats, H(T) + E log q(T | Y), where q is the `decoder`.

    The bound is the information itself if q is the posterior. Its estimate and its gradient are
    unbiased. It is differentiable once in the arrays of `channel` and `prior`, and in any array
    that `decoder` reads. Under `jit`, an invalid model gives NaN.

    Args:
        decoder: a continuous JAX function of one measurement vector (m,). It gives logits over the
            classes. For the signal, it gives logits over the atoms of a `Discrete` prior, and
            otherwise a numpyro distribution whose draws have shape (n,).
        target: "class" for I(C;Y), or "signal" for I(X;Y).
        num_samples: draws of Y in total. They are shared equally among the components, or among
            the pairs of them under input noise, and each takes at least two.
    """
    checks.check_choice("target", target, ("class", "signal"))
    key, count = checks.as_key(key), checks.as_count("num_samples", num_samples)
    channel = check_problem(channel, prior)
    if not callable(decoder):
        raise ValueError(f"decoder must be a function of y, not a {type(decoder).__name__}")
    if target == "signal" and isinstance(prior, Discrete):
        # Y depends on an atom only through its signal, so copies of one do no harm.
        prior = unchecked_replace(prior, labels=None, num_classes=len(prior.weights))
        target = "class"
    law = _with_density(channel, prior) if target == "signal" else None
    traced = TracedFunction.of(decoder, len(channel.phi), common_dtype(channel, prior))
    value = _bound(key, channel, prior, traced, law, count)
    reason = f"the decoder gave NaN for some measurement, or else {channel.explain_nan()}"
    checks.require_true(value == value, reason)
    return value


def _with_density(channel: Channel, prior: Prior) -> Any:
    from bregmi.priors.supports import has_density

    try:
        law = to_numpyro(prior.as_gaussians() or prior)
    except ValueError as error:
        raise ValueError(_NO_ENTROPY) from error
    if not has_density(law) or common_dtype(channel, prior).kind == "c":
        raise ValueError(_NO_ENTROPY)
    return law


@compiled("num_samples")
def _bound(
    key: Array, channel: Channel, prior: Prior, decoder: TracedFunction, law: Any, num_samples: int
) -> Array:
    """Arrays are (components of the noise, components of the prior, draws, ...)."""
    channel, prior = common_precision((channel, prior))
    signal_key, nuisance_key, noise_key = jax.random.split(key, 3)
    nuisance, dtype = channel.input_noise, common_dtype(channel, prior)
    weights = jnp.outer(1.0 if nuisance is None else _weights(nuisance), _weights(prior))
    shape = (*weights.shape, max(-(-num_samples // weights.size), 2))
    x = _draws(signal_key, prior, shape[0] * shape[2], dtype)
    inputs = x = x.reshape(shape[1], shape[0], shape[2], -1).swapaxes(0, 1)
    if nuisance is not None:
        inputs = x + _draws(nuisance_key, nuisance, shape[1] * shape[2], dtype).reshape(x.shape)
        channel = unchecked_replace(channel, input_noise=None)

    if law is None:
        truth = jnp.broadcast_to(prior.labels[:, None], shape)
        log_prior = jnp.log(prior.sum_by_class(_weights(prior))[truth])
    else:
        truth, log_prior = x, _log_prior(law, x)

    def log_decoded(y: Array, truth: Array) -> Array:
        if law is None:
            return _log_class(decoder(y), truth, prior.num_classes)
        return _log_density(decoder(y), truth)

    logs, surrogate = _measured(noise_key, channel, prior, log_decoded, inputs, truth, weights)
    gains = _unless_weightless(weights, logs - log_prior).mean(-1)
    return with_surrogate((weights * gains).sum(), surrogate)


def _weights(prior: Prior) -> Array:
    valid = jnp.where(prior.is_valid(), 1, jnp.nan)
    return valid * prior.weights / prior.weights.sum() + prior.missed_slope()


def _unless_weightless(weights: Array, values: Array) -> Array:
    """A component that is never drawn may be impossible under the decoder."""
    return jnp.where((weights[..., None] == 0) & ~jnp.isfinite(values), 0, values)


def _draws(key: Array, prior: Prior, count: int, dtype: Any) -> Array:
    """Signals (K, `count`, n), which have a derivative in each parameter or else refuse it."""
    if isinstance(prior, Discrete):
        return prior.sample_each(key, count)
    if dtype.kind == "c" and (gaussians := prior.as_gaussians()) is not None:
        return gaussians.circular().sample_each(key, count)
    held = prior.held(lambda parameters: no_derivative(parameters, _NOT_PATHWISE))
    return held.reparameterized_draws(key, count)


def _measured(
    key: Array,
    channel: Channel,
    prior: Prior,
    function: Callable[[Array, Array], Array],
    inputs: Array,
    truth: Array,
    weights: Array,
) -> tuple[Array, Array]:
    """`function` of each y and its truth; and a scalar with the slope that draws of y lack."""
    shape = inputs.shape[:3]
    inputs, truth = (each.reshape(-1, *each.shape[3:]) for each in (inputs, truth))
    if channel.has_gaussian_noise:
        logs = jax.vmap(function)(channel.measure(key, inputs), truth)
        return logs.reshape(shape), jnp.zeros((), logs.dtype)
    form = channel.standard_form(prior.is_signed)
    noise, means = form.noise, form.means(inputs)
    u = uniforms(key, (len(means), noise.uniforms_per_row * means.shape[1]), means.dtype)
    y, valid = hold(noise).draw(u, hold(means)), jnp.where(noise.is_valid(means), 1, jnp.nan)

    def of_standard(y: Array, truth: Array) -> Array:
        return function(y / form.scale + form.origin, truth)

    def slopes_of(y: Array, means: Array, truth: Array) -> Array:
        return noise.slopes_of(lambda y: of_standard(y, truth), y, means)

    logs = valid * jax.vmap(of_standard)(y, truth).reshape(shape)
    # The baseline of each draw is the mean of the others of its component, so it adds no bias.
    gains = (logs - logs.mean(-1, keepdims=True)) * shape[2] / (shape[2] - 1)
    slopes = jax.vmap(slopes_of)(y, means, truth).reshape(*shape[:2], -1)
    slopes, gains = (
        hold(valid * weights[..., None] / shape[2] * _unless_weightless(weights, each))
        for each in (slopes, gains)
    )
    means = noise.floored(means, hold(means.mean()))
    return logs, noise.surrogate(y, means, slopes.reshape(y.shape), gains.ravel())


def _log_prior(law: Any, x: Array) -> Array:
    from bregmi.noise.transformed import moving_ends, with_true_supports

    logs = with_true_supports(law).log_prob(x)
    if law.mixture_size == 1:
        return logs
    # A mixture's density jumps at the end of a component, and draws miss the motion of a jump.
    ends = [jnp.nan * jnp.sum(end) for end in jax.tree.leaves(law.support)]
    return logs + with_slope(jnp.asarray(sum(ends, moving_ends(law))), 1.0)


def _log_class(logits: Any, label: Array, count: int) -> Array:
    if getattr(logits, "shape", None) != (count,) or jnp.iscomplexobj(logits):
        given = jax.typeof(logits) if isinstance(logits, Array) else type(logits).__name__
        raise ValueError(f"decoder must give {count} real logits, but it gives {given}")
    return jax.nn.log_softmax(1.0 * logits)[label]


def _log_density(law: Any, x: Array) -> Array:
    from numpyro.distributions import Distribution

    from bregmi.noise.transformed import with_true_supports
    from bregmi.priors.supports import Component

    if not isinstance(law, Distribution) or (law.shape() or (1,)) != x.shape:
        given = f"draws {law.shape()}" if isinstance(law, Distribution) else "is no distribution"
        raise ValueError(
            f"decoder must give a numpyro distribution of {len(x)} features, but its result {given}"
        )
    return Component(with_true_supports(law), (), len(x)).log_prob(x)
