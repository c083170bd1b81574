"""The information that Y carries about a mixture's component or class, from posterior weights.

Every mixture rule reduces to this. Each draw is averaged over its posterior, so components that
never overlap add no variance. Arrays are (components, draws) throughout.
"""

import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon, in_whole_batch, tiny
from bregmi.core.sampling import categorical_quantile
from bregmi.core.xla import order_of, unfused

# An empty component keeps this weight, so that the slope in its weight exists.
_LEAST_WEIGHT = 1e-20
# The share of draws spread evenly over components, so that rare ones are seen.
_EVEN_SHARE = 0.05
# Up to this many classes, a product with their indicators beats a scatter or a gather.
_FEW_CLASSES = 64


class Term(NamedTuple):
    """Independent estimates, an error that their spread cannot show, and the gradient."""

    replicates: Array
    stderr_floor: Array
    gradient: Any  # with a leading axis over the components
    noise_gradient: Any = None


class Responsibilities(NamedTuple):
    """A chunk of draws with their posterior, and their share of the value and weight gradient."""

    probs: Array
    class_probs: Array
    gains: Array  # log p(G | y) / p(G), for the class of each component
    importance: Array
    series: Array
    weights_gradient: Array

    def with_gradient(self, gradient: Any) -> tuple[Array, Any]:
        """What an integrand returns, given the rest of the gradient."""
        return self.series, (self.weights_gradient, gradient)


class LabelInformation:
    """Estimates I(G; Y), where G is the class `labels[k]` or, without labels, the component k.

    Each run of `tile` components shares its label, which makes sums by class cheap.
    """

    def __init__(
        self, weights: Array, labels: Array | None, num_classes: int, tile: int = 1
    ) -> None:
        self.weights = jnp.maximum(weights, _LEAST_WEIGHT)
        self.labels, self.num_classes, self.tile = labels, num_classes, tile
        self.class_weights = jnp.maximum(self.by_class(self.weights), _LEAST_WEIGHT)
        self.proposal = defensive_mixture(weights)
        self.cumulative = jnp.cumsum(self.proposal)
        self.order: Array | None = None

    @property
    def own_class_weights(self) -> Array:
        """The weight of each component's class."""
        return self.class_weights if self.labels is None else self.class_weights[self.labels]

    def by_class(self, values: Array) -> Array:
        """Sum over the components of each class."""
        if self.labels is None:
            return values
        return self.tiles_by_class(self.as_tiles(values).sum(1))

    def tiles_by_class(self, values: Array) -> Array:
        """Sum over the tiles of each class."""
        if self.num_classes > _FEW_CLASSES:
            return jax.ops.segment_sum(values, self.tile_labels, self.num_classes)
        members = jax.nn.one_hot(self.tile_labels, self.num_classes, dtype=values.dtype, axis=0)
        return jnp.tensordot(members, values, 1)

    def as_tiles(self, values: Array) -> Array:
        """(components, ...) as (tiles, tile, ...). Without labels, there is one tile."""
        return values.reshape(
            -1, len(values) if self.labels is None else self.tile, *values.shape[1:]
        )

    @property
    def tile_labels(self) -> Array:
        assert self.labels is not None
        return self.labels[:: self.tile]

    def pick(self, u: Array) -> Array:
        """The components to draw from."""
        index = categorical_quantile(u, self.cumulative)
        return index if self.order is None else self.order[index]

    def stratified_by(self, positions: Array) -> "LabelInformation":
        """The same estimate, with strata that hold components of similar `positions`."""
        ordered = copy.copy(self)
        levels = min(2**30 // len(positions), 2**22)
        shares = (positions - positions.min()) / jnp.maximum(jnp.ptp(positions), tiny(positions))
        ordered.order = order_of((shares * levels).astype(int), levels + 1)
        ordered.cumulative = jnp.cumsum(self.proposal[ordered.order])
        return ordered

    def weigh(self, log_likelihoods: Array, own: Array, draw_weights: Array) -> Responsibilities:
        """The posterior of draws from the components `own`."""
        # Another component beats a draw's own by a factor x with probability at most 1/x, so the
        # own log-likelihood is a safe shift, and saves a pass to find the largest.
        shifted = log_likelihoods - jnp.take_along_axis(log_likelihoods, own[None], 0, mode="clip")
        shifted = jnp.clip(shifted, -80, 40)
        likelihoods = jnp.exp(shifted)
        own_surprise = -jnp.log(self.own_class_weights)
        rows = jnp.stack([self.weights, self.proposal, self.weights * own_surprise])
        evidence, proposed, surprised = rows @ likelihoods
        importance = draw_weights * evidence / proposed
        ratios = likelihoods * (1 / evidence)
        probs = unfused(self.weights[:, None] * ratios)
        if self.labels is None:
            class_probs, class_ratios, log_ratios = probs, ratios, shifted - jnp.log(evidence)
            gains = log_ratios
        else:
            class_probs = self.by_class(probs)
            class_ratios = class_probs / self.class_weights[:, None]
            log_ratios = jnp.log(jnp.maximum(class_ratios, tiny(probs)))
            gains = log_ratios[self.labels]
        weights_gradient = (ratios * gains) @ importance
        gain = (self.class_weights[:, None] * ratio_divergence(class_ratios, log_ratios)).sum(0)
        series = jnp.stack([gain, surprised / evidence - gain]) * importance
        return Responsibilities(probs, class_probs, gains, importance, series, weights_gradient)

    def term(self, series: Array, draws: Array | int, gradient: Any) -> Term:
        """Combine the mean gain and the mean remaining entropy of each replicate.

        The gain is accurate for a weak channel, and H(G) less the remainder near saturation.
        """
        gains, remainders = series
        entropy = -self.class_weights @ jnp.log(self.class_weights)
        remainder = jnp.maximum(remainders.mean(), 0)
        saturated = remainder < gains.mean()
        replicates = jnp.where(saturated, entropy - jnp.maximum(remainders, 0), gains)
        # When few draws land in an overlap, the next one could add about a nat to the sum.
        # The draws have seen `remainder * draws` nats of overlap, and the floor falls by e for each
        # 8 of them. Fewer would trust the spread of a handful of hits; more would overstate errors.
        unseen = jnp.minimum(entropy, 1) / draws * jnp.exp(-remainder * draws / 8)
        return Term(replicates, jnp.where(saturated, unseen, 0), gradient)


def defensive_mixture(weights: Array) -> Array:
    """Constant probabilities to draw with, close to `weights` but never zero."""
    return jax.lax.stop_gradient((1 - _EVEN_SHARE) * weights + _EVEN_SHARE / len(weights))


def ratio_divergence(ratio: Array, log_ratio: Array) -> Array:
    """ρ log ρ − ρ + 1, which is second order in log ρ and so keeps small information exact."""
    t = log_ratio
    series = t * t * (1 / 2 + t * (1 / 3 + t * (1 / 8 + t / 30)))
    return jnp.where(jnp.abs(t) < 2 * epsilon(t) ** (1 / 6), series, ratio * (t - 1) + 1)


def can_expand(size: Array) -> Array:
    """Whether log-likelihoods survive being differences of terms as large as `size`."""
    return in_whole_batch(size * epsilon(size) < 5e-3)
