"""Mixtures of log-normals (Wang et al., eq 48)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks, covariance
from bregmi.core.covariance import Covariances, LowRank
from bregmi.core.numerics import symmetric
from bregmi.core.pytree import assemble
from bregmi.priors.base import Prior
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.tables import as_table

# Keeps a stray trial point finite in float32, so that its weight is zero and not NaN.
_LARGEST_LOG = 70.0


class LogNormalMixture(Prior):
    """log X ~ N(`means[k]`, `covs[k]`) with probability `weights[k]`.

    The arguments are those of `GaussianMixture`, for log X, and must be real.
    """

    means: Array
    covs: Covariances

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covs: ArrayLike | LowRank,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
    ) -> None:
        logs = GaussianMixture(weights, means, covs, labels, num_classes)
        spread = logs.covs.factors if isinstance(logs.covs, LowRank) else logs.covs
        if jnp.iscomplexobj(logs.means) or jnp.iscomplexobj(spread):
            raise ValueError("means and covs of a LogNormalMixture must be real")
        rule = f"be those of log X, and so under {_LARGEST_LOG - 10:g}"
        checks.require("means", logs.means, lambda means: means < _LARGEST_LOG - 10, rule)
        self._set(**vars(logs))

    @classmethod
    def fit(cls, key: Array, X: Any, y: Any = None, **options: Any) -> "LogNormalMixture":
        """`GaussianMixture.fit`, with the same options, on the logarithms of the intensities `X`.

        A zero counts as half of the least positive value in its column.
        """
        table = as_table(X)
        checks.check_nonnegative("X", table)
        checks.require("X", table, np.any, "have a positive entry")
        least = np.where(table > 0, table, np.inf).min(0)
        floor = np.where(least < np.inf, least, least.min()) / 2
        return cls(**vars(GaussianMixture.fit(key, np.log(np.maximum(table, floor)), y, **options)))

    @property
    def logarithm(self) -> GaussianMixture:
        """The law of log X."""
        return assemble(GaussianMixture, **vars(self))

    @property
    def dimension(self) -> int:
        return self.means.shape[-1]

    @property
    def latent_dimension(self) -> int:
        return normals_for(self.logarithm)

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        return Partial(_exponential, normal_decoder(self.logarithm))

    def unseen_covariance(self) -> Array:
        """Zeros, (K, n, n) or (K, n), whose derivative is the part of `covs` that draws miss.

        A square root has no derivative across the rank of a singular covariance.
        """
        logs = self.logarithm
        if not _is_full(logs):
            own = covariance.own_variances(self.covs, self.dimension)
            return jnp.where(own == 0, own, 0)
        factors = _square_roots(logs)[0]
        return symmetric(logs.covs) - factors @ factors.mT  # type: ignore[arg-type]

    def sample_components(self, key: Array, components: Array) -> Array:
        return jnp.exp(self.logarithm.sample_components(key, components))


def normals_for(law: GaussianMixture) -> int:
    """How many standard normals make one draw."""
    return law.dimension + (law.covs.factors.shape[-1] if isinstance(law.covs, LowRank) else 0)


def normal_decoder(law: GaussianMixture) -> Partial:
    """A draw from each component, (K, n), as a function of standard normals (K, d)."""
    return Partial(_affine, law.means, *_square_roots(law))


def _is_full(law: GaussianMixture) -> bool:
    return not isinstance(law.covs, LowRank) and law.covs.ndim == 3


def _square_roots(law: GaussianMixture) -> tuple[Array, Array]:
    """As `covariance.square_roots`, but with a slope of zero, not infinity, at no variance."""
    factors, deviations = covariance.square_roots(law.covs, law.dimension)
    if _is_full(law):
        return factors, deviations
    return factors, covariance.safe_root(covariance.own_variances(law.covs, law.dimension))


def _affine(means: Array, factors: Array, deviations: Array, normals: Array) -> Array:
    n, rank = factors.shape[1:]
    if rank:
        means += jnp.einsum("kr,knr->kn", normals[:, :rank], factors)
    if normals.shape[1] == n + rank:
        means += deviations * normals[:, rank:]
    return means


def _exponential(logs: Partial, normals: Array) -> Array:
    return jnp.exp(jnp.minimum(logs(normals), _LARGEST_LOG))
