"""Telling whether two traces are the same computation."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# Custom derivative rules are new objects in every trace, and do nothing unless differentiated.
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
}


def with_constants_as_inputs(closed: ClosedJaxpr) -> Jaxpr:
    """It takes `closed.consts` first, and holds none of them, so it can be kept in a cache."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


class Fingerprint:
    """Equal for two jaxprs only if they compute the same outputs from the same inputs.

    With `differentiable`, their derivatives are the same too.
    """

    def __init__(self, jaxpr: Jaxpr, differentiable: bool) -> None:
        numbers: dict[Any, int] = {}

        def define(variable: Any) -> Hashable:
            numbers[variable] = len(numbers)
            return variable.aval

        def use(atom: Any) -> Hashable:
            return (atom.aval, _content(atom.val)) if isinstance(atom, Literal) else numbers[atom]

        parts: list[Hashable] = [tuple(map(define, [*jaxpr.constvars, *jaxpr.invars]))]
        for equation in jaxpr.eqns:
            ignored = () if differentiable else _RULES.get(equation.primitive.name, ())
            params = tuple(
                (name, _parameter(value, differentiable))
                for name, value in equation.params.items()
                if name not in ignored
            )
            inputs = tuple(map(use, equation.invars))
            parts.append((equation.primitive, params, inputs, tuple(map(define, equation.outvars))))
        self._parts = (*parts, tuple(map(use, jaxpr.outvars)))
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


# Most of a trace is calls of compiled functions, whose jaxprs JAX keeps and reuses.
_KNOWN: dict[bool, Any] = {flag: weakref.WeakKeyDictionary() for flag in (False, True)}


def _parameter(value: Any, differentiable: bool) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        # Newer JAX has one class for both, which is its own `jaxpr`.
        jaxpr: Any = getattr(value, "jaxpr", value)
        known = _KNOWN[differentiable]
        if jaxpr not in known:
            known[jaxpr] = Fingerprint(jaxpr, differentiable)
        return known[jaxpr], tuple(map(_content, getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, differentiable) for item in value)
    return value if isinstance(value, Hashable) else object()


def _content(constant: Any) -> Hashable:
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(
        constant.dtype, jax.dtypes.prng_key
    ):
        with jax.core.eval_context():
            return constant.dtype, _content(jax.random.key_data(constant))
    try:
        array = np.asarray(constant)
    except (TypeError, RuntimeError):  # traced, or on another host: equal to nothing else
        return object()
    if array.dtype == object:
        return object()
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
