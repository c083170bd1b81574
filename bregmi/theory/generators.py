"""The gradient of information as an expected Bregman matrix (Wang et al., Theorems 6 and 7)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy
from jax.tree_util import Partial

from bregmi.channels import Channel, GaussianChannel, PoissonChannel, simulate
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import chunk_size, sum_over
from bregmi.core.factor import factorize
from bregmi.core.numerics import common_precision, compiled, epsilon
from bregmi.core.settings import precise
from bregmi.inference import mmse_matrix
from bregmi.inference.families import Poisson, floor_rates
from bregmi.inference.methods import METHODS
from bregmi.inference.support import Method, choose_method, raise_if_nan
from bregmi.priors import Prior
from bregmi.theory.bregman import Generator


def bregman_generator(channel: Channel) -> Generator:
    """The F, from signals (n,) to matrices (m, n), whose Bregman matrix averages to ∇_Φ I.

    It is log(Φx + λ) xᵀ for a Poisson channel, and R⁻¹Φ x xᴴ for a Gaussian one with noise
    covariance R. Affine terms of the printed generators cancel in D_F and are left out.
    """
    if isinstance(channel, PoissonChannel):
        return Partial(_poisson_generator, channel)
    if not isinstance(channel, GaussianChannel):
        raise ValueError(f"channel must be a bregmi channel, not {type(channel).__name__}")
    precision = _noise_precision(channel)
    checks.require("noise_cov", precision, np.isfinite, "be invertible")
    return Partial(_gaussian_generator, precision, channel.phi)


@precise
def _poisson_generator(channel: PoissonChannel, x: Array) -> Array:
    checks.check_shape("x", x, channel.phi.shape[1:])
    return xlogy(x, channel.rates(x)[:, None])


@precise
def _gaussian_generator(precision: Array, phi: Array, x: Array) -> Array:
    checks.check_shape("x", x, phi.shape[1:])
    return jnp.outer(precision @ (phi @ x), x.conj())


@compiled()
def _noise_precision(channel: GaussianChannel) -> Array:
    factor = factorize(channel.noise_matrix)
    return factor.precision + 0 * factor.half_logdet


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
    chosen = choose_method(METHODS, method, channel, prior, target)
    count = checks.as_count("num_samples", num_samples)
    reason = "expected_bregman is already a gradient, and has no derivative"
    channel, prior = no_derivative((channel, prior), reason)
    if isinstance(channel, GaussianChannel):
        options = {"target": target, "num_samples": count, "method": method}
        errors = mmse_matrix(key, channel, prior, equivalent=True, **options)  # type: ignore[arg-type]
        gradient = _gaussian_expectation(channel, errors)
        rule = f"not be so small that R⁻¹ magnifies the rounding of {errors.dtype}; use jax.grad"
        checks.require("noise_cov", gradient, np.isfinite, rule)
        return gradient
    assert isinstance(channel, PoissonChannel)
    gradient = _poisson_expectation(checks.as_key(key), channel, prior, target, count, chosen)
    raise_if_nan(gradient, channel)
    return gradient


@compiled()
def _gaussian_expectation(channel: GaussianChannel, errors: Array) -> Array:
    gain = _noise_precision(channel) @ channel.phi
    gradient = gain @ errors
    rounding = epsilon(errors) * (jnp.abs(gain) @ jnp.abs(errors)).max()
    gradient = jnp.where(rounding <= 0.01 * jnp.abs(gradient).max(), gradient, jnp.nan)
    # JAX's gradient in a complex Φ is twice the conjugate of the Wirtinger derivative.
    return 2 * gradient.conj() if jnp.iscomplexobj(gradient) else gradient


@compiled("target", "count", "method")
def _poisson_expectation(
    key: Array, channel: PoissonChannel, prior: Prior, target: str, count: int, method: Method
) -> Array:
    channel, prior = common_precision((channel, prior))
    condition, width = method.run(channel, prior, target)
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
        rates, origin = jnp.split(floor_rates(channel.rates(jnp.concatenate([x, mean]))), 2)
        offset = (x - mean) @ channel.phi.T
        natural = Poisson.natural(offset, rates, origin)
        excess = Poisson.divergence(offset, natural, origin) / origin
        return (natural.T @ (x - mean) - excess.T @ mean) / (size * chunks)

    return sum_over(chunk, 0, chunks)
