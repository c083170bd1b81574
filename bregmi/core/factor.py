"""Cholesky factors and their inverses, for stacks of small covariances.

They are computed by elimination in plain JAX. jaxlib's batched LAPACK calls wait on the thread
pool that runs them, so two at once deadlock on a two-core machine; for m ≤ 16 they are slower too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import adjoint, compiled, diagonals, epsilon, symmetric
from bregmi.core.settings import precise
from bregmi.core.xla import unbatched

_BLOCK = 16


class Factor(NamedTuple):
    """For C = L Lᴴ: the lower-triangular L, its inverse, and log det L."""

    root: Array
    whitener: Array
    half_logdet: Array

    @property
    def precision(self) -> Array:
        rows = self.whitener
        if rows.shape[-1] > _BLOCK:
            return adjoint(rows) @ rows
        return (rows[..., None].conj() * rows[..., None, :]).sum(-3)  # faster than tiny products


@jax.custom_jvp
@compiled()
def factorize(covs: Array) -> Factor:
    """Factor each of `covs` (..., m, m). `half_logdet` is NaN if one is singular to rounding."""
    m = covs.shape[-1]
    stack = covs.reshape(-1, m, m)
    upper, whitener = _eliminate(stack) if m <= _BLOCK else _eliminate_in_blocks(stack)
    root = jnp.tril(adjoint(upper)).reshape(covs.shape)
    pivots = diagonals(root)
    logs = jnp.where(pivots**2 > 4 * epsilon(covs) * diagonals(covs), jnp.log(pivots), jnp.nan)
    return Factor(root, whitener.reshape(covs.shape), logs.sum(-1))


@factorize.defjvp
@precise
def _factorize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factor, Factor]:
    root, whitener, _ = factor = factorize(*primals)
    white = whitener @ symmetric(tangents[0]) @ adjoint(whitener)
    m = white.shape[-1]
    relative = white * (jnp.tri(m, dtype=white.dtype) - jnp.eye(m, dtype=white.dtype) / 2)
    return factor, Factor(root @ relative, -relative @ whitener, diagonals(relative).sum(-1))


def _with_identity(covs: Array, axis: int) -> Array:
    """[C | I], where `axis` runs over the rows of C."""
    row, column = (jax.lax.broadcasted_iota(int, covs.shape, axis + i) for i in (0, 1))
    return jnp.concatenate([covs, (row == column).astype(covs.dtype)], axis + 1)


def _eliminate(covs: Array) -> tuple[Array, Array]:
    """Row operations that turn [C | I] into [Lᴴ | L⁻¹], with the stack as the fastest axis."""
    m = covs.shape[-1]
    rows = jnp.arange(m)[:, None, None]

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The pivot row and its multipliers are carried, so they are not recomputed for each entry.
        table = carry[0] - carry[2] * carry[1]
        row = table[i]
        return table, row, jnp.where(rows > i, row[:m, None].conj() / row[i].real, 0)

    table = _with_identity(jnp.moveaxis(covs, 0, -1), 0)
    table = jax.lax.fori_loop(
        0, m, step, (table, jnp.zeros_like(table[0]), jnp.zeros_like(table[:, :1]))
    )[0]
    table = jnp.moveaxis(table, -1, 0)
    table *= jax.lax.rsqrt(diagonals(table[..., :m]))[..., None]
    return table[..., :m], table[..., m:]


def _eliminate_in_blocks(covs: Array) -> tuple[Array, Array]:
    m = covs.shape[-1]
    blocks = -(-m // _BLOCK)
    block = -(-m // blocks)
    size = blocks * block
    padding = jnp.diag(jnp.arange(size) >= m)
    padded = jnp.pad(covs, ((0, 0), (0, size - m), (0, size - m))) + padding

    def step(i: Array, table: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(table, i * block, block, 1)
        rows = _eliminate(jax.lax.dynamic_slice_in_dim(rows, i * block, block, 2))[1] @ rows
        later = jnp.where(jnp.arange(size) >= (i + 1) * block, rows[..., :size], 0)
        return jax.lax.dynamic_update_slice_in_dim(
            table - adjoint(later) @ rows, rows, i * block, 1
        )

    table = jax.lax.fori_loop(0, blocks, step, _with_identity(padded, 1))
    return table[:, :m, :m], table[:, :m, size : size + m]


def rough_whitener(cov: Array) -> Array:
    """A constant matrix that roughly whitens `cov`, and exists even if `cov` is singular."""
    cov = jax.lax.stop_gradient(cov)
    variances = diagonals(cov)
    jitter = jnp.where(variances > 0, 32 * len(cov) * epsilon(cov) * variances, 1)
    return factorize(cov + jnp.diag(jitter)).whitener


_svd = unbatched(functools.partial(jnp.linalg.svd, full_matrices=False))


@jax.custom_jvp
@precise
def polar_factor(matrix: Array) -> Array:
    """U Vᴴ, the nearest orthonormal rows to a wide `matrix` = U S Vᴴ."""
    left, _, right = _svd(matrix)
    return left @ right


@polar_factor.defjvp
@precise
def _polar_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Autodiff of `svd` is NaN at repeated singular values, as orthonormal rows have."""
    left, sizes, right = _svd(primals[0])
    turned = adjoint(left) @ tangents[0]
    within = turned @ adjoint(right)
    spin = (within - adjoint(within)) / (sizes[:, None] + sizes)
    return left @ right, left @ (spin @ right + (turned - within @ right) / sizes[:, None])
