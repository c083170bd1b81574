"""Information in bright Gaussian light, where the readings of each component are nearly Gaussian.

With their exact mean, and covariance S_k = C_k + diag(d_k) for the mean noise variances d_k,

    I(X;Y) = I(K;Y) + Σ_k w_k [ ½ log det S_k − ½ Σ_i E log(Z_i + λ_i + σ_i²) ].

The label information I(K;Y), or I(C;Y), is the Gaussian channel's rule for that mixture.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from bregmi.conditioners.push import Components
from bregmi.conditioners.rates import Light, reading_covariances
from bregmi.core.draws import Plan
from bregmi.core.factor import factorize, rough_whitener
from bregmi.core.numerics import diagonals
from bregmi.estimators.labels import LabelInformation, Term
from bregmi.estimators.mixtures import mixture_information


def bright_information(
    key: Array, plan: Plan, light: Light, estimator: LabelInformation, signal: bool
) -> Term:
    count = len(light.weights)
    # Information does not depend on the frame. A white one lets float32 go far.
    frame = rough_whitener(jnp.tensordot(light.weights, reading_covariances(light), 1))
    centre = light.weights @ light.means

    def readings(light: Light) -> tuple[Components, Array]:
        covs = frame @ reading_covariances(light) @ frame.T
        mixture = Components(light.weights, (light.means - centre) @ frame.T, covs)
        return mixture, _noise_entropies(light) + jnp.log(diagonals(frame)).sum()

    (mixture, entropies), to_light = jax.vjp(readings, light)
    factor = factorize(mixture.covs)
    zero = jnp.zeros(plan.replicates, entropies.dtype)
    term = Term(zero, zero[0], jax.tree.map(jnp.zeros_like, mixture))
    if count > 1:
        term = mixture_information(key, plan, estimator, mixture, factor, None, count > 8)
    within, weights, slopes = factor.half_logdet - entropies, signal * light.weights, term.gradient
    slopes = slopes._replace(
        weights=slopes.weights + signal * within,
        covs=slopes.covs + weights[:, None, None] * factor.precision / 2,
    )
    gradient = to_light((slopes, -weights))[0]
    return Term(term.replicates + weights @ within, term.stderr_floor, gradient)


def _noise_entropies(light: Light) -> Array:
    """½ Σ_i E log(noise variance), (K,), by the Gauss-Hermite rule with three nodes."""
    variances = light.detector.variances(light.means)
    # The limit matters only where `gaussian_error` is far too large.
    squared_step = jnp.minimum(3 * diagonals(light.covs) / variances**2, 0.9)
    return (jnp.log(variances) + jnp.log1p(-squared_step) / 6).sum(-1) / 2


def gaussian_error(light: Light, signal: bool) -> Array:
    """About how many nats of entropy Gaussian readings get wrong.

    Skew costs ‖κ‖² / 12 (Comon 1994), where κ is the third cumulant after whitening. Here

        κ_ijl = δ_ij C_il + δ_il C_ij + δ_jl C_ij + δ_ijl (μ_i + λ_i).

    A row that is clipped, or fills its well, loses about a nat, and for the signal all that it
    would have said of its own light.
    """
    detector, covs, spreads = light.detector, light.covs, diagonals(light.covs)
    rates, variances = detector.rates(light.means), detector.variances(light.means)
    precisions = factorize(reading_covariances(light)).precision
    gains = precisions @ covs
    squares = 3 * precisions * (covs @ gains) + 6 * gains * gains.mT
    squares += rates[..., None] * precisions * (6 * gains + rates[:, None] * precisions)
    skew = (precisions * squares).sum((1, 2)) / 12
    clipped = ndtr(-light.means * jax.lax.rsqrt(spreads))
    if detector.full_well is not None:
        clipped += ndtr((rates - detector.full_well) * jax.lax.rsqrt(spreads + rates))
    losses = 1 + signal * jnp.log1p(spreads / variances) / 2
    return light.weights @ (jnp.abs(skew) + (clipped * losses).sum(-1))
