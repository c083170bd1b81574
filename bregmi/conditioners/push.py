"""Gaussian mixtures and atoms pushed through Φ: the m-dimensional model of a Gaussian channel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, GaussianChannel
from bregmi.core import covariance
from bregmi.core.checks import DEFINITENESS_TOLERANCE, as_count
from bregmi.core.factor import Factor, factorize, rough_whitener
from bregmi.core.numerics import adjoint, all_finite, common_dtype, diagonals, symmetric
from bregmi.priors import Discrete, GaussianMixture, Prior

Source = GaussianMixture | Discrete


class Components(NamedTuple):
    """Weights (K,), means (K, m) and covariances (K, m, m), or (1, m, m) if all share one."""

    weights: Array
    means: Array
    covs: Array


class Projection(NamedTuple):
    """`frame` @ (Y − `centre`) is the sum of a draw from `signal` and one from `noise`.

    The two stay apart, as adding them would round a weak signal away. Information does not depend
    on the frame, which is chosen to be nearly white so that float32 goes far.
    """

    signal: Components
    noise: Components
    noise_factor: Factor  # a constant
    frame: Array
    centre: Array
    valid: Array


def locations(source: Source) -> Array:
    return source.atoms if isinstance(source, Discrete) else source.means


def has_gaussian_output(channel: Channel, prior: Prior) -> bool:
    """Whether Y is a mixture of Gaussians."""
    if not (channel.is_linear and channel.has_gaussian_noise):
        return False
    closed = isinstance(prior, Discrete | GaussianMixture)
    return closed or jax.eval_shape(lambda prior: prior.as_gaussians(), prior) is not None


def roles(channel: GaussianChannel, prior: Prior, target: str) -> tuple[Source, Source | None]:
    """The source that `target` is about, and the one that interferes with it."""
    source = prior if isinstance(prior, Discrete) else prior.as_gaussians()
    if target != "nuisance":
        return source, channel.input_noise
    assert channel.input_noise is not None
    return channel.input_noise, source


def project(
    channel: GaussianChannel, source: Source, interference: Source | None, one_sided: bool = False
) -> Projection:
    """Push `source` through Φ as the signal, and `interference` plus W as the noise.

    `one_sided` is as in `covariance.push`.
    """
    dtype = common_dtype(channel, source, interference)
    phi, noise_cov = channel.phi.astype(dtype), channel.noise_matrix.astype(dtype)
    m = len(phi)
    sources = [source] if interference is None else [source, interference]
    pairs = len(source.weights) * (1 if interference is None else len(interference.weights))
    if not (isinstance(source, Discrete) and pairs == len(source.weights)):
        as_count("signal components × noise components × m²", pairs * m * m, high=2**28)
    gaussians = [each for each in sources if isinstance(each, GaussianMixture)]
    # Centring comes first, because an offset would round away the differences between means.
    centres = [jax.lax.stop_gradient(each.weights @ locations(each)) for each in sources]

    def push(frame: Array) -> list[Components]:
        pushed = [
            _push(each, c, frame @ phi, one_sided) for each, c in zip(sources, centres, strict=True)
        ]
        if interference is None:
            one = jnp.ones(1, phi.real.dtype)
            pushed.append(Components(one, jnp.zeros((1, m), dtype), jnp.zeros((1, m, m), dtype)))
        return pushed

    spread = noise_cov
    for each in gaussians:
        spread += covariance.rough_push(each.covs, each.weights, phi)
    frame = rough_whitener(spread)
    signal, noise = push(frame)
    measurement = frame @ noise_cov @ adjoint(frame)
    parts = jax.lax.stop_gradient(jnp.concatenate([signal.covs, noise.covs, measurement[None]]))
    slack = DEFINITENESS_TOLERANCE * (1 + jnp.abs(diagonals(parts)).sum(-1))
    parts += slack[:, None, None] * jnp.eye(m, dtype=dtype)
    if gaussians and all(len(each.weights) == 1 for each in gaussians):
        # One covariance can be whitened before it is rounded, even if it is singular.
        frame = rough_whitener(signal.covs[0] + noise.covs[0] + measurement) @ frame
        signal, noise = push(frame)
        measurement = frame @ noise_cov @ adjoint(frame)
    noise = noise._replace(covs=noise.covs + symmetric(measurement))
    # One factorisation serves the noise, and shows that every part is semidefinite.
    factor = factorize(jnp.concatenate([jax.lax.stop_gradient(noise.covs), parts]))
    noise_factor = jax.tree.map(lambda stack: stack[: len(noise.covs)], factor)
    centre = phi @ sum(centres) + channel.noise_mean
    valid = jnp.array([each.is_valid() for each in sources]).all()
    valid &= all_finite((signal.means, noise.means, centre, factor.half_logdet[-len(parts) :]))
    return Projection(signal, noise, noise_factor, frame, centre, valid)


def _push(source: Source, centre: Array, phi: Array, one_sided: bool) -> Components:
    if isinstance(source, Discrete):
        covs = jnp.zeros((1, len(phi), len(phi)), phi.dtype)
    else:
        covs = covariance.push(source.covs, phi, one_sided)
    means = (locations(source) - centre) @ phi.T
    return Components(source.weights / source.weights.sum(), means, covs)
