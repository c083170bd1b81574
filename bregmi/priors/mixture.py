"""Mixtures of any numpyro distributions."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import covariance
from bregmi.core.derivatives import no_derivative
from bregmi.core.numerics import common_dtype
from bregmi.core.pytree import Pytree, assemble, static, unchecked_replace
from bregmi.priors.base import Prior
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.normal_forms import normal_form

_NOT_PATHWISE = "this distribution's draws are not differentiable in its parameters"


class Mixture(Prior):
    """X is drawn from `distributions[k]` with probability `weights[k]`.

    Args:
        weights: (K,), summing to 1.
        distributions: K numpyro distributions whose draws have shape (n,), or () if n is 1; or
            one distribution whose first batch axis runs over the K components.
        labels: (K,) classes counted from 0; by default each component is its own class.
        num_classes: needed only when `labels` is traced, or to keep empty last classes.
    """

    distributions: Any

    def __init__(
        self,
        weights: ArrayLike,
        distributions: Any,
        labels: ArrayLike | None = None,
        num_classes: int | None = None,
    ) -> None:
        from numpyro.distributions import Distribution

        self._set_components(weights, labels, num_classes)
        count, listed = len(self.weights), isinstance(distributions, list | tuple)
        laws = tuple(distributions) if listed else (distributions,)
        if not all(isinstance(law, Distribution) for law in laws):
            raise ValueError("distributions must be numpyro distributions")
        if ((len(laws),) if listed else laws[0].batch_shape[:1]) != (count,):
            raise ValueError(f"distributions must have {count} components, one for each weight")
        shapes = {law.shape()[0 if listed else 1 :] or (1,) for law in laws}
        if len(shapes) > 1 or len(min(shapes)) > 1 or 0 in min(shapes):
            raise ValueError(f"distributions must all draw vectors of one length, not {shapes}")
        laws = jax.tree.map(jnp.asarray, laws)
        self._set(distributions=laws if listed else laws[0])

    @property
    def _laws(self) -> tuple:
        listed = isinstance(self.distributions, tuple)
        return self.distributions if listed else (self.distributions,)

    @property
    def _components_per_law(self) -> int:
        return len(self.weights) // len(self._laws)

    @property
    def dimension(self) -> int:
        return math.prod(self._laws[0].shape()) // self._components_per_law

    @property
    def latent_dimension(self) -> int | None:
        forms = [normal_form(law) for law in self._laws]
        sizes = [math.prod(form.shape) for form in forms if form is not None]
        return max(sizes) // self._components_per_law if len(sizes) == len(forms) else None

    def transform(self, normals: Array) -> Array:
        return self.decoder()(normals)

    def decoder(self) -> Partial:
        forms = [form for law in self._laws if (form := normal_form(law)) is not None]
        parts = _Parts([form.prepare() for form in forms], tuple(form.shape for form in forms))
        return Partial(_Parts.decode, parts)

    def sample_each(self, key: Array, draws: int, common: bool = False) -> Array:
        count, shape = len(self._laws), (draws, -1, self.dimension)
        keys = [key] * count if common else jax.random.split(key, count)
        laws = [law if law.has_rsample else no_derivative(law, _NOT_PATHWISE) for law in self._laws]
        parts = [law.sample(k, (draws,)).reshape(shape) for law, k in zip(laws, keys, strict=True)]
        return jnp.concatenate(parts, 1).swapaxes(0, 1).astype(common_dtype(self))

    def sample_components(self, key: Array, components: Array) -> Array:
        size = -(-len(components) // len(self.weights))
        padded = jnp.resize(components, (len(self.weights), size))

        def part(row: tuple[Array, Array]) -> Array:  # in parts, as all components are drawn
            return self.sample_each(row[0], size)[row[1], jnp.arange(size)]

        parts = jax.lax.map(part, (jax.random.split(key, len(padded)), padded))
        return parts.reshape(-1, self.dimension)[: len(components)]

    def as_gaussians(self) -> GaussianMixture | None:
        parts = [
            _normal_moments(law, self._components_per_law, self.dimension) for law in self._laws
        ]
        moments = [part for part in parts if part is not None]
        if len(moments) < len(parts):
            return None
        means, covs = zip(*moments, strict=True)
        if any(each.ndim == 3 for each in covs):
            covs = tuple(covariance.dense(each, self.dimension) for each in covs)
        fields = {name: value for name, value in vars(self).items() if name != "distributions"}
        fields |= {"means": jnp.concatenate(means), "covs": jnp.concatenate(covs), "guard": None}
        return assemble(GaussianMixture, **fields)

    def as_numpyro(self) -> Any:
        from numpyro.distributions import MixtureGeneral

        from bregmi.priors.supports import Component, SupportedMixture, joint_support, mixing

        n = self.dimension
        support = joint_support(self._laws, n)
        if isinstance(self.distributions, tuple):
            components = [Component(law, (), n) for law in self._laws]
            return MixtureGeneral(mixing(self.weights), components, support=support)
        batched = Component(self.distributions, self.weights.shape, n)
        return SupportedMixture(mixing(self.weights), batched, support)

    def held(self, hold: Callable[[Any], Any]) -> Self:
        laws = tuple(
            law if law.has_rsample or normal_form(law) else hold(law) for law in self._laws
        )
        listed = isinstance(self.distributions, tuple)
        return unchecked_replace(self, distributions=laws if listed else laws[0])


def _normal_moments(law: Any, count: int, n: int) -> tuple[Array, Array] | None:
    """Means, and variances or covariances, if `law` is `count` normal distributions."""
    import numpyro.distributions as dist

    shape = law.shape()
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist
    if type(law) is dist.Normal:
        covs = jnp.broadcast_to(1.0 * law.scale**2, shape).reshape(count, n)
    elif type(law) in (dist.MultivariateNormal, dist.LowRankMultivariateNormal):
        covs = jnp.broadcast_to(law.covariance_matrix, (*shape, n)).reshape(count, n, n)
    else:
        return None
    return jnp.broadcast_to(1.0 * law.loc, shape).reshape(count, n), covs


class _Parts(Pytree):
    """Each distribution as a function of normals of its own shape."""

    functions: list[Partial]
    shapes: tuple[tuple[int, ...], ...] = static()

    def decode(self, normals: Array) -> Array:
        rows = normals.reshape(len(self.shapes), -1)
        draws = [
            function(row[: math.prod(shape)].reshape(shape)).ravel()
            for function, shape, row in zip(self.functions, self.shapes, rows, strict=True)
        ]
        return jnp.stack(draws).reshape(len(normals), -1)
