"""What every channel answers: the means of a signal, its noise model and its constraint."""

from collections.abc import Callable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.functions import apply_map, traced_map
from bregmi.core.numerics import common_dtype, compiled
from bregmi.core.padding import with_padded_rows
from bregmi.core.pytree import Pytree, as_argument, static, unchecked_replace
from bregmi.core.sampling import uniforms
from bregmi.core.saved_classes import register
from bregmi.noise import LikelihoodNoise, NoiseModel
from bregmi.priors import Prior

MAX_ROWS = 4096


class StandardForm(Pytree):
    """A channel as estimators see it: `standardize(y)` has the law `noise` about `means(x)`.

    Attributes:
        response: from signals (..., n) to their part of the means. It is kept apart from the
            `baseline`, as adding the two would round a faint signal away.
        origin, scale: y is standardised as `scale` (y − `origin`); `scale` may be a matrix.
    """

    response: Callable[[Array], Array]
    baseline: Array
    noise: NoiseModel
    origin: Array | float = 0.0
    scale: Array | float = 1.0
    log_jacobian: Array | float = 0.0
    is_linear: bool = static(default=False)

    def means(self, x: Array) -> Array:
        return self.response(x) + self.baseline

    def standardize(self, y: Array) -> Array:
        centred = y - self.origin
        return self.scale @ centred if jnp.ndim(self.scale) == 2 else self.scale * centred

    def log_constant(self, standard_y: Array) -> Array:
        """log p(y | x) less the noise model's `log_likelihood`."""
        return self.noise.log_constant(standard_y) + self.log_jacobian


class Channel(Pytree):
    """m noisy measurements of a signal with n features.

    A subclass declares its arrays as annotated fields and defines `likelihood`. It may also
    override `means`, set `nonnegative`, and set `saved_as` to a name, under which files then hold
    its fields.

    Attributes:
        phi: the measurement matrix Φ, (m, n), or a function from one signal to its m values.
        nonnegative: whether a design must keep Φ ≥ 0, as for filters of light.
        input_noise: the law of a nuisance that is added to the signal, or None.
    """

    phi: Any

    nonnegative = False
    # A channel that promises one of these laws, about `means`, gets that law's exact rules.
    has_gaussian_noise = has_poisson_noise = False
    has_photon_noise = False  # shot noise on Φx + `dark_current`, with any read noise and well
    input_noise = cast(Any, None)  # not annotated, which would make it a field

    def __init__(self, phi: ArrayLike | Callable[[Array], Array], **fields: Any) -> None:
        """Check `phi`, and store a subclass's `fields` as JAX arrays."""
        self._set_phi(phi, real=True)
        self._set_fields(fields)

    def __init_subclass__(cls) -> None:
        # Inherit the constructor, where a dataclass would get one that checks nothing.
        cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__()
        register(cls)

    def apply(self, x: Array) -> Array:
        """Φx, (..., m), for signals `x` (..., n)."""
        return apply_map(self.phi, x)

    def means(self, x: Array) -> Array:
        """What the likelihood depends on, (..., m), for signals `x` (..., n)."""
        return self.apply(x)

    def likelihood(self, means: Array) -> Any:
        """The numpyro distribution of the m independent measurements of one signal."""
        raise NotImplementedError(f"{type(self).__name__} must define likelihood(means)")

    def noise_model(self) -> NoiseModel:
        return LikelihoodNoise(Partial(type(self).likelihood, self))

    @property
    def is_linear(self) -> bool:
        """Whether the means are a matrix times the signal, plus a constant."""
        return not callable(self.phi) and not self._overrides(Channel, "apply", "means")

    def standard_form(self, signed: bool = False) -> StandardForm:
        """With `signed`, a channel of light takes a negative Φx as darkness; see `Prior`."""
        response = Partial(type(self).means, self)
        zero = jnp.zeros((), jnp.finfo(self.phi.dtype).dtype)
        if signed and self.nonnegative and not self._overrides(Channel, "means"):
            return StandardForm(Partial(at_least, zero, response), zero, self.noise_model())
        return StandardForm(response, zero, self.noise_model(), is_linear=self.is_linear)

    def sample(self, key: Array, x: ArrayLike) -> Array:
        """Simulate measurements (..., m) of the signals `x` (..., n), with independent noise."""
        x = checks.as_array("x", x)
        checks.check_shape(
            "x", x, (*x.shape[:-1], None if callable(self.phi) else self.phi.shape[1])
        )
        channel = self.traced_for(x.shape[-1], x.dtype)
        y = with_padded_rows(lambda rows: _measure(checks.as_key(key), channel, rows), x)
        raise_if_nan(y, channel)
        return y

    def measure(self, key: Array, x: Array, signed: bool = False) -> Array:
        """`sample` for rows (count, n), without checks."""
        form = self.standard_form(signed)
        means = form.means(x)
        u = uniforms(key, (len(x), form.noise.uniforms_per_row * means.shape[1]), means.dtype)
        y = form.noise.draw(u, means) / form.scale + form.origin
        return jnp.where(form.noise.is_valid(means), y, jnp.nan)

    def measure_with_nuisance(
        self, key: Array, x: Array, signed: bool = False
    ) -> tuple[Array, Array | None, Array | None]:
        """`measure`, with any nuisance that was drawn and its classes."""
        return self.measure(key, x, signed), None, None

    def as_measurements(self, y: ArrayLike) -> Array:
        """`y` as an array (..., m) that this channel could have produced."""
        y = checks.as_array("y", y, like=self.phi, real=True)
        checks.check_shape("y", y, (*y.shape[:-1], len(self.phi)))
        return y

    def check_possible(self, y: Array) -> None:
        """Raise if it is plain that no signal could give the measurements `y` (m,)."""

    def blank(self, rows: int, dtype: Any) -> "Channel | None":
        """Rows of zeros that read 0, of `dtype`, with likelihood 1; None if there are no such rows.

        An `Experiment` writes its rounds over them with `with_rows`, so that together they keep
        this channel's exact rules. Otherwise it keeps each round as a channel of its own.
        """
        return None

    def with_rows(self, start: Array, rows: "Channel") -> Self:
        """This `blank` channel, with those `rows` and their settings from row `start` on."""
        raise NotImplementedError

    def padded(self, rows: int, dtype: Any) -> "Channel":
        """This channel, with `blank` rows up to `rows` in all."""
        blank = self.blank(rows, dtype)
        assert blank is not None
        return blank.with_rows(jnp.int32(0), self)

    def bregman_generator(self) -> Callable[[Array], Array]:
        raise ValueError("the Bregman generator needs a linear Poisson or Gaussian channel")

    def explain_nan(self) -> str:
        """Why a problem whose parts passed their checks can give NaN."""
        return (
            "the likelihood is not valid for every signal of the prior: its parameters must be "
            "finite and in range, and measurements within its support. Counts past about 40,000 "
            "need float64, unless they are Poisson, binomial or negative binomial"
        )

    def traced_for(self, n: int, dtype: Any) -> Self:
        """This channel with its functions traced for signals of `n` features."""
        if not callable(self.phi):
            return self
        phi = traced_map("phi", self.phi, n, dtype)
        checks.as_count("the number of rows of phi", len(phi), high=MAX_ROWS)
        return unchecked_replace(self, phi=phi)

    def _set_phi(self, phi: Any, real: bool) -> None:
        if callable(phi):
            self._set(phi=as_function(phi))
            return
        phi = checks.as_array("phi", phi, real=real)
        checks.check_shape("phi", phi, (None, None))
        checks.as_count("the number of rows of phi", len(phi), high=MAX_ROWS)
        if self.nonnegative:
            checks.check_nonnegative("phi of a Poisson channel, or of any other of light,", phi)
        self._set(phi=phi)

    def _per_row(self, name: str, value: Any, real: bool = True) -> Array:
        """A setting that is a scalar, or has an entry for each row."""
        is_matrix = not callable(self.phi)
        value = checks.as_array(name, value, like=self.phi if is_matrix else None, real=real)
        checks.check_shape(name, value, (), (len(self.phi) if is_matrix else None,))
        return value

    def _with_blocks(self, start: Array, **blocks: Array) -> Self:
        """A copy with each block written over a field, from the row `start`."""

        def put(field: Array, block: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(field, block.astype(field.dtype), start, 0)

        return unchecked_replace(self, **{k: put(vars(self)[k], v) for k, v in blocks.items()})

    def _check_rows(self, *names: str) -> None:
        """Settings for each row must suit a function Φ, whose length is known only once traced."""
        for name in names:
            if (value := getattr(self, name)) is not None:
                checks.check_shape(name, value, (len(self.phi),) * value.ndim)

    def _overrides(self, base: type, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(base, name) for name in methods)


def at_least(least: Array, response: Callable[[Array], Array], x: Array) -> Array:
    return jnp.maximum(response(x), least)


def as_function(function: Callable) -> Callable:
    """`function` as a pytree. The arrays of a `Partial` stay leaves."""
    return function if isinstance(function, Partial) else as_argument(function)


@compiled()
def _measure(key: Array, channel: Channel, x: Array) -> Array:
    return channel.measure(key, x)


def check_problem(channel: Channel, prior: Prior) -> Channel:
    """Raise unless `channel` can measure signals from `prior`; return it, ready to do so."""
    if not isinstance(channel, Channel):
        raise ValueError(f"channel must be a bregmi channel, not {type(channel).__name__}")
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a bregmi prior, not {type(prior).__name__}")
    if prior.weights.ndim != 1 or not (callable(channel.phi) or channel.phi.ndim == 2):
        raise ValueError("channel and prior must not be batched; map over them with jax.vmap")
    if not callable(channel.phi) and channel.phi.shape[1] != prior.dimension:
        raise ValueError(
            f"phi has {channel.phi.shape[1]} columns, but the prior has {prior.dimension} features"
        )
    return channel.traced_for(prior.dimension, common_dtype(channel, prior))


def raise_if_nan(result: Array, channel: Channel) -> None:
    """If a concrete `result` is NaN, say why."""
    numbers = checks.concrete(result)
    if numbers is not None and (numbers != numbers).any():
        raise ValueError(channel.explain_nan())
