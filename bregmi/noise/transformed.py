"""The true supports of transformed distributions. Importing this file loads numpyro.

numpyro takes such a support from the last transform alone, so a shifted `Exponential` claims the
whole line, and has a density there.
"""

import copy
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

hold = jax.lax.stop_gradient


def _is_transformed(node: Any) -> bool:
    """A subclass that declares a support of its own is believed."""
    base = dist.TransformedDistribution
    return isinstance(node, base) and type(node).support is base.support and not node.event_shape


def _transformed_in(tree: Any) -> list[Any]:
    """Those in `tree`, such as the components of a mixture, and those in their bases."""
    outer = filter(_is_transformed, jax.tree.leaves(tree, is_leaf=_is_transformed))
    return [each for law in outer for each in (law, *_transformed_in(law.base_dist))]


def _pushed(law: Any, x: Array) -> Array:
    for transform in law.transforms:
        x = transform(x)
    return x


def _ends(law: Any) -> Array:
    """Where the ends of the base's support go, (2, ...), in no order; NaN if that is unknown."""
    support = law.base_dist.support
    ends = getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
    return jnp.stack([_pushed(law, end + jnp.zeros(law.shape())) for end in ends])


class _Bounded(dist.Distribution):
    """The density of a transformed `law`, which is zero past its true ends."""

    pytree_data_fields = ("law",)

    def __init__(self, law: Any) -> None:
        self.law = law
        super().__init__(law.batch_shape)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return self.law.support

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        law, ends = self.law, hold(_ends(self.law))
        # The ends are included, since a draw can round to one.
        outside = (value < ends.min(0)) | (value > ends.max(0))
        inside = hold(_pushed(law, law.base_dist.support.feasible_like(jnp.zeros(law.shape()))))
        return jnp.where(outside, -jnp.inf, law.log_prob(jnp.where(outside, inside, value)))


def with_true_supports(law: Any) -> Any:
    """A distribution for `log_prob` alone, which is −∞ wherever `law` draws nothing."""

    def bounded(node: Any) -> Any:
        if not _is_transformed(node):
            return node
        node = copy.copy(node)
        node.base_dist = with_true_supports(node.base_dist)
        return _Bounded(node)

    return jax.tree.map(bounded, law, is_leaf=_is_transformed) if _transformed_in(law) else law


def moving_ends(law: Any) -> Array | float:
    """A scalar whose slope is NaN in each parameter that moves a true end, and otherwise zero."""

    def finite_ends(parameters: Any, rest: Any) -> Array:
        ends = jnp.concatenate([_ends(each).ravel() for each in eqx.combine(parameters, rest)])
        # Unequal weights, so that ends which move apart do not cancel.
        return jnp.where(jnp.isfinite(ends), ends, 0) @ jnp.linspace(1, 2, len(ends)) ** 0.5

    if not (laws := _transformed_in(law)):
        return 0.0
    parameters, rest = eqx.partition(laws, eqx.is_inexact_array)
    # A scale leaves an end at zero where it is, so what counts is the speed, not the formula.
    speeds = jax.grad(finite_ends)(hold(parameters), rest)
    pairs = zip(jax.tree.leaves(speeds), jax.tree.leaves(parameters), strict=True)
    return sum((jnp.where(jnp.abs(speed) > 0, jnp.nan, 0) * leaf).sum() for speed, leaf in pairs)


def transforms_of_counts(law: Any) -> list[Any]:
    """The transforms in `law` that place the points of a discrete distribution."""
    return [each.transforms for each in _transformed_in(law) if each.base_dist.support.is_discrete]
