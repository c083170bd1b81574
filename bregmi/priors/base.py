"""What every prior has: weighted components, each with a class."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.draws import map_rows
from bregmi.core.numerics import common_dtype, compiled
from bregmi.core.padding import with_padded_count
from bregmi.core.pytree import Pytree, static, unchecked_replace
from bregmi.core.sampling import categorical_quantile, normals, uniforms
from bregmi.core.saved_classes import register

MAX_CLASSES = 2**20
T = TypeVar("T")


class Prior(Pytree):
    """A mixture over signals X with n features.

    A subclass declares its arrays as annotated fields and defines `dimension`, and then either
    `latent_dimension` and `transform`, or only `sample_components`. It may define
    `as_numpyro`, and set `saved_as` to a name, under which files then hold its fields.

    Attributes:
        weights: (K,) probabilities of the components.
        labels: (K,) class of each component, counted from 0.
        num_classes: how many classes there are; some may be empty.
    """

    weights: Array
    labels: Array
    num_classes: int = static()

    # Whether a channel of light should take a negative Φx as darkness, instead of as an error.
    is_signed = False

    def __init__(
        self, weights: Any, labels: Any = None, num_classes: int | None = None, **fields: Any
    ) -> None:
        """Check the weights and labels, and store a subclass's `fields` as JAX arrays."""
        self._set_components(weights, labels, num_classes)
        self._set_fields(fields)

    def __init_subclass__(cls) -> None:
        # Inherit the constructor, where a dataclass would get one that checks nothing.
        cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__()
        register(cls)

    @property
    def dimension(self) -> int:
        """n, the number of features."""
        raise NotImplementedError

    @property
    def latent_dimension(self) -> int | None:
        """d, how many standard normals `transform` takes; None if there is no such function."""
        return None

    def transform(self, normals: Array) -> Array:
        """Signals (K, n) from standard normals (K, d): row k is a draw from component k."""
        raise NotImplementedError(f"{type(self).__name__} needs transform or sample_components")

    def decoder(self) -> Partial:
        """`transform` as a pytree. Override it to do costly preparation only once."""
        return Partial(type(self).transform, self)

    def sample_components(self, key: Array, components: Array) -> Array:
        """One signal from each of the given components, (len(components), n)."""
        decode, shape = self.decoder(), (len(self.weights), self.latent_dimension or 0)
        latents = jax.random.normal(key, (len(components), shape[1]), common_dtype(self))

        def draw(row: tuple[Array, Array]) -> Array:
            return decode(jnp.broadcast_to(row[1], shape))[row[0]]

        return map_rows(draw, (components, latents), shape[0] * self.dimension, None)

    def sample_each(self, key: Array, draws: int, common: bool = False) -> Array:
        """Signals from every component, (K, draws, n). With `common`, they share random numbers."""
        count = len(self.weights)
        if common:
            return jax.vmap(lambda k: self.sample_components(key, jnp.full(draws, k)))(
                jnp.arange(count)
            )
        x = self.sample_components(key, jnp.repeat(jnp.arange(count), draws))
        return x.reshape(count, draws, -1)

    def reparameterized_draws(self, key: Array, draws: int) -> Array:
        """`sample_each`, through `transform` if there is one, which every parameter reaches."""
        if self.latent_dimension is None:
            return self.sample_each(key, draws)
        shape = draws, len(self.weights), self.latent_dimension
        return jax.vmap(self.decoder(), out_axes=1)(normals(key, shape, self.weights.dtype))

    def unseen_covariance(self) -> Array | None:
        """Zeros, whose derivative is what `transform` misses of the covariance of log X."""
        return None

    def missed_slope(self) -> Array:
        """Zero, with a slope of NaN in any covariance whose own slope `transform` would miss."""
        return jnp.zeros((), self.weights.dtype)

    def as_gaussians(self) -> Any:
        """The same law as a `GaussianMixture`, or None."""
        return None

    def as_numpyro(self) -> Any:
        """The law of X as a numpyro distribution, for `to_numpyro`."""
        raise ValueError(f"a {type(self).__name__} has no numpyro form")

    def map(self, matrix: ArrayLike | Callable[[Array], Array]) -> "Prior":
        """The prior of HX for a `matrix` H with n columns, or of f(X) for a function of one signal.

        It keeps the classes, and is differentiable in H and in any array that f reads.
        """
        from bregmi.priors.mapped import MappedPrior

        return MappedPrior(self.weights, self.given_labels, self.num_classes, self, matrix)

    def guarded(self, share: ArrayLike = 1.0) -> Self:
        """The law that designs ascend on: this one, widened by `share` of any fitted `guard`."""
        return self

    def held(self, hold: Callable[[Any], Any]) -> Self:
        """A copy with `hold` applied to the parameters that draws are not differentiable in."""
        if self.latent_dimension is not None:
            return self
        return unchecked_replace(hold(unchecked_replace(self, weights=None)), weights=self.weights)

    @property
    def given_labels(self) -> Array | None:
        """`labels`, or None where each component is its own class."""
        return vars(self)["labels"]

    @property
    def log_weights(self) -> Array:
        """Of the normalised weights; NaN if the prior is not valid."""
        return jnp.log(self.weights / self.weights.sum()) + jnp.where(self.is_valid(), 0, jnp.nan)

    @property
    def class_weights(self) -> Array:
        return self.sum_by_class(self.weights)

    @compiled()
    def sum_by_class(self, values: Array) -> Array:
        """Sum (K, ...) over the components of each class."""
        if self.given_labels is None:
            return values
        return jax.ops.segment_sum(values, self.labels, self.num_classes)

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Independent signals, (num_samples, n), and their classes."""
        key, count = checks.as_key(key), checks.as_count("num_samples", num_samples)
        return with_padded_count(lambda size: _sample(key, self, size), count)

    def is_valid(self) -> Array:
        """Whether weights and labels are usable; this is the check that works under `jit`."""
        valid = (self.weights >= 0).all()
        valid &= jnp.abs(self.weights.sum() - 1) <= 2 * checks.WEIGHT_SUM_TOLERANCE
        if self.given_labels is not None:
            valid &= ((self.labels >= 0) & (self.labels < self.num_classes)).all()
        return valid

    def _set_components(self, weights: Any, labels: Any, num_classes: int | None) -> None:
        weights = checks.as_array("weights", weights, real=True)
        checks.check_weights("weights", weights)
        if labels is None:
            num_classes = len(weights)
        else:
            labels, num_classes = _as_labels(labels, len(weights), num_classes)
        self._set(weights=weights, labels=labels, num_classes=num_classes)


def with_guards(tree: T, share: ArrayLike = 1.0) -> T:
    """`tree` with every prior in it `guarded`, such as a channel's input noise."""

    def is_prior(node: Any) -> bool:
        return isinstance(node, Prior)

    return jax.tree.map(lambda x: x.guarded(share) if is_prior(x) else x, tree, is_leaf=is_prior)


def _labels(prior: Prior) -> Array:
    return jnp.arange(prior.num_classes) if prior.given_labels is None else prior.given_labels


# Default labels are no leaf, so such a prior is all floats and compiles to the cheaper rules.
# The property comes after the class body, where it would have become the field's default.
Prior.labels = property(_labels)  # type: ignore[assignment, misc]


def _as_labels(labels: Any, count: int, num_classes: int | None) -> tuple[Array, int]:
    if num_classes is not None:
        num_classes = checks.as_count("num_classes", num_classes, high=MAX_CLASSES)
    if checks.is_traced(labels):
        labels = jnp.asarray(labels)
        checks.check_shape("labels", labels, (count,))
        if num_classes is None:
            raise ValueError("labels are traced, so give num_classes as a Python integer")
        return labels.astype(jnp.int32), num_classes
    labels = np.asarray(labels)
    checks.check_shape("labels", labels, (count,))
    limit = num_classes or MAX_CLASSES
    if labels.dtype.kind not in "biuf" or not np.all(
        (labels >= 0) & (labels < limit) & (labels == np.floor(labels))
    ):
        raise ValueError(f"labels must be whole numbers from 0 to {limit - 1}")
    with jax.ensure_compile_time_eval():
        return jax.device_put(labels.astype(np.int32)), num_classes or int(labels.max()) + 1


@compiled("num_samples")
def _sample(key: Array, prior: Prior, num_samples: int) -> tuple[Array, Array]:
    component_key, signal_key = jax.random.split(key)
    u = uniforms(component_key, (num_samples,), prior.weights.dtype)
    components = categorical_quantile(u, jnp.cumsum(prior.weights))
    return prior.sample_components(signal_key, components), prior.labels[components]
