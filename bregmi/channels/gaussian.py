"""The vector Gaussian channel, with optional input noise (Coutts et al., eq 2)."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.channels.base import Channel, StandardForm
from bregmi.core import checks, covariance
from bregmi.core.factor import factorize
from bregmi.core.numerics import common_dtype, compiled
from bregmi.core.pytree import assemble, unchecked_replace
from bregmi.core.settings import precise
from bregmi.noise import GaussianNoise
from bregmi.priors import GaussianMixture


class GaussianChannel(Channel):
    """Y = Φ(X + N) + W, with W ~ N(`noise_mean`, `noise_cov`) and N drawn from `input_noise`.

    Args:
        phi: (m, n), real or complex; or a real function from one signal to its m means.
        noise_cov: the covariance of W: a scalar variance, variances (m,) or a matrix (m, m).
        noise_mean: a scalar or (m,). It does not affect information.
        input_noise: the law of the nuisance N, or None. It needs a matrix `phi`.
    """

    noise_cov: Array
    noise_mean: Array
    input_noise: GaussianMixture | None

    saved_as = "GaussianChannel"

    def __init__(
        self,
        phi: ArrayLike | Callable[[Array], Array],
        noise_cov: ArrayLike,
        noise_mean: ArrayLike = 0.0,
        input_noise: GaussianMixture | None = None,
        **fields: Any,
    ) -> None:
        self._set_phi(phi, real=False)
        m, n, like = (None, None, None) if callable(phi) else (*self.phi.shape, self.phi)
        noise_cov = checks.as_array("noise_cov", noise_cov, like=like)
        checks.check_shape("noise_cov", noise_cov, (), (m,), (m, m))
        check = checks.check_covariances if noise_cov.ndim == 2 else checks.check_nonnegative
        check("noise_cov", noise_cov)
        noise_mean = self._per_row("noise_mean", noise_mean, real=False)
        if input_noise is not None:
            if not isinstance(input_noise, GaussianMixture):
                kind = type(input_noise).__name__
                raise ValueError(f"input_noise must be a GaussianMixture or None, not {kind}")
            if not (self.is_linear and self.has_gaussian_noise):
                raise ValueError(
                    "input_noise needs a matrix phi; add the noise to the prior instead"
                )
            checks.check_shape("input_noise.means", input_noise.means, (None, n))
        self._set(noise_cov=noise_cov, noise_mean=noise_mean, input_noise=input_noise)
        self._set_fields(fields)

    @property
    def noise_matrix(self) -> Array:
        """`noise_cov` as a full (m, m) matrix."""
        m = self.noise_cov.shape[-1] if self.noise_cov.ndim else len(self.phi)
        return covariance.dense(self.noise_cov[None], m)[0]

    @property
    def has_gaussian_noise(self) -> bool:  # type: ignore[override]
        return not self._overrides(Channel, "likelihood", "noise_model")

    def standard_form(self, signed: bool = False) -> StandardForm:
        """Whitened, with one Gaussian of input noise as part of W. It is NaN if W is singular."""
        if not self.has_gaussian_noise:
            return super().standard_form(signed)
        noise, origin = self.noise_matrix, self.noise_mean
        if (source := self.input_noise) is not None:
            assert len(source.weights) == 1
            noise += covariance.push(source.covs, self.phi)[0]
            origin += self.phi @ source.means[0]
        factor = factorize(noise)
        whitener = factor.whitener * jnp.where(jnp.isfinite(factor.half_logdet), 1, jnp.nan)
        response = Partial(_whitened, whitener, Partial(type(self).means, self))
        if self.is_linear:
            response = Partial(_whitened, whitener @ self.phi, None)
        zero, log_jacobian = jnp.zeros((), noise.dtype), -factor.half_logdet
        return StandardForm(
            response, zero, GaussianNoise(), origin, whitener, log_jacobian, self.is_linear
        )

    def measure(self, key: Array, x: Array, signed: bool = False) -> Array:
        if not self.has_gaussian_noise:
            return super().measure(key, x, signed)
        return self.measure_with_nuisance(key, x)[0]

    def measure_with_nuisance(
        self, key: Array, x: Array, signed: bool = False
    ) -> tuple[Array, Array | None, Array | None]:
        if not self.has_gaussian_noise:
            return super().measure_with_nuisance(key, x, signed)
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
        return self.means(x) + self.noise_mean + noise, nuisance, labels

    def as_measurements(self, y: ArrayLike) -> Array:
        y = checks.as_array("y", y, like=self.phi)  # complex wherever the prior is
        checks.check_shape("y", y, (*y.shape[:-1], len(self.phi)))
        return y

    def blank(self, rows: int, dtype: Any) -> "GaussianChannel | None":
        if not (self.is_linear and self.has_gaussian_noise):
            return None
        phi, zeros = np.zeros((rows, self.phi.shape[1]), self.phi.dtype), np.zeros(rows, dtype)
        # The variance whose density at zero is 1.
        variance = 1 / np.pi if zeros.dtype.kind == "c" else 0.5 / np.pi
        noise = {"noise_cov": np.diag(zeros + variance), "noise_mean": zeros, "input_noise": None}
        return assemble(GaussianChannel, phi=phi, **noise)

    def with_rows(self, start: Array, rows: Any) -> Self:
        block = rows.noise_matrix.astype(self.noise_cov.dtype)
        noise_cov = jax.lax.dynamic_update_slice(self.noise_cov, block, (start, start))
        noise_mean = jnp.broadcast_to(rows.noise_mean, len(rows.phi))
        longer = self._with_blocks(start, phi=rows.phi, noise_mean=noise_mean)
        return unchecked_replace(longer, noise_cov=noise_cov)

    def bregman_generator(self) -> Callable[[Array], Array]:
        if not (self.is_linear and self.has_gaussian_noise):
            return super().bregman_generator()
        precision = noise_precision(self)
        checks.require("noise_cov", precision, np.isfinite, "be invertible")
        return Partial(_generator, precision, self.phi)

    def explain_nan(self) -> str:
        if not self.has_gaussian_noise:
            return super().explain_nan()
        return ("" if self.is_linear else "phi is not finite for some signal, or else ") + (
            "noise_cov is zero, or too small beside the signal, in some direction of the output. "
            "With no noise a continuous signal has infinite information and atoms have no density. "
            "Raise noise_cov or, if it is under 1e-6 of a singular covariance, use float64"
        )

    def traced_for(self, n: int, dtype: Any) -> Self:
        channel = super().traced_for(n, dtype)
        channel._check_rows("noise_cov", "noise_mean")
        return channel


def _whitened(matrix: Array, means: Callable[[Array], Array] | None, x: Array) -> Array:
    return (x if means is None else means(x)) @ matrix.T


@compiled()
def noise_precision(channel: GaussianChannel) -> Array:
    factor = factorize(channel.noise_matrix)
    return factor.precision + 0 * factor.half_logdet


@precise
def _generator(precision: Array, phi: Array, x: Array) -> Array:
    checks.check_shape("x", x, phi.shape[1:])
    return jnp.outer(precision @ (phi @ x), x.conj())
