"""Objects as JSON that refers to numbered arrays, and back.

None, booleans, integers, finite floats and strings are themselves; all else is `[tag, payload]`.
"""

import math
from typing import Any

import jax
import numpy as np

from bregmi.channels import Channel
from bregmi.core.functions import TracedFunction
from bregmi.core.pytree import UserFunction
from bregmi.priors import Prior
from bregmi.storage.archive import ARRAY_KINDS
from bregmi.storage.kinds import kind_named, name_of

MAX_DEPTH = 64
_PLAIN = (type(None), bool, int, float, str)


def encode(value: Any, arrays: list[np.ndarray], where: str = "obj", depth: int = 0) -> Any:
    """The JSON for `value`, whose arrays are appended to `arrays`."""
    _check_depth(depth)
    cls = type(value)

    def child(item: Any, step: str) -> Any:
        return encode(item, arrays, where + step, depth + 1)

    def keep(array: Any) -> int:
        if array.dtype.kind not in ARRAY_KINDS:
            raise ValueError(f"{where} has dtype {array.dtype}, which files cannot hold")
        arrays.append(np.asarray(array))
        return len(arrays) - 1

    if cls is complex or (cls is float and not math.isfinite(value)):
        return [cls.__name__, repr(value)]
    if cls in _PLAIN:
        return value
    if cls in (list, tuple):
        return [cls.__name__, [child(item, f"[{i}]") for i, item in enumerate(value)]]
    if cls is dict:
        return ["dict", [[child(k, " key"), child(v, f"[{k!r}]")] for k, v in value.items()]]
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{where} is traced; save outside jit, grad and vmap")
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return ["key", [str(jax.random.key_impl(value)), keep(jax.random.key_data(value))]]
    if isinstance(value, jax.Array):
        return ["jax", keep(value)]
    if isinstance(value, np.generic):
        return ["scalar", keep(value)]
    if cls is np.ndarray and value.dtype == object and value.ndim == 1:  # such as class names
        return ["objects", child(list(value), "")]
    if cls in (np.ndarray, np.memmap):
        return ["numpy", keep(value)]
    if (name := name_of(cls)) is not None:
        fields = kind_named(name).fields(value)
        return [name, {key: child(item, f".{key}") for key, item in fields.items()}]
    raise ValueError(_refusal(value, where))


def _refusal(value: Any, where: str) -> str:
    what, advice = f"is of type {type(value).__name__}", ""
    if isinstance(value, UserFunction | TracedFunction | jax.tree_util.Partial):
        what = "is a function"
    elif isinstance(value, Channel | Prior):
        advice = ". A channel or prior of your own can be saved once its class sets saved_as"
    return (
        f"{where} {what}, which files cannot hold, as they hold no code. "
        f"Save its arrays in a dict, and build it again after loading{advice}"
    )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested past the limit of {MAX_DEPTH} levels")


class Decoder:
    """The inverse of `encode`. Every class is built through its checks."""

    def __init__(self, arrays: list[np.ndarray], allow_rounding: bool) -> None:
        self.unused, self.allow_rounding = dict(enumerate(arrays)), allow_rounding

    def decode(self, content: Any) -> Any:
        try:
            value = self._decode(content, 0, False)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"its content is malformed ({error!r})") from None
        if self.unused:
            raise ValueError("it holds arrays that its manifest does not describe")
        return value

    def _decode(self, node: Any, depth: int, in_model: bool) -> Any:
        _check_depth(depth)

        def child(item: Any) -> Any:
            return self._decode(item, depth + 1, in_model)

        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["float", str(text)]:
                return float(text)
            case ["complex", str(text)]:
                return complex(text)
            case ["list", list(items)]:
                return list(map(child, items))
            case ["tuple", list(items)]:
                return tuple(map(child, items))
            case ["dict", list(pairs)]:
                return {child(key): child(item) for key, item in pairs}
            case ["objects", items]:
                return np.fromiter(child(items), object)
            case ["key", [str(impl), int(index)]]:
                return jax.random.wrap_key_data(self._on_device(self.unused.pop(index)), impl=impl)
            case ["jax" | "numpy" | "scalar" as tag, int(index)]:
                array = self.unused.pop(index)
                if tag == "jax" or in_model:
                    return self._on_device(array)
                return array[()] if tag == "scalar" else array
            case [str(name), dict(fields)]:
                return self._build(name, fields, depth, in_model)
        raise ValueError("its content is malformed")

    def _build(self, name: str, fields: dict[str, Any], depth: int, in_model: bool) -> Any:
        kind = kind_named(name)
        in_model |= kind.is_model
        values = {key: self._decode(item, depth + 1, in_model) for key, item in fields.items()}
        try:
            return kind.build(**values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"its {name} is not valid: {error}") from None

    def _on_device(self, array: np.ndarray) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype, copy=False)
        if dtype.itemsize < array.itemsize and not np.array_equal(narrow, array, equal_nan=True):
            advice = 'call jax.config.update("jax_enable_x64", True) first'
            if dtype.kind in "iu" or np.any(np.isinf(narrow) != np.isinf(array)):
                raise ValueError(f"it holds {array.dtype} values too large for {dtype}; {advice}")
            if not self.allow_rounding:
                raise ValueError(
                    f"it holds {array.dtype} values that JAX would round to {dtype}; {advice}, "
                    "or load with allow_rounding=True"
                )
        return jax.device_put(narrow)
