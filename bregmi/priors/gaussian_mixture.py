"""Mixtures of Gaussians."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks, covariance
from bregmi.core.covariance import Covariances, LowRank
from bregmi.core.derivatives import with_slope
from bregmi.core.factor import factorize
from bregmi.core.functions import apply_map
from bregmi.core.numerics import common_dtype, symmetric
from bregmi.core.pytree import unchecked_replace
from bregmi.core.settings import precise
from bregmi.core.tiling import apply_own
from bregmi.priors.base import Prior
from bregmi.priors.fitting import fit_gaussians
from bregmi.priors.mapped import as_mapping
from bregmi.priors.tables import as_table

_SINGULAR = (
    "covs must not be singular, as numpyro's normals need a density in every direction; add a "
    "small variance to their diagonals, or draw with prior.sample"
)


class GaussianMixture(Prior):
    """X ~ N(`means[k]`, `covs[k]`) with probability `weights[k]`.

    Args:
        weights: (K,), summing to 1 over all classes.
        means: (K, n). In a problem with any complex array, every Gaussian is circular.
        covs: full (K, n, n), diagonal (K, n), isotropic (K,) or a `LowRank`. They may be singular.
        labels: (K,) classes counted from 0; by default each component is its own class.
        num_classes: needed only when `labels` is traced, or to keep empty last classes.
        guard: covariances, in any form of `covs`, that a design adds to `covs` while it ascends,
            so that it does not exploit their errors. They are no part of the law.
    """

    means: Array
    covs: Covariances
    guard: Covariances | None

    saved_as = "GaussianMixture"
    is_signed = True

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covs: ArrayLike | LowRank,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
        guard: ArrayLike | LowRank | None = None,
    ) -> None:
        self._set_components(weights, labels, num_classes)
        means = checks.as_array("means", means)
        checks.check_shape("means", means, (len(self.weights), None))
        self._set(means=means, covs=covariance.as_covariances("covs", covs, *means.shape))
        self._set(guard=guard)
        if guard is not None:
            self._set(guard=covariance.as_covariances("guard", guard, *means.shape))

    @classmethod
    def fit(
        cls,
        key: Array,
        X: Any,
        y: Any = None,
        *,
        components: int = 3,
        covariance: str = "auto",
        rank: int = 32,
        regularization: float | str = "auto",
    ) -> "GaussianMixture":
        """Fit `components` Gaussians to each class of the rows `X`, by EM.

        Args:
            y: a class for each row. Whole numbers from 0 up become the labels as they are;
                anything else is numbered in sorted order. Without it, each component is a class.
            components: per class; a class with too few rows gets fewer.
            covariance: "full", "diagonal" or "low_rank"; "auto" is full up to 1,024 features.
            rank: of low-rank covariances.
            regularization: a variance to add to every diagonal, in the units of X squared.
                "auto" chooses it from held-out rows, whatever the units. It also lets components
                with few rows borrow covariance from the others, and sets `guard`.
        """
        seed = checks.host_seed(key)
        return cls(
            **fit_gaussians(seed, as_table(X), y, components, covariance, rank, regularization)
        )

    @property
    def dimension(self) -> int:
        return self.means.shape[-1]

    @property
    def latent_dimension(self) -> int:
        rank = self.covs.factors.shape[-1] if isinstance(self.covs, LowRank) else 0
        return self.dimension + rank

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        return Partial(_affine, self.means, *self._square_roots())

    def missed_covariance(self) -> Array:
        """Zeros, (K, n, n) or (K, n), whose derivative is what `transform` misses of `covs`.

        A square root has no derivative across the rank of a singular covariance.
        """
        if not self._is_full:
            own = covariance.own_variances(self.covs, self.dimension)
            return jnp.where(own == 0, own, 0)
        factors = self._square_roots()[0]
        return symmetric(self.covs) - factors @ factors.mT  # type: ignore[arg-type]

    def missed_slope(self) -> Array:
        covs: Any = self.covs.diagonal if isinstance(self.covs, LowRank) else self.covs
        if self._is_full:
            is_singular = jnp.isnan(factorize(jax.lax.stop_gradient(covs)).half_logdet).any()
        else:
            is_singular = (covs == 0).any()
        return with_slope(covs, jnp.where(is_singular, jnp.nan, 0))

    def as_gaussians(self) -> "GaussianMixture":
        return self

    def as_numpyro(self) -> Any:
        from numpyro.distributions.constraints import real_vector

        from bregmi.priors.supports import SupportedMixture, mixing

        return SupportedMixture(mixing(self.weights), self.numpyro_components(), real_vector)

    def numpyro_components(self) -> Any:
        """The K normals, as one batched distribution."""
        import numpyro.distributions as dist

        covs, n = self.covs, self.dimension
        if isinstance(covs, covariance.LowRank):
            diagonal = covariance.own_variances(covs, n)
            known = checks.concrete(diagonal)
            if known is None or known.all():
                return dist.LowRankMultivariateNormal(self.means, covs.factors, diagonal)
            # numpyro's low-rank normal divides by the diagonal. Factors may still fill its zeros.
            if (known == 0).sum(1).max() > covs.factors.shape[-1]:
                raise ValueError(_SINGULAR)
            covs = covariance.dense(covs, n)
        if _is_singular(covs):
            raise ValueError(_SINGULAR)
        if covs.ndim == 3:
            return dist.MultivariateNormal(self.means, covs)
        return dist.Normal(self.means, jnp.sqrt(covariance.variances(covs, n))).to_event(1)

    @property
    def _is_full(self) -> bool:
        return not isinstance(self.covs, LowRank) and self.covs.ndim == 3

    def _square_roots(self) -> tuple[Array, Array]:
        """As `covariance.square_roots`, but with a slope of zero, not infinity, at no variance."""
        factors, deviations = covariance.square_roots(self.covs, self.dimension)
        if self._is_full:
            return factors, deviations
        return factors, covariance.safe_root(covariance.own_variances(self.covs, self.dimension))

    @precise
    def sample_components(self, key: Array, components: Array) -> Array:
        n = self.dimension
        factors, deviations = covariance.square_roots(self.covs, n)
        rank = factors.shape[-1]
        normals = jax.random.normal(key, (len(components), n + rank), common_dtype(self))
        shared = apply_own(factors, components, normals[:, n:])
        return self.means[components] + deviations[components] * normals[:, :n] + shared

    @precise
    def map(self, matrix: ArrayLike | Callable[[Array], Array]) -> Any:
        """Under a matrix it is a `GaussianMixture` again."""
        if callable(matrix):
            return super().map(matrix)
        matrix = as_mapping(matrix, self)
        covs = covariance.push(self.covs, matrix)
        guard = None if self.guard is None else covariance.push(self.guard, matrix)
        return unchecked_replace(self, means=apply_map(matrix, self.means), covs=covs, guard=guard)

    @precise
    def guarded(self, share: ArrayLike = 1.0) -> Self:
        if self.guard is None:
            return self
        guard = covariance.scaled(self.guard, share)
        covs = covariance.add(self.covs, guard, self.dimension)
        return unchecked_replace(self, covs=covs, guard=None)

    @precise
    def circular(self) -> "GaussianMixture":
        """The same mixture with complex means, so that its draws are circular."""
        dtype = jnp.promote_types(self.means.dtype, jnp.complex64)
        return unchecked_replace(self, means=self.means.astype(dtype))


def _affine(means: Array, factors: Array, deviations: Array, normals: Array) -> Array:
    n, rank = factors.shape[1:]
    if rank:
        means += jnp.einsum("kr,knr->kn", normals[:, :rank], factors)
    if normals.shape[1] == n + rank:
        means += deviations * normals[:, rank:]
    return means


def _is_singular(covs: Array) -> bool:
    """Whether concrete variances or full matrices are singular to rounding, in any units."""
    values = checks.concrete(covs)
    if values is None:
        return False
    variances = np.diagonal(values, axis1=1, axis2=2) if values.ndim == 3 else values
    if values.ndim < 3 or not variances.all():
        return not variances.all()
    scale = np.sqrt(variances.astype(float))
    least = np.linalg.eigvalsh(values / scale[:, None] / scale[..., None]).min()
    return bool(least < 4 * np.finfo(values.dtype).eps * values.shape[-1] ** 0.5)
