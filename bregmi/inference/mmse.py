"""The matrices of estimation error that the papers' Gaussian gradients are written in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, simulate
from bregmi.conditioners.push import has_gaussian_output
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import chunk_size, sum_over
from bregmi.core.numerics import common_precision, compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.inference.methods import Method, choose_method
from bregmi.inference.posteriors import UNRESOLVED
from bregmi.priors import GaussianMixture, Prior


def mmse_matrix(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: str = "signal",
    equivalent: bool = False,
    num_samples: int = 16384,
    method: str = "auto",
) -> Array:
    """E[Δ Δᴴ], (n, n), by simulation; it is exact for the signal or nuisance if all is Gaussian.

    Δ is X − E[X|Y] for "signal" (Wang et al., eq 9), E[X|Y,C] − E[X|Y] for "class" (eq 11) and
    N − E[N|Y] for "nuisance".

    Args:
        equivalent: take Δ = E[Z|T,Y] − E[Z|Y] for the target T and Z = X + N instead. The
            gradient on a Gaussian channel is then R⁻¹Φ times the result, whatever the input
            noise (Coutts et al., Theorems 2 and 3).
    """
    chosen, channel = choose_method("conditioner", method, channel, prior, target)
    count = checks.as_count("num_samples", num_samples)
    reason = "mmse_matrix has no derivative; differentiate mutual_information"
    problem = no_derivative((channel, prior), reason)
    matrix = _mmse(checks.as_key(key), *problem, target, equivalent, count, chosen)
    raise_if_unusable(matrix, channel, chosen)
    return matrix


def raise_if_unusable(result: Array, channel: Channel, method: Method) -> None:
    """Say why a concrete average over posteriors is NaN."""
    other = "" if method.name == "exact" else f". Or else {UNRESOLVED}"
    if (values := checks.concrete(result)) is not None:
        checks.require_true(values == values, channel.explain_nan() + other)


@compiled("target", "equivalent", "count", "method")
def _mmse(
    key: Array,
    channel: Channel,
    prior: Prior,
    target: str,
    equivalent: bool,
    count: int,
    method: Method,
) -> Array:
    channel, prior = common_precision((channel, prior))
    condition, width = method.conditioner(channel, prior, target)
    noise = channel.input_noise
    equivalent &= noise is not None
    sources = [prior] if noise is None else [prior, noise]
    gaussian = all(isinstance(s, GaussianMixture) and len(s.weights) == 1 for s in sources)
    if gaussian and has_gaussian_output(channel, prior) and target != "class" and not equivalent:
        return condition(key, jnp.zeros_like(channel.phi[:, 0])).covariance()
    chunks = -(-count // chunk_size(width))
    size = -(-count // chunks)

    def error(key: Array, y: Array, truth: Array, label: Array) -> Array:
        belief = condition(key, y)
        return (belief.mean(prior.labels == label) if target == "class" else truth) - belief.mean()

    if equivalent:
        error = _with_other_source(error, channel, prior, target, method)  # type: ignore[assignment]

    def chunk(number: Array) -> Array:
        draw_key, belief_key = jax.random.split(jax.random.fold_in(key, number))
        draws = simulate(draw_key, channel, prior, num_samples=size)
        truth: Any = draws.nuisance if target == "nuisance" else draws.x
        errors = jax.vmap(error)(jax.random.split(belief_key, size), draws.y, truth, draws.labels)
        return errors.T @ errors.conj() / (size * chunks)

    return sum_over(chunk, 0, chunks)


def _with_other_source(
    error: Callable[..., Array], channel: Channel, prior: Prior, target: str, method: Method
) -> Callable[..., Array]:
    """Add to `error` what knowing the target changes in the estimate of the other source."""
    about_signal = target == "nuisance"
    overall = method.conditioner(channel, prior, "signal" if about_signal else "nuisance")[0]
    other = prior if about_signal else channel.input_noise
    alone = method.conditioner(unchecked_replace(channel, input_noise=None), other, "signal")[0]

    def total(key: Array, y: Array, truth: Array, label: Array) -> Array:
        if target == "class":
            known = overall(key, y)
            # Its columns are the signal's components.
            known.log_joint += jnp.where(prior.labels == label, 0, -jnp.inf)
        else:
            known = alone(key, y - channel.phi @ truth)
        return error(key, y, truth, label) + known.mean() - overall(key, y).mean()

    return total
