"""Mixtures of log-normals (Wang et al., eq 48)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.covariance import Covariances, LowRank
from bregmi.core.pytree import assemble, unchecked_replace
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
    guard: Covariances | None

    saved_as = "LogNormalMixture"

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covs: ArrayLike | LowRank,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
        guard: ArrayLike | LowRank | None = None,
    ) -> None:
        logs = GaussianMixture(weights, means, covs, labels, num_classes, guard)
        if any(map(jnp.iscomplexobj, jax.tree.leaves(logs))):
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
        return self.logarithm.latent_dimension

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        return Partial(_exponential, self.logarithm.decoder())

    def guarded(self, share: ArrayLike = 1.0) -> Self:
        return unchecked_replace(self, **vars(self.logarithm.guarded(share)))

    def unseen_covariance(self) -> Array:
        """Zeros, (K, n, n) or (K, n), whose derivative is the part of `covs` that draws miss.

        A square root has no derivative across the rank of a singular covariance.
        """
        return self.logarithm.missed_covariance()

    def missed_slope(self) -> Array:
        return self.logarithm.missed_slope()

    def sample_components(self, key: Array, components: Array) -> Array:
        return jnp.exp(self.logarithm.sample_components(key, components))

    def as_numpyro(self) -> Any:
        import numpyro.distributions as dist

        from bregmi.priors.supports import POSITIVE_VECTOR, SupportedMixture, mixing

        logs = self.logarithm.numpyro_components()
        components = dist.TransformedDistribution(logs, dist.transforms.ExpTransform())
        return SupportedMixture(mixing(self.weights), components, POSITIVE_VECTOR)


def _exponential(logs: Partial, normals: Array) -> Array:
    return jnp.exp(jnp.minimum(logs(normals), _LARGEST_LOG))
