"""The vector Gaussian channel, with optional input noise (Coutts et al., eq 2)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bregmi.channels.base import Channel
from bregmi.core import checks, covariance
from bregmi.core.numerics import common_dtype
from bregmi.priors import GaussianMixture


class GaussianChannel(Channel):
    """Y = Φ(X + N) + W, with W ~ N(`noise_mean`, `noise_cov`) and N drawn from `input_noise`.

    Args:
        phi: (m, n), real or complex.
        noise_cov: the covariance of W: a scalar variance, variances (m,) or a matrix (m, m).
        noise_mean: a scalar or (m,). It does not affect information.
        input_noise: the law of the nuisance N, or None.
    """

    noise_cov: Array
    noise_mean: Array
    input_noise: GaussianMixture | None

    def __init__(
        self,
        phi: ArrayLike,
        noise_cov: ArrayLike,
        noise_mean: ArrayLike = 0.0,
        input_noise: GaussianMixture | None = None,
    ) -> None:
        self._set_phi(phi, real=False)
        m, n = self.phi.shape
        noise_cov = checks.as_array("noise_cov", noise_cov, like=self.phi)
        checks.check_shape("noise_cov", noise_cov, (), (m,), (m, m))
        check = checks.check_covariances if noise_cov.ndim == 2 else checks.check_nonnegative
        check("noise_cov", noise_cov)
        noise_mean = checks.as_array("noise_mean", noise_mean, like=self.phi)
        checks.check_shape("noise_mean", noise_mean, (), (m,))
        if input_noise is not None:
            if not isinstance(input_noise, GaussianMixture):
                kind = type(input_noise).__name__
                raise ValueError(f"input_noise must be a GaussianMixture or None, not {kind}")
            checks.check_shape("input_noise.means", input_noise.means, (None, n))
        self._set(noise_cov=noise_cov, noise_mean=noise_mean, input_noise=input_noise)

    @property
    def noise_matrix(self) -> Array:
        """`noise_cov` as a full (m, m) matrix."""
        return covariance.dense(self.noise_cov[None], len(self.phi))[0]

    def measure(self, key: Array, x: Array) -> Array:
        return self.measure_with_nuisance(key, x)[0]

    def measure_with_nuisance(
        self, key: Array, x: Array
    ) -> tuple[Array, Array | None, Array | None]:
        """`measure`, with the nuisance that was drawn and its classes."""
        nuisance_key, noise_key = jax.random.split(key)
        dtype = common_dtype(self, x)
        nuisance = labels = None
        if (source := self.input_noise) is not None:
            source = source.circular() if jnp.issubdtype(dtype, jnp.complexfloating) else source
            nuisance, labels = source.sample(nuisance_key, len(x))
            x = x + nuisance
        m = len(self.phi)
        normals = jax.random.normal(noise_key, (len(x), m), dtype)
        factors, deviations = covariance.square_roots(self.noise_cov[None], m)
        noise = normals @ factors[0].T if self.noise_cov.ndim == 2 else normals * deviations
        return x @ self.phi.T + self.noise_mean + noise, nuisance, labels
