"""Noise from any numpyro distribution with independent entries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.derivatives import no_derivative
from bregmi.core.numerics import epsilon, tiny
from bregmi.core.sampling import key_of
from bregmi.noise.base import NoiseModel, weighted_sum
from bregmi.noise.families import Family, family_of

_NOT_PATHWISE = "this likelihood's draws have no pathwise derivative; differentiate information"
_MOVING_POINTS = (
    "the values that this discrete likelihood can take move with the signal, through a float such "
    "as a Binomial's total_count, a DiscreteUniform's ends or a transform. Make that a constant, "
    "or round it to an integer type, which the gradient then holds fixed"
)


class LikelihoodNoise(NoiseModel):
    """`likelihood`, a callable pytree, takes the m means of one signal to a distribution."""

    likelihood: Callable[[Array], Any]

    uniforms_per_row = 2

    def _family(self, means: Array) -> Family:
        return family_of(self.likelihood(means), len(means))

    def _for_each(self, function: Callable[..., Any], *vectors: Array) -> Any:
        """`function(family, *others)` over the leading axes; the first vector holds the means."""

        def one(means: Array, *others: Array) -> Any:
            return function(self._family(means), *others)

        rank = max(vector.ndim for vector in vectors)
        vectors = tuple(
            vector.reshape((1,) * (rank - vector.ndim) + vector.shape) for vector in vectors
        )
        sizes = jnp.broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
        # An axis of size 1 is not mapped, so work on the means alone is not repeated for each y.
        for axis in reversed(range(rank - 1)):
            one = jax.vmap(one, [0 if v.shape[axis] == sizes[axis] else None for v in vectors])
        unmapped = [[i for i, size in enumerate(sizes) if v.shape[i] != size] for v in vectors]
        return one(*map(jnp.squeeze, vectors, unmapped))

    def draw(self, u: Array, means: Array) -> Array:
        def one(family: Family, u: Array) -> Array:
            law = family.law
            law = law if law.has_rsample else no_derivative(law, _NOT_PATHWISE)
            return family.draw(law, key_of(u), u[: len(u) // 2]).astype(u.dtype)

        self._check_fixed_points(means)
        return self._for_each(one, means, u)

    def log_likelihood(self, y: Array, means: Array) -> Array:
        return self._for_each(lambda family, y: family.log_prob(y).sum(), means, y)

    def is_valid(self, means: Array) -> Array:
        self._check_fixed_points(means)
        return super().is_valid(means) & self._for_each(lambda f: f.is_valid(), means).all()

    def _check_fixed_points(self, means: Array) -> None:
        """Raise if the values that a discrete law can take are real functions of the signal."""

        def placing(means: Array) -> list[Array]:
            return self._family(means).placing()

        batch = jax.ShapeDtypeStruct((1, means.shape[-1]), means.dtype)
        if jax.eval_shape(jax.vmap(placing), batch):
            try:  # only a result that does not depend on the means can be left unmapped
                jax.eval_shape(jax.vmap(placing, out_axes=None), batch)
            except ValueError:
                raise ValueError(_MOVING_POINTS) from None

    def statistic(self, y: Array, means: Array) -> Array:
        return self._for_each(lambda family, y: family.statistic(y), means, y)

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return self._family(jnp.ones(offset.shape[-1], offset.dtype)).contrast(
            offset, value, origin
        )

    def surrogate(self, y: Array, means: Array, slopes: Array, gains: Array) -> Array:
        moved, scored = self._for_each(lambda family, y: family.split(y), means, y)
        return weighted_sum(slopes, moved) + weighted_sum(gains, scored.sum(-1))

    def slopes_of(self, function: Callable[[Array], Array], y: Array, means: Array) -> Array:
        return self._family(means).slopes_of(function, y)

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        """The curvature of the parabola that peaks where the distribution is centred on y.

        That is Fisher's information in an exponential family, and the usual IRLS weight for heavy
        tails. Where y is at the centre, or there is none, the log-likelihood's own is used.
        """

        def centres(means: Array) -> Array:
            return self._for_each(lambda family: family.centre(), means)

        slope, own = super().working_terms(y, means)
        centre, speed = jax.jvp(centres, (means,), (jnp.ones_like(means),))
        secant = slope * speed / (y - centre)
        usable = (jnp.abs(y - centre) > 100 * epsilon(y) * jnp.abs(y)) & (secant > 0)
        return slope, jnp.maximum(jnp.where(usable & (secant < jnp.inf), secant, own), tiny(y))
