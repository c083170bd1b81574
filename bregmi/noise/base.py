"""What a noise model answers.

Measurements y and their means μ have the rows of Φ on their last axis, and other axes broadcast.

The gradient of information has one form for every noise model (docs/methods.md). Each supplies a
statistic g(y, μ) and a function θ of it. With ĝ = E[g | y], a signal whose means are μ contributes

    ∂I/∂μ = E[ v(y, μ) · (θ(g) − θ(ĝ)) ],

where v is how fast y moves with μ. For Gaussian and Poisson noise, g = μ, v = 1 and θ is the
natural parameter, which gives Theorems 1, 6 and 7 of Wang et al. A model with no such rule leaves
the defaults, which give the score function's gradient.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.pytree import Pytree


class NoiseModel(Pytree):
    """Measurements that are independent given their means. Define `draw` and `log_likelihood`."""

    uniforms_per_row = 1  # that `draw` takes
    width = 1  # numbers that one entry of `log_likelihood` holds, which sets the size of chunks
    counts_photons = False  # if so, means must not be negative

    def draw(self, u: Array, means: Array) -> Array:
        """Measurements from uniform numbers `u`, (..., `uniforms_per_row` × m)."""
        raise NotImplementedError

    def log_likelihood(self, y: Array, means: Array) -> Array:
        """log p(y | means) − `log_constant(y)`, summed over the rows."""
        raise NotImplementedError

    def log_constant(self, y: Array) -> Array:
        """A part of log p(y | means) that holds only y. Leaving it out keeps float32 accurate."""
        return jnp.zeros(y.shape[:-1], y.dtype)

    def weighted_draw(self, u: Array, means: Array) -> tuple[Array, Array | float]:
        """`draw` from any law that estimates information well, and the importance weights."""
        return self.draw(u, means), 1.0

    def is_valid(self, means: Array) -> Array:
        """Whether the model and all `means` are usable; this is the check that works in `jit`."""
        return (jnp.isfinite(means) & ((means >= 0) | (not self.counts_photons))).all()

    def floored(self, means: Array, typical: Array) -> Array:
        """`means`, moved off any value at which the slope of information is infinite."""
        return means

    def is_possible(self, y: Array, means: Array) -> Array:
        """Whether `means` can give `y` without the help of `floored`."""
        return jnp.ones(jnp.broadcast_shapes(y.shape, means.shape)[:-1], bool)

    def deviation(self, means: Array) -> Array | None:
        """About how far each mean must move for the noise to show it; None if that is unknown."""
        return None

    # The closed-form rule.

    def statistic(self, y: Array, means: Array) -> Array:
        """g(y, μ), for each row."""
        return jnp.zeros_like(y + means)

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        """θ(`value`) − θ(`origin`), given their difference `offset`, which may be more exact."""
        return offset

    def surrogate(self, y: Array, means: Array, slopes: Array, gains: Array) -> Array:
        """A scalar whose gradient, in `means` and in this model, is that of information.

        Args:
            slopes: θ(g) − θ(ĝ) for each row, which multiplies v.
            gains: the information in each y, which multiplies the score of any parameter that
                has no v.
        """
        return weighted_sum(gains, self.log_likelihood(y, means))

    def slopes_of(self, function: Callable[[Array], Array], y: Array, means: Array) -> Array:
        """The `slopes`, (m,), with which `surrogate` has the gradient of E `function`(Y).

        They are its derivatives at one `y`, or its `differences` for counts. The `gains` that go
        with them are its values, less any baseline.
        """
        return jnp.zeros_like(y)

    # The quadratic fit that proposals are built on. It affects their efficiency alone.

    def link(self, means: Array, origin: Array) -> Array:
        """h(`means`) − h(`origin`), on a scale h where the log-likelihood is nearly quadratic."""
        return means - origin

    def score(self, y: Array, means: Array) -> Array:
        """The slope of the log-likelihood in `means`."""
        means = jnp.broadcast_to(means, jnp.broadcast_shapes(y.shape, means.shape))
        return jax.grad(lambda means: self.log_likelihood(y, means).sum())(means)

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        """The slope of the log-likelihood in h, and a positive curvature, as in IRLS."""
        slope, bend = jax.jvp(lambda means: self.score(y, means), (means,), (jnp.ones_like(means),))
        return slope, jnp.abs(bend)


def differences(function: Callable[[Array], Array], y: Array) -> Array:
    """f(y + e_i) − f(y) for each row i, in turn so that no m×m array is held for every draw."""
    return jax.lax.map(lambda row: function(y.at[row].add(1)), jnp.arange(len(y))) - function(y)


def weighted_sum(weights: Array, values: Array) -> Array:
    """Σ weights × values, in which a weight of zero cancels even an infinite value."""
    return (weights * jnp.where(weights == 0, 0, values)).sum()
