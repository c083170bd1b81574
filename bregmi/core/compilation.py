"""Compiling with a bounded number of programs, none of them stale.

`jax.jit` keeps a program for every shape and every function that it has seen. Each holds memory
and memory mappings, and Linux ends a process at 65,530 mappings. Here each signature has a `jit`
of its own, and dropping the least recently used one frees its program.
"""

import collections
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from bregmi.core.fingerprint import Fingerprint, with_constants_as_inputs
from bregmi.core.interrupts import deferred_interrupt
from bregmi.core.pytree import UserFunction

T = TypeVar("T")

# This compiles a fifth sooner, and the code runs as fast.
_QUICK_CPU_COMPILER = {"xla_backend_optimization_level": 1}
with jax.core.eval_context():  # the import may itself be under a transformation
    _UNTRANSFORMED = get_opaque_trace_state()


class _Cache:
    """The most recently used values."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.RLock()
        self._values: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        value = make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value


# Larger caches let a loop revisit more shapes without compiling, and hold more memory. A design
# is three programs, 13 MB and 370 mappings, so full caches stay well within Linux's limit.
_PROGRAMS, _INNER_PROGRAMS = _Cache(64), _Cache(64)
# A loop over the numbers in a user's function never comes back to one, so fewer are kept.
_USERS_PROGRAMS = _Cache(16)
# A trace serves only the repeated calls within one call of the library, and holds a user's arrays.
_TRACES = _Cache(2)


def is_transformed() -> bool:
    """Whether this code is running under `jit`, `vmap`, `grad` or the like."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def bounded_jit(function: Callable[..., T], static_argnames: tuple[str, ...]) -> Callable[..., T]:
    """`jax.jit`, whose arguments can also hold a `UserFunction`."""
    names = tuple(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        static = {name: arguments.pop(name) for name in static_argnames if name in arguments}
        leaves, structure = jax.tree.flatten(arguments)
        transformed = is_transformed()
        signature = (function, *static.items(), structure, *map(_kind, leaves), transformed)

        @functools.wraps(function)
        def of_leaves(*leaves: Any) -> T:
            return function(**jax.tree.unflatten(structure, leaves), **static)

        def trace() -> Callable[..., T]:
            return _trace(of_leaves, leaves, transformed)

        # An interrupt leaves the compiler running in its thread, which crashes Python at exit.
        with deferred_interrupt():
            if not _has_user_function(arguments):
                programs = _INNER_PROGRAMS if transformed else _PROGRAMS
                return programs.get(signature, lambda: _jit(of_leaves, transformed))(*leaves)
            return (trace() if transformed else _TRACES.get(signature, trace))(*leaves)

    return call


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def _has_user_function(tree: Any) -> bool:
    def is_one(node: Any) -> bool:
        return isinstance(node, UserFunction)

    return any(map(is_one, jax.tree.leaves(tree, is_leaf=is_one)))


def _jit(function: Callable[..., T], transformed: bool) -> Callable[..., T]:
    # JAX takes compiler options only outside all of its transformations.
    quick = not transformed and jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options=_QUICK_CPU_COMPILER if quick else None)


def _trace(function: Callable[..., T], leaves: list[Any], transformed: bool) -> Callable[..., T]:
    """Trace `function` anew, and compile it only if it computes something new.

    A function's identity says nothing: one written inline is a new object each time, and an old
    one may read a closure or a global that has changed. Arrays that it reads become arguments.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*leaves)
    jaxpr, constants = with_constants_as_inputs(closed), closed.consts
    structure = jax.tree.structure(shapes)

    def evaluate(constants: list[Any], *leaves: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, [], *constants, *leaves)

    evaluate.__name__ = function.__name__
    key = Fingerprint(jaxpr, differentiable=transformed), transformed
    program = _USERS_PROGRAMS.get(key, lambda: _jit(evaluate, transformed))
    return lambda *leaves: jax.tree.unflatten(structure, program(constants, *leaves))
