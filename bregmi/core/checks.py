"""Conversion and checking of users' arguments: shapes always, values when they are concrete."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.settings import precise, with_automatic_axes

# Loose enough for weights typed with four decimals; they are renormalised before use.
WEIGHT_SUM_TOLERANCE = 2e-3
# How far below zero an eigenvalue of a correlation matrix may be rounded.
DEFINITENESS_TOLERANCE = 1e-4
_THREEFRY = "threefry2x32"


def concrete(value: Any) -> np.ndarray | None:
    """The numbers in `value`, or None under `jit` and `vmap`. Eager `grad` still has them."""
    if isinstance(value, jax.core.Tracer):
        value = value.to_concrete_value()
    return None if value is None else np.asarray(value)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def are_concrete(tree: Any) -> bool:
    """Whether what is computed from `tree` here will have numbers, as under an eager `grad`."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    # Under `jit`, even an operation on constants is traced.
    leaves = [*tracers, jnp.logical_not(False)]
    return all(
        not isinstance(x, jax.core.Tracer) or x.to_concrete_value() is not None for x in leaves
    )


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], rule: str) -> None:
    """Raise "`name` must `rule`" if `value` is concrete and `holds` is false anywhere."""
    numbers = concrete(value)
    if numbers is not None and not np.all(holds(numbers)):
        raise ValueError(f"{name} must {rule}")


def require_true(flags: Any, message: str) -> None:
    """Raise `message` if `flags` is concrete and any is false."""
    if (values := concrete(flags)) is not None and not values.all():
        raise ValueError(message)


@precise
def as_array(name: str, value: Any, like: Array | None = None, real: bool = False) -> Array:
    """`value` as a finite floating-point array. Python scalars take the precision of `like`."""
    if like is not None and type(value) in (int, float):
        value = np.asarray(value, jnp.finfo(like.dtype).dtype)
    if hasattr(value, "toarray"):
        value = value.toarray()
    try:
        array = jnp.asarray(value) if is_traced(value) else _host_array(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if real and jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, but it is complex")
    floating = jnp.issubdtype(array.dtype, jnp.inexact)
    wanted = jnp.promote_types(array.dtype, np.float32) if floating else np.float64
    dtype = jax.dtypes.canonicalize_dtype(wanted)
    with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
        array = array if array.dtype == dtype else array.astype(dtype)
        require(name, array, np.isfinite, f"be finite in {dtype}, but it holds NaN or infinity")
        return with_automatic_axes(array) if isinstance(array, jax.Array) else jax.device_put(array)


def is_numbers(node: Any) -> bool:
    """Whether `node` is a list, or nested lists, of plain numbers."""
    if not isinstance(node, list) or not node:
        return False
    return all(type(item) in (int, float, complex) or is_numbers(item) for item in node)


def as_arrays(name: str, tree: Any) -> Any:
    """`as_array` on each array of a pytree, where a list of plain numbers is one array."""
    return jax.tree.map(lambda leaf: as_array(name, leaf), tree, is_leaf=is_numbers)


def _host_array(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if value is None:
        raise TypeError("got None")
    array = np.array(value)  # a copy: JAX may share the buffer, which the user could then edit
    return array if array.dtype.kind in "biufc" else array.astype(float)


def check_shape(name: str, array: Any, *allowed: tuple[int | None, ...]) -> None:
    """Raise unless `array` has one of the `allowed` shapes; None stands for any size above 0."""
    for shape in allowed:
        if array.size and len(shape) == array.ndim:
            sizes = zip(shape, array.shape, strict=True)
            if all(wanted is None or wanted == found for wanted, found in sizes):
                return
    wanted = " or ".join(str(shape).replace("None", "any") for shape in allowed)
    raise ValueError(f"{name} must have shape {wanted} and not be empty, but has {array.shape}")


def check_nonnegative(name: str, array: Any) -> None:
    require(name, array, lambda values: values.real >= 0, "not be negative")


def check_weights(name: str, weights: Array) -> None:
    check_shape(name, weights, (None,))
    check_nonnegative(name, weights)
    values = concrete(weights)
    if values is not None and abs((total := values.sum(dtype=float)) - 1) > WEIGHT_SUM_TOLERANCE:
        raise ValueError(f"{name} must sum to 1, but they sum to {total:.6g}")


def check_covariances(name: str, covs: Array) -> None:
    """Raise unless each trailing square matrix is Hermitian and positive semidefinite."""
    values = concrete(covs)
    if values is None:
        return
    for matrix in values.reshape(-1, *values.shape[-2:]):
        variances = np.abs(np.diagonal(matrix)).astype(float)
        scale = np.sqrt(np.maximum(variances, 1e-12 * variances.max() + 1e-300))
        correlation = matrix / scale / scale[:, None]
        if np.abs(correlation - correlation.conj().T).max() > DEFINITENESS_TOLERANCE:
            raise ValueError(f"{name} must be symmetric (Hermitian, if complex)")
        try:
            np.linalg.cholesky(correlation + DEFINITENESS_TOLERANCE * np.eye(len(matrix)))
        except np.linalg.LinAlgError:
            raise ValueError(f"{name} must be positive semidefinite, but is indefinite") from None


def as_count(name: str, value: Any, low: int = 1, high: int = 2**27) -> int:
    """`value` as a Python integer within `low` and `high`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a Python integer, but it is {value!r}") from None
    if not low <= count <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, but it is {count:,}")
    return count


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_key(key: Any) -> Array:
    """A typed Threefry key, from any JAX key. Other generators lack samplers and ignore `vmap`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key if jax.random.key_impl(key) == _THREEFRY else as_key(jax.random.key_data(key))
    if dtype == np.uint32 and shape in ((2,), (4,)):
        first = jax.random.wrap_key_data(key[:2], impl=_THREEFRY)
        return functools.reduce(jax.random.fold_in, key[2:], first)
    raise ValueError("key must be one JAX random key, such as jax.random.key(0); it comes first")


def host_seed(key: Array) -> int:
    """A seed for NumPy and scikit-learn that depends on all of `key`."""
    words = np.asarray(jax.random.key_data(as_key(key))).tolist()
    return int(np.random.SeedSequence(words).generate_state(1)[0])
