"""The gradient of information as an expected Bregman matrix (Wang et al., Theorems 6 and 7)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel, simulate
from bregmi.channels.gaussian import noise_precision
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import chunk_size, sum_over
from bregmi.core.numerics import common_precision, compiled, epsilon
from bregmi.inference import mmse_matrix
from bregmi.inference.methods import Method, choose_method
from bregmi.inference.mmse import raise_if_unusable
from bregmi.noise import PoissonNoise
from bregmi.priors import Prior
from bregmi.theory.bregman import Generator


def bregman_generator(channel: Channel) -> Generator:
    """The F, from signals (n,) to matrices (m, n), whose Bregman matrix averages to ∇_Φ I.

    It is log(Φx + λ) xᵀ for a Poisson channel, and R⁻¹Φ x xᴴ for a Gaussian one with noise
    covariance R. Affine terms of the printed generators cancel in D_F and are left out.
    """
    if not isinstance(channel, Channel):
        raise ValueError(f"channel must be a bregmi channel, not {type(channel).__name__}")
    return channel.bregman_generator()


def expected_bregman(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: str = "signal",
    num_samples: int = 65536,
    method: str = "auto",
) -> Array:
    """E D_F(X, E[X|Y]), (m, n), by simulation; for "class", E D_F(E[X|Y,C], E[X|Y]).

    It estimates what `jax.grad` of `mutual_information` returns for Φ, by an independent and much
    noisier route. With input noise, X + N takes the place of X (Coutts et al., Theorems 2 and 3).
    A Gaussian channel's n×n error matrix is formed on the way.

    Args:
        method: as in `posterior`.
    """
    chosen, channel = choose_method("conditioner", method, channel, prior, target)
    if not (channel.is_linear and (channel.has_gaussian_noise or channel.has_poisson_noise)):
        raise ValueError("expected_bregman needs a linear Poisson or Gaussian channel")
    if channel.has_poisson_noise and prior.is_signed:
        raise ValueError("expected_bregman needs rates that are linear, so not a GaussianMixture")
    count = checks.as_count("num_samples", num_samples)
    reason = "expected_bregman is already a gradient, and has no derivative"
    channel, prior = no_derivative((channel, prior), reason)
    if channel.has_gaussian_noise:
        options = {"target": target, "num_samples": count, "method": method}
        errors = mmse_matrix(key, channel, prior, equivalent=True, **options)  # type: ignore[arg-type]
        gradient = _gaussian_expectation(channel, errors)
        rule = f"not be so small that R⁻¹ magnifies the rounding of {errors.dtype}; use jax.grad"
        checks.require("noise_cov", gradient, np.isfinite, rule)
        return gradient
    gradient = _poisson_expectation(checks.as_key(key), channel, prior, target, count, chosen)
    raise_if_unusable(gradient, channel, chosen)
    return gradient


@compiled()
def _gaussian_expectation(channel: Any, errors: Array) -> Array:
    gain = noise_precision(channel) @ channel.phi
    gradient = gain @ errors
    rounding = epsilon(errors) * (jnp.abs(gain) @ jnp.abs(errors)).max()
    gradient = jnp.where(rounding <= 0.01 * jnp.abs(gradient).max(), gradient, jnp.nan)
    # JAX's gradient in a complex Φ is twice the conjugate of the Wirtinger derivative.
    return 2 * gradient.conj() if jnp.iscomplexobj(gradient) else gradient


@compiled("target", "count", "method")
def _poisson_expectation(
    key: Array, channel: Any, prior: Prior, target: str, count: int, method: Method
) -> Array:
    channel, prior = common_precision((channel, prior))
    condition, width = method.conditioner(channel, prior, target)
    chunks = -(-count // chunk_size(width))
    size = -(-count // chunks)

    def compared(key: Array, y: Array, x: Array, label: Array) -> tuple[Array, Array]:
        belief = condition(key, y)
        return belief.mean(prior.labels == label) if target == "class" else x, belief.mean()

    def chunk(number: Array) -> Array:
        draw_key, belief_key = jax.random.split(jax.random.fold_in(key, number))
        draws = simulate(draw_key, channel, prior, num_samples=size)
        x, mean = jax.vmap(compared)(
            jax.random.split(belief_key, size), draws.y, draws.x, draws.labels
        )
        # D_F = log(r/r̂) xᵀ − (r/r̂ − 1) x̂ᵀ, from differences, since F(x) − F(x̂) would cancel.
        noise, both = PoissonNoise(), channel.rates(jnp.concatenate([x, mean]))
        rates, origin = jnp.split(noise.floored(both, both.max(0)), 2)
        offset = (x - mean) @ channel.phi.T
        natural = noise.contrast(offset, rates, origin)
        excess = noise.divergence(offset, natural, origin) / origin
        return (natural.T @ (x - mean) - excess.T @ mean) / (size * chunks)

    return sum_over(chunk, 0, chunks)
