"""The immutable pytree behind every prior, channel and result.

`equinox.Module` does the same job, but it builds an object for each method that is looked up, and
checks run many methods. With equinox 0.13, a small eager `mutual_information` took 1.25 ms in place
of 0.6 ms. A Module also hashes its arrays, so `jax.jit` refuses its bound methods.
`jax.tree_util.register_dataclass` would run the constructors' checks on placeholders.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax

T = TypeVar("T", bound="Pytree")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is part of the tree's structure instead of a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """A frozen dataclass and JAX pytree whose `__init__`, if it has one, can check its input.

    JAX rebuilds trees around tracers, batches and placeholders, so unflattening skips `__init__`.
    """

    def __init_subclass__(cls) -> None:
        # A subclass that adds no fields keeps the constructor it inherits.
        generate_init = "__init__" not in vars(cls) and bool(cls.__annotations__)
        dataclasses.dataclass(frozen=True, eq=False, init=generate_init)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        leaves = [field.name for field in fields if not field.metadata.get("static")]
        fixed = [field.name for field in fields if field.metadata.get("static")]

        def flatten(tree: Pytree) -> tuple[list, tuple]:
            values = vars(tree)
            return [values[name] for name in leaves], tuple(values[name] for name in fixed)

        def flatten_with_keys(tree: Pytree) -> tuple[list, tuple]:
            children, structure = flatten(tree)
            keys = map(jax.tree_util.GetAttrKey, leaves)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple, children: Any) -> Pytree:
            return assemble(cls, **dict(zip(fixed + leaves, (*structure, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def _set_fields(self, values: dict[str, Any]) -> None:
        """Store the fields that a user's subclass declares, with numbers and lists as arrays."""
        declared = [f for f in dataclasses.fields(self) if f.name not in vars(self)]  # type: ignore[arg-type]
        defaults = {f.name: f.default for f in declared if f.default is not dataclasses.MISSING}
        values = defaults | values
        if set(values) != (names := {field.name for field in declared}):
            kind, given = type(self).__name__, sorted(values)
            raise ValueError(f"{kind} needs exactly the fields {sorted(names)}, but got {given}")
        for field in declared:
            value = values[field.name]
            if not field.metadata.get("static"):
                value = jax.tree.map(jax.numpy.asarray, value, is_leaf=_is_array_like)
            self._set(**{field.name: value})

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked as the constructor checks them."""
        return type(self)(**(vars(self) | changes))


def assemble(cls: type[T], **values: Any) -> T:
    """An instance from all of its fields, with no checks or conversions."""
    tree = object.__new__(cls)
    tree._set(**values)
    return tree


def unchecked_replace(tree: T, **changes: Any) -> T:
    """A copy with some fields changed, for values that the library computed itself."""
    return assemble(type(tree), **(vars(tree) | changes))


@jax.tree_util.register_static
class UserFunction:
    """A user's function as an argument of a `compiled` one. Each wrapper is traced anew."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.function)


def as_argument(function: Callable) -> Callable:
    """`function` as a pytree, for one call of the library. What it reads may change after that."""
    if isinstance(function, Pytree):
        return function
    return UserFunction(function.function if isinstance(function, UserFunction) else function)


def _is_array_like(node: Any) -> bool:
    return type(node) is list and not any(map(callable, node))
