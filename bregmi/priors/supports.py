"""Mixtures whose support tells numpyro's samplers where to look. Importing this loads numpyro."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from scipy.sparse.csgraph import connected_components

from bregmi.core import checks

POSITIVE_VECTOR = constraints.independent(constraints.positive, 1)
_GAPS = "its components have gaps between their supports"


class Refusal(Constraint):
    """The support of a law that gives draws, but that a sampler such as NUTS cannot explore."""

    event_dim = 1

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, x: Any) -> Array:
        return jnp.isfinite(x).all(-1)

    def __repr__(self) -> str:
        return f"Refusal({self.reason!r})"

    def tree_flatten(self) -> tuple:
        return (), ((), {"reason": self.reason})


@dist.biject_to.register(Refusal)
def _refuse(support: Refusal) -> NoReturn:
    raise ValueError(
        f"this prior cannot be a latent variable of NUTS or SVI, as {support.reason}; "
        "use bregmi.posterior, or only draw from it"
    )


class SupportedMixture(dist.MixtureSameFamily):
    """`MixtureSameFamily` with the `support` argument that numpyro gives only `MixtureGeneral`."""

    pytree_data_fields = ("_support",)

    def __init__(self, mixing: Any, components: dist.Distribution, support: Constraint) -> None:
        self._support = support
        super().__init__(mixing, components)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> Constraint:
        return self._support


def mixing(weights: Array) -> dist.Distribution:
    return dist.Categorical(weights / weights.sum())


class Component(dist.Distribution):
    """`law` as one of vectors, whose log-density outside its support is −∞ with a slope of 0."""

    support = constraints.real_vector
    pytree_data_fields = ("law",)

    def __init__(self, law: dist.Distribution, batch: tuple[int, ...], n: int) -> None:
        is_diagonal = law.shape() != batch and not law.event_shape
        self.law = law.to_event(1) if is_diagonal else law
        super().__init__(batch, (n,))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.reshape(self.law.sample(key, sample_shape), self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self.shape()))
        support, is_scalar = self.law.support, not self.law.event_shape
        value = value[..., 0] if is_scalar else value
        inside = support(value)
        # A NaN slope from outside would survive the last `where`, and stop NUTS.
        safe = jnp.where(inside if is_scalar else inside[..., None], value, _inside(support, value))
        return jnp.where(inside, self.law.log_prob(safe), -jnp.inf)

    @property
    def mean(self) -> Array:
        return jnp.reshape(self.law.mean, self.shape())

    @property
    def variance(self) -> Array:
        return jnp.reshape(self.law.variance, self.shape())


def _inside(support: Any, value: Array) -> Array:
    return jnp.asarray(support.feasible_like(value), value.dtype)


def joint_support(laws: Sequence[dist.Distribution], n: int) -> Constraint:
    """A support that holds every draw of the `laws`, with as little else as numpyro can express."""
    supports = [_innermost(law.support, "base_constraint") for law in laws]
    has_deltas = any(isinstance(_innermost(law, "base_dist"), dist.Delta) for law in laws)
    if has_deltas or any(support.is_discrete for support in supports):
        return Refusal("it has discrete components")
    if all(map(_is_box, supports)):
        return _enclosing_box(laws, supports, n)
    first = supports[0]
    if first.event_dim == 1 and all(support is first for support in supports):
        return first
    return Refusal("its components have supports of different kinds")


def has_density(law: dist.Distribution) -> bool:
    """Whether the `log_prob` of a prior's numpyro form is a density in all n directions."""
    support = _innermost(law.support, "base_constraint")
    return support.reason == _GAPS if isinstance(support, Refusal) else _is_box(support)


def _innermost(wrapper: Any, attribute: str) -> Any:
    while hasattr(wrapper, attribute):
        wrapper = getattr(wrapper, attribute)
    return wrapper


def _is_box(support: Constraint) -> bool:
    bounded = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
    return bounded or support is constraints.real


def _enclosing_box(laws: Sequence[dist.Distribution], supports: list, n: int) -> Constraint:
    def bounds(name: str, missing: float) -> Array:
        """One row for each component."""
        rows = [
            jnp.broadcast_to(getattr(support, name, missing), law.shape()).reshape(-1, n)
            for law, support in zip(laws, supports, strict=True)
        ]
        return jnp.concatenate(rows, dtype=float)

    lows, highs = bounds("lower_bound", -np.inf), bounds("upper_bound", np.inf)
    if _has_gaps(checks.concrete(lows), checks.concrete(highs)):
        return Refusal(_GAPS)
    low, high = lows.min(0), highs.max(0)
    has_low = all(hasattr(support, "lower_bound") for support in supports)
    has_high = all(hasattr(support, "upper_bound") for support in supports)
    box: Constraint
    if has_low:
        box = constraints.interval(low, high) if has_high else constraints.greater_than_eq(low)
    else:
        box = constraints.less_than_eq(high) if has_high else constraints.real
    return constraints.independent(box, 1)


def _has_gaps(lows: np.ndarray | None, highs: np.ndarray | None) -> bool:
    """Whether some boxes cannot be reached from others. Traced bounds are taken on trust."""
    if lows is None or highs is None:
        return False
    reaches = np.array([(low <= highs).all(1) for low in lows])
    return connected_components(reaches & reaches.T)[0] > 1
