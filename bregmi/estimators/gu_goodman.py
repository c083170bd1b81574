"""The approximate gradient that Coutts et al. compare against, reconstructed from their account.

Expanding log p(y) to first order about the mean gives h(Y) ≈ −log p(E Y). That is exact for one
Gaussian, up to a constant that cancels, and fails as the components' means separate. The zero-mean
variant also sets those means equal. The gradient is autodiff of the approximation.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.push import Source, project, roles
from bregmi.core import gaussian
from bregmi.core.draws import Plan
from bregmi.core.factor import factorize
from bregmi.core.numerics import tiny
from bregmi.estimators.result import Estimate


def gu_goodman_information(
    zero_mean: bool, key: Array, channel: GaussianChannel, prior: Source, target: str, plan: Plan
) -> Estimate:
    source, interference = roles(channel, prior, target)
    model = project(channel, source, interference)
    (weights, means, covs), noise = model.signal, model.noise
    power = gaussian.real_coordinates(means)
    # Axes are (noise, signal). One more signal component, a point at the mean, is the noise alone.
    covs = jnp.broadcast_to(covs, (len(weights), *covs.shape[1:]))
    factor = factorize(noise.covs[:, None] + jnp.concatenate([covs, jnp.zeros_like(covs[:1])]))
    noise_offsets = (noise.means - noise.weights @ noise.means)[:, None]

    def log_densities(offsets: Array) -> Array:
        """Of each signal component plus the noise, at `offsets` from that component's mean."""
        offsets = noise_offsets + jnp.concatenate([offsets, jnp.zeros_like(offsets[:1])])
        white = (factor.whitener * offsets[..., None, :]).sum(-1)
        logs = gaussian.log_density(0 * white if zero_mean else white, factor.half_logdet)
        return jax.nn.logsumexp(_log(noise.weights)[:, None] + logs, 0)

    overall = log_densities(means - weights @ means)
    entropy = -jax.nn.logsumexp(_log(weights) + overall[:-1])
    if target == "class":
        classes, labels = source.sum_by_class(weights), source.labels
        shares = weights / jnp.where(classes > 0, classes, 1)[labels]
        centres = source.sum_by_class(shares[:, None] * means)
        within = _log(shares) + log_densities(means - centres[labels])[:-1]
        top = jax.lax.stop_gradient(jax.ops.segment_max(within, labels, len(classes)))[labels]
        sums = source.sum_by_class(jnp.exp(within - top))[labels]
        value = entropy + weights @ (top + jnp.log(sums))
        lower, upper = jnp.zeros_like(value), -classes @ _log(classes)
    else:
        value = entropy + overall[-1]
        # A mixture's entropy exceeds its components' mean by at most that of their weights.
        logdets = power * noise.weights @ factor.half_logdet
        given_both = weights @ logdets[:-1] - logdets[-1]
        lower = jnp.maximum(given_both + noise.weights @ _log(noise.weights), 0)
        upper = given_both - weights @ _log(weights)
    scale = jnp.where(model.valid & jnp.isfinite(value), 1, jnp.nan)
    return Estimate(
        value * scale, 0 * scale.astype(value.dtype), lower * scale, upper * scale, num_samples=0
    )


def _log(weights: Array) -> Array:
    """The logarithm, but so low at 0 that no density makes up for it, and still finite."""
    return jnp.where(weights > 0, jnp.log(jnp.maximum(weights, tiny(weights))), -1e30)
