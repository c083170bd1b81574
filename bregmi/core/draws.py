"""Randomised quasi-Monte Carlo averages, in chunks of bounded size and across devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bregmi.core.numerics import vmap_unless_one
from bregmi.core.sampling import unit_interval


@dataclasses.dataclass(frozen=True)
class Plan:
    """How many draws to take, in how many independent replicates, and on which devices."""

    num_samples: int
    replicates: int = 1
    mesh: Mesh | None = None

    @property
    def per_replicate(self) -> int:
        return -(-self.num_samples // self.replicates)

    def times(self, factor: int) -> "Plan":
        return dataclasses.replace(self, num_samples=self.per_replicate * self.replicates * factor)


def flat_mesh(mesh: Mesh | None) -> Mesh | None:
    """The same mesh with automatic axes, all of which share the work."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh or None, not {type(mesh).__name__}")
    return None if mesh is None else Mesh(mesh.devices, mesh.axis_names)


def chunk_size(width: int) -> int:
    """How many draws to hold at once, when each takes `width` numbers."""
    # A CPU is fastest within its cache; an accelerator needs large arrays to fill it.
    budget = 2**18 if jax.default_backend() == "cpu" else 2**25
    # Products need some columns to be efficient, unless that takes gigabytes.
    return max(budget // width, min(128, 2**25 // width), 1)


def average(
    integrand: Callable[[Array, Array], tuple[Array, Any]],
    key: Array,
    plan: Plan,
    *,
    dimension: int,
    width: int,
    dtype: Any,
    repeat: Array | None = None,
) -> tuple[Array, Any]:
    """Average `integrand(u, weight) -> (series, sums)` over the unit cube.

    `u` is (dimension, draws); its first row is stratified. `series` is (..., draws) and `sums` is
    any pytree summed over the draws; the integrand multiplies both by `weight`. The result is
    the mean of `series` in each replicate, (..., replicates), and the mean of `sums`. It does not
    depend on chunking or on the mesh. `repeat` takes each point that many times, which pairs the
    draws with those of a plan that many times smaller.

    It has no reverse-mode derivative: return gradients among the `sums`, for `closed_form`.
    """
    points, replicates = plan.per_replicate, plan.replicates
    copies = 1 if repeat is None else repeat
    devices = 1 if plan.mesh is None else plan.mesh.size
    chunks = -(-points // (devices * max(chunk_size(width) // replicates, 1)))
    size = -(-points // (devices * chunks))
    steps = _kronecker_steps(dimension - 1)[:, None, None]
    shifts = jax.random.bits(key, (dimension, 1, replicates), jnp.uint32)

    def chunk(number: Array) -> tuple[Array, Any]:
        index = (number * size + jnp.arange(size))[:, None]
        point = index // copies
        strata = (point.astype(dtype) + unit_interval(shifts[:1], dtype)) * copies / points
        lattice = point.astype(jnp.uint32) * steps + shifts[1:]
        folded = jnp.where(lattice >> 31, ~(lattice << 1), lattice << 1)  # makes it periodic
        u = jnp.concatenate([jnp.minimum(strata, 1), unit_interval(folded, dtype)])
        weight = jnp.broadcast_to(index < points, (size, replicates)).astype(dtype)
        series, sums = integrand(u.reshape(dimension, -1), weight.ravel() / (points * replicates))
        return series.reshape(*series.shape[:-1], size, replicates).sum(-2) * replicates, sums

    firsts = np.arange(devices, dtype=np.int32) * chunks
    parts = _on_devices(lambda first: sum_over(chunk, first, chunks), firsts, plan.mesh)
    return jax.tree.map(lambda leaf: leaf.sum(0), parts)


def _on_devices(function: Callable[[Any], Any], shares: Any, mesh: Mesh | None) -> Any:
    """Run `function` on each device's row of `shares`, and give every device all the results."""
    if mesh is None:
        return vmap_unless_one(function, shares)

    def place(tree: Any, *axes: tuple) -> Any:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*axes)))

    # Not shard_map, whose body cannot close over arrays that already live on the mesh.
    return place(place(jax.vmap(function)(place(shares, mesh.axis_names)), mesh.axis_names))


def sum_over(term: Callable[[Array], Any], first: Array | int, count: Array | int) -> Any:
    """Σ term(i) over `count` numbers from `first`, holding one term at a time."""
    first = jnp.asarray(first, jnp.int32)
    if isinstance(count, int) and count == 1:
        return term(first)
    jitted = jax.jit(term)  # so that the shapes and the loop share one trace

    def add(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        return carry[0] + 1, jax.tree.map(jnp.add, carry[1], jitted(first + carry[0]))

    # Not a scan: under differentiation JAX would hoist large constants out of unused branches.
    zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(first))
    return jax.lax.while_loop(lambda carry: carry[0] < count, add, (jnp.int32(0), zeros))[1]


def map_rows(function: Callable[[Any], Any], rows: Any, width: int, mesh: Mesh | None) -> Any:
    """`jax.vmap(function)(rows)` in chunks of bounded size, spread over `mesh`."""
    count = len(jax.tree.leaves(rows)[0])
    devices = 1 if mesh is None else mesh.size
    chunks = -(-count // (devices * chunk_size(width)))
    size = -(-count // (devices * chunks))
    padded = jnp.minimum(jnp.arange(devices * chunks * size), count - 1)
    shares = jax.tree.map(lambda leaf: leaf[padded.reshape(devices, chunks, size)], rows)
    results = _on_devices(functools.partial(jax.lax.map, jax.vmap(function)), shares, mesh)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[3:])[:count], results)


@functools.cache
def _kronecker_steps(dimension: int) -> np.ndarray:
    """Steps α, in units of 2⁻³², such that any run of the points iα + shift is evenly spread.

    Each coordinate takes the best of some random steps, by the worst-case error of runs of 2 to
    4,096 points on smooth periodic functions. Strata then get good points whatever their size.
    """
    rng = np.random.default_rng(0)
    lags = np.arange(1, 4096, dtype=np.uint32)
    runs = 2.0 ** np.arange(1, 13)[:, None]
    overlap = (np.maximum(1 - lags / runs, 0) * runs**0.25).sum(0)
    steps = rng.integers(2**32, size=dimension, dtype=np.uint32) | np.uint32(1)
    for axis in range(min(dimension, 64)):
        candidates = rng.integers(2**32, size=64, dtype=np.uint32) | np.uint32(1)
        phase = (candidates[:, None] * lags) * 2.0**-32
        kernels = 1 + 24 / (dimension + 4) * (phase * (phase - 1) + 1 / 6)
        best = np.argmin(kernels @ overlap)
        steps[axis], overlap = candidates[best], overlap * kernels[best]
    return steps
