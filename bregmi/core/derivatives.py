"""Registration of closed-form gradients with JAX."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bregmi.core.settings import precise

T = TypeVar("T")
Rule = Callable[[Any, Any, Any], tuple[Array, Any]]

SECOND_ORDER = (
    "information has closed-form first derivatives only; differentiating its Monte Carlo gradient "
    "would give a wrong second derivative"
)


def no_derivative(tree: T, reason: str) -> T:
    """`tree` unchanged; differentiating it raises NotImplementedError instead of giving zero."""
    return jax.tree.map(lambda x: _refuse.bind(x, reason=reason) if _is_float(x) else x, tree)


def _raise(primals: Any, tangents: Any, reason: str) -> Any:
    raise NotImplementedError(reason)


# A primitive, because differentiating a `scan` drops the rule of an identity `custom_jvp`.
_refuse = Primitive("no_derivative")
_refuse.def_impl(lambda value, reason: value)
_refuse.def_abstract_eval(lambda value, reason: value)
mlir.register_lowering(_refuse, lambda _context, value, reason: [value])
batching.defvectorized(_refuse)
ad.primitive_jvps[_refuse] = _raise


def _is_float(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.inexact)


def closed_form(evaluate: Callable[[Any, Any, Any], tuple[Array, Any, Any]]) -> Rule:
    """Register `evaluate(model, constants, options) -> (value, diagnostics, gradient)`.

    The result maps the same arguments to `(value, diagnostics)`, and its derivative in `model` is
    `gradient`. `constants` holds keys, labels and draws, and `options` is static. Whatever part
    of the gradient a caller does not use is compiled away. Where `model` has a leaf that is not
    floating-point, `gradient` has None.
    """

    @functools.partial(jax.jit, static_argnums=2)
    @precise
    def of_floats(floats: Any, others: Any, options: Any) -> tuple[Array, Any, Any]:
        return evaluate(eqx.combine(floats, others[0]), others[1], options)

    @functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
    def rule(model: Any, constants: Any, options: Any) -> tuple[Array, Any]:
        return of_floats(model, constants, options)[:2]

    def forward(model: Any, constants: Any, options: Any) -> tuple[Any, Any]:
        value, diagnostics, gradient = of_floats(model, constants, options)
        return (value, diagnostics), gradient

    @precise
    def backward(_options: Any, gradient: Any, cotangents: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda leaf: cotangents[0] * leaf, gradient), None

    rule.defvjp(forward, backward)
    differentiable = _with_forward_mode(rule)

    def call(model: Any, constants: Any, options: Any) -> tuple[Array, Any]:
        floats, others = eqx.partition(model, _is_float)
        return differentiable(floats, (others, constants), options)

    return call


@jax.custom_jvp
def with_slope(array: Array, slope: Array) -> Array:
    """Zero, whose derivative in each entry of `array` is the scalar `slope`."""
    return jnp.zeros((), array.dtype)


with_slope.defjvps(lambda tangent, _value, _array, slope: (slope * tangent).sum(), None)


@jax.custom_jvp
def with_surrogate(value: Array, surrogate: Array) -> Array:
    """`value`, whose first derivative also has that of `surrogate`, and whose second is refused."""
    return value


@with_surrogate.defjvp
def _with_surrogate_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The tangent reads both, so that the refusal is not dropped as dead code.
    one = jnp.where(sum(no_derivative(primals, SECOND_ORDER)) > 0, 1, 1)
    return primals[0], (one * (tangents[0] + tangents[1])).astype(primals[0].dtype)


def _with_forward_mode(rule: Rule) -> Rule:
    """Give a scalar custom VJP a tangent: its gradient dotted with the model's tangent."""

    @functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
    def wrapped(model: Any, constants: Any, options: Any) -> tuple[Array, Any]:
        return rule(model, constants, options)

    @precise
    def jvp(options: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
        model, constants = no_derivative(primals, SECOND_ORDER)
        if hasattr(options, "for_tangents"):  # a rule may skip the slopes that nobody needs
            is_needed = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents[0])
            options = options.for_tangents(is_needed)
        outputs, gradient = jax.value_and_grad(rule, has_aux=True)(model, constants, options)
        value, diagnostics = outputs
        pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangents[0]), strict=True)
        terms = [(g * t).sum().real for g, t in pairs if not isinstance(t, SymbolicZero)]
        tangent = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)
        return outputs, (tangent, jax.tree.map(_zero_tangent, diagnostics))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _zero_tangent(leaf: Array) -> Any:
    return jnp.zeros_like(leaf) if _is_float(leaf) else np.zeros(leaf.shape, jax.dtypes.float0)
