"""Topics with Gamma lengths (Wang et al., eq 52)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.priors.base import Prior
from bregmi.priors.gamma import log_gamma_at, quantile_table
from bregmi.priors.topic_fitting import fit_topics


class GammaTopics(Prior):
    """X = g · `profiles[k]` with probability `weights[k]`, where g ~ Gamma(`shape`, `rate`).

    Args:
        weights: (K,), summing to 1.
        profiles: (K, n), not negative. If a row sums to 1, g is a document's expected length.
        shape, rate: above 0; scalars, or (K,) for each component.
        labels: (K,) classes counted from 0; by default each component is its own class.
        num_classes: needed only when `labels` is traced, or to keep empty last classes.
    """

    profiles: Array
    shape: Array
    rate: Array

    saved_as = "GammaTopics"

    def __init__(
        self,
        weights: ArrayLike,
        profiles: ArrayLike,
        shape: ArrayLike,
        rate: ArrayLike,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
    ) -> None:
        self._set_components(weights, labels, num_classes)
        profiles = checks.as_array("profiles", profiles, real=True)
        checks.check_shape("profiles", profiles, (len(self.weights), None))
        checks.check_nonnegative("profiles", profiles)
        self._set(profiles=profiles)
        for name, value in {"shape": shape, "rate": rate}.items():
            value = checks.as_array(name, value, like=profiles, real=True)
            checks.check_shape(name, value, (), self.weights.shape)
            checks.require(name, value, lambda values: values > 0, "be above 0")
            self._set(**{name: value})

    @classmethod
    def fit(
        cls, key: Array, X: Any, y: Any = None, *, components: int = 1, smoothing: float = 0.1
    ) -> "GammaTopics":
        """Fit `components` profiles to each class of the counts `X`, and one law of lengths.

        Args:
            X: dense, or any SciPy sparse format, which stays sparse.
            y: a class for each row, as in `GaussianMixture.fit`.
            smoothing: a count added to every word of every profile.
        """
        return cls(*fit_topics(checks.host_seed(key), X, y, components, smoothing))

    @property
    def dimension(self) -> int:
        return self.profiles.shape[-1]

    @property
    def latent_dimension(self) -> int:
        return 1

    @property
    def scaled_profiles(self) -> Array:
        """The signals, (K, n), at which a Gamma variable of rate 1 is 1."""
        return self.profiles / self.rate[..., None]

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        return Partial(_decode, quantile_table(self.shape), self.scaled_profiles)

    def sample_components(self, key: Array, components: Array) -> Array:
        shapes = jnp.broadcast_to(self.shape, self.weights.shape)[components]
        lengths = jax.random.gamma(key, shapes, dtype=shapes.dtype)
        return lengths[:, None] * self.scaled_profiles[components]

    def is_valid(self) -> Array:
        positive = (self.shape > 0).all() & (self.rate > 0).all() & (self.profiles >= 0).all()
        return super().is_valid() & positive

    def as_numpyro(self) -> Any:
        import numpyro.distributions as dist

        from bregmi.priors.ray import Ray
        from bregmi.priors.supports import POSITIVE_VECTOR, Refusal, SupportedMixture, mixing

        rays = Ray(dist.Gamma(self.shape, self.rate).expand(self.weights.shape), self.profiles)
        refusal = Refusal("topics lie on rays, which have no density among several features")
        support = POSITIVE_VECTOR if self.dimension == 1 else refusal
        return SupportedMixture(mixing(self.weights), rays, support)


def _decode(table: Array, profiles: Array, normals: Array) -> Array:
    return profiles * jnp.exp(log_gamma_at(table, normals[:, 0]))[:, None]
