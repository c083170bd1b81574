"""Isolation from the user's JAX settings, which would otherwise apply to bregmi's own code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

P = ParamSpec("P")
T = TypeVar("T")


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with full-precision products, which accelerators do not default to.

    It also gets NumPy's rules for broadcasting and promotion, and may hold the infinite logarithms
    and NaN flags that JAX's debugging modes stop at. Custom derivative rules are traced later than
    their callers, so each needs this too.
    """

    @functools.wraps(function)
    def pinned(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_infs(False),
            jax.debug_nans(False),
        ):
            return function(*args, **kwargs)

    return pinned


def automatically_sharded(function: Callable[P, T]) -> Callable[P, T]:
    """Let the compiler place the work where a mesh has explicit axes, as `jax.make_mesh` gives.

    Such axes would need a stated sharding for every gather and contraction. The results are
    replicated on the mesh.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in arrays.values()]
        explicit = [m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes]
        if not explicit:
            return function(*args, **kwargs)

        def on_arrays(arrays: dict[int, jax.Array]) -> T:
            merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, merged)
            return function(*args, **kwargs)

        replicated = NamedSharding(explicit[0], PartitionSpec())
        axes = explicit[0].explicit_axes
        return jax.sharding.auto_axes(on_arrays, axes=axes, out_sharding=replicated)(arrays)

    return call


def with_automatic_axes(array: jax.Array) -> jax.Array:
    """`array` where it lies, on automatic axes if it is concrete and no mesh has been set.

    Outside `jax.set_mesh`, JAX cannot take an eager gradient of a result on explicit axes.
    """
    mesh = jax.typeof(array).sharding.mesh
    is_free = not isinstance(array, jax.core.Tracer) and jax.sharding.get_abstract_mesh().empty
    if not (mesh.explicit_axes and is_free and isinstance(array.sharding, NamedSharding)):
        return array
    automatic = Mesh(array.sharding.mesh.devices, mesh.axis_names)
    return jax.device_put(array, NamedSharding(automatic, array.sharding.spec))
