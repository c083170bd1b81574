"""Users' functions as pytrees, so that the arrays they read can be differentiated."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from bregmi.core.fingerprint import Fingerprint, with_constants_as_inputs
from bregmi.core.pytree import Pytree, static
from bregmi.core.settings import precise


class _Trace:
    """A jaxpr that equals any other for the same computation, so both share a compiled program."""

    def __init__(self, jaxpr: Jaxpr, result: Any, examples: list[Any]) -> None:
        self.jaxpr, self.structure = jaxpr, jax.tree.structure(result)
        # A fingerprint leaves out custom derivative rules, so their effect is traced instead.
        has_rules = any(name.startswith("custom_") for name in _primitives(jaxpr))
        whole = jax.make_jaxpr(self._with_tangents)(*examples).jaxpr if has_rules else jaxpr
        self._identity = Fingerprint(whole, differentiable=False), self.structure

    def __call__(self, *inputs: Any) -> list[Array]:
        cast = (
            value if value.dtype == variable.aval.dtype else value.astype(variable.aval.dtype)  # type: ignore[attr-defined]
            for value, variable in zip(map(jnp.asarray, inputs), self.jaxpr.invars, strict=True)
        )
        return jax.core.eval_jaxpr(self.jaxpr, [], *cast)

    def _with_tangents(self, *inputs: Any) -> Any:
        return jax.jvp(lambda x: self(*inputs[:-1], x), inputs[-1:], inputs[-1:])

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Trace) and self._identity == other._identity


def _primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)


class TracedFunction(Pytree):
    """A function of one vector, whose leaves are the arrays that it reads from its closure.

    Like a matrix, it has a `shape`: the length of its value, and that of its argument.
    """

    constants: list[Array]
    trace: _Trace = static()
    shape: tuple[int, int] = static()
    dtype: Any = static()

    @classmethod
    def of(cls, function: Callable[[Array], Any], size: int, dtype: Any) -> "TracedFunction":
        if isinstance(function, TracedFunction) and function.shape[1] == size:
            return function
        x = jax.ShapeDtypeStruct((size,), dtype)
        closed, result = jax.make_jaxpr(lambda x: function(x), return_shape=True)(x)
        constants = list(map(jnp.asarray, closed.consts))
        trace = _Trace(with_constants_as_inputs(closed), result, [*constants, x])
        return cls(constants, trace, (getattr(result, "size", size), size), x.dtype)

    def __call__(self, x: Array) -> Any:
        return jax.tree.unflatten(self.trace.structure, self.trace(*self.constants, x))

    def __len__(self) -> int:
        return self.shape[0]


def traced_map(name: str, function: Callable[[Array], Any], n: int, dtype: Any) -> TracedFunction:
    """`function`, which must take one real signal of `n` features to a real vector."""
    x = jax.ShapeDtypeStruct((n,), dtype)
    try:
        traced = TracedFunction.of(function, n, dtype)
    except (TypeError, IndexError) as error:
        raise ValueError(f"{name} must be a JAX function of {n} features: {error}") from error
    value = jax.eval_shape(lambda x: traced(x), x)
    if getattr(value, "ndim", None) != 1 or value.dtype.kind == "c" or x.dtype.kind == "c":
        raise ValueError(f"{name} must take a real signal to a real vector, but gives {value}")
    return traced


@precise
def apply_map(mapping: Any, x: Array) -> Array:
    """A matrix, or a function of one signal, applied to the signals `x` (..., n)."""
    if not callable(mapping):
        return x @ mapping.T
    values = jax.vmap(mapping)(x.reshape(-1, x.shape[-1]))
    return values.reshape(*x.shape[:-1], -1).astype(jnp.result_type(values, x))
