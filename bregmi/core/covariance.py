"""Stacks of covariances in any of four forms, used without forming n×n matrices.

The forms are isotropic (K,), diagonal (K, n), full (K, n, n) and `LowRank`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.core.numerics import adjoint, diagonals, epsilon, symmetric
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.core.settings import precise
from bregmi.core.xla import unbatched

_BLOCK_ENTRIES = 2**20


class LowRank(Pytree):
    """Covariances `factors[k] @ factors[k].T + diag(diagonal[k])`.

    Args:
        factors: (K, n, rank).
        diagonal: a scalar, (K,) or (K, n); not negative.
    """

    factors: Array
    diagonal: Array

    def __init__(self, factors: ArrayLike, diagonal: ArrayLike = 0.0) -> None:
        factors = checks.as_array("factors", factors)
        checks.check_shape("factors", factors, (None, None, None))
        diagonal = checks.as_array("diagonal", diagonal, like=factors, real=True)
        checks.check_shape("diagonal", diagonal, (), factors.shape[:1], factors.shape[:2])
        checks.check_nonnegative("diagonal", diagonal)
        self._set(factors=factors, diagonal=diagonal)


Covariances = Array | LowRank


def as_covariances(name: str, covs: Any, count: int, n: int) -> Covariances:
    if isinstance(covs, LowRank):
        checks.check_shape(f"{name}.factors", covs.factors, (count, n, None))
        return covs
    covs = checks.as_array(name, covs)
    checks.check_shape(name, covs, (count, n, n), (count, n), (count,))
    (checks.check_covariances if covs.ndim == 3 else checks.check_nonnegative)(name, covs)
    return covs


def own_variances(covs: Covariances, n: int) -> Array:
    """The diagonals, (K, n), that are added to any factors. Full matrices have none."""
    own, count = (
        (covs.diagonal, len(covs.factors)) if isinstance(covs, LowRank) else (covs, len(covs))
    )
    return jnp.broadcast_to(own.real[:, None] if own.ndim == 1 else own.real, (count, n))


def variances(covs: Covariances, n: int) -> Array:
    """The diagonals, (K, n)."""
    if isinstance(covs, LowRank):
        shared = (covs.factors * covs.factors.conj()).real.sum(-1)
        return shared + own_variances(covs, n)
    if covs.ndim == 3:
        return covs.reshape(len(covs), -1)[:, :: n + 1].real
    return own_variances(covs, n)


def dense(covs: Covariances, n: int) -> Array:
    """The full matrices, (K, n, n)."""
    if isinstance(covs, LowRank):
        return covs.factors @ adjoint(covs.factors) + dense(own_variances(covs, n), n)
    return covs if covs.ndim == 3 else variances(covs, n)[..., None] * jnp.eye(n, dtype=covs.dtype)


def add(first: Covariances, second: Covariances, n: int) -> Covariances:
    """The sums, in the most compact form that holds them."""
    if _is_diagonal(first):
        first, second = second, first
    if not _is_diagonal(second) or not (isinstance(first, LowRank) or _is_diagonal(first)):
        return dense(first, n) + dense(second, n)
    diagonal = own_variances(first, n) + own_variances(second, n)
    return unchecked_replace(first, diagonal=diagonal) if isinstance(first, LowRank) else diagonal


def scaled(covs: Covariances, factor: ArrayLike) -> Covariances:
    if isinstance(covs, LowRank):
        factors = scaled(covs.factors, factor**0.5)
        return unchecked_replace(covs, factors=factors, diagonal=scaled(covs.diagonal, factor))
    return covs * jnp.asarray(factor, covs.dtype)


def _is_diagonal(covs: Covariances) -> bool:
    return not isinstance(covs, LowRank) and covs.ndim < 3


def weighted_sum(covs: Covariances, weights: Array, n: int) -> Array:
    """Σ weights[k] Ω_k, (n, n)."""
    if isinstance(covs, LowRank):
        shared = jnp.einsum("k,kir,kjr->ij", weights, covs.factors, covs.factors.conj())
        return shared + jnp.diag(weights @ own_variances(covs, n))
    if covs.ndim == 3:
        return jnp.tensordot(weights, covs, 1)
    return jnp.diag(weights @ variances(covs, n))


def cross(covs: Covariances, phi: Array) -> Array:
    """Ω_k Φᴴ, the covariance of X with ΦX, (K, n, m)."""
    n = phi.shape[1]
    if isinstance(covs, LowRank):
        return covs.factors @ adjoint(phi @ covs.factors) + cross(own_variances(covs, n), phi)
    if covs.ndim == 3:
        return (covs.reshape(-1, n) @ adjoint(phi)).reshape(len(covs), n, -1)
    return variances(covs, n)[..., None] * adjoint(phi)


def push(covs: Covariances, phi: Array, one_sided: bool = False) -> Array:
    """Φ Ω_k Φᴴ, (K, m, m).

    If `one_sided`, its tangent is 2 dΦ Ω_k Φᴴ. That gives the same gradient for any Hermitian
    cotangent, and lets a rule use an estimate that is Hermitian only in the mean.
    """
    m, n = phi.shape
    if isinstance(covs, LowRank):
        left, right = _sides(_push_factors(covs.factors, phi), one_sided)
        return left @ adjoint(right) + push(jnp.atleast_1d(covs.diagonal), phi, one_sided)
    if covs.ndim == 3:
        return _push_full(covs, phi) if one_sided else symmetric(_push_full(covs, phi))
    left, right = _sides(phi, one_sided)
    if covs.ndim == 1:
        return covs[:, None, None] * (left @ adjoint(right))
    if len(covs) > m:  # keeps the larger of K and m out of the intermediate array
        return (covs @ (left[:, None] * right.conj()).reshape(-1, n).T).reshape(-1, m, m)
    return jnp.einsum("in,knj->kij", left, cross(covs, right))


def rough_push(covs: Covariances, weights: Array, phi: Array) -> Array:
    """Σ weights[k] Φ Ω_k Φᴴ, ignoring the correlations of full matrices, which are slow to read."""
    if isinstance(covs, LowRank):
        return jnp.tensordot(weights, push(covs, phi), 1)
    return (phi * (weights @ variances(covs, phi.shape[1]))) @ adjoint(phi)


def _push_factors(factors: Array, phi: Array) -> Array:
    """Φ F_k. The product transposes its operand, so large stacks go in blocks that stay cached."""
    count, n, rank = factors.shape
    product = functools.partial(jnp.einsum, "in,knr->kir", phi)
    if factors.size <= 4 * _BLOCK_ENTRIES:
        return product(factors)
    most = max(_BLOCK_ENTRIES // (n * rank), 1)
    block = max(size for size in range(1, most + 1) if count % size == 0)
    blocks = factors.reshape(-1, block, n, rank)
    return jax.lax.map(jax.checkpoint(product), blocks).reshape(count, -1, rank)


def _sides(factor: Array, one_sided: bool) -> tuple[Array, Array]:
    fixed = jax.lax.stop_gradient(factor)
    return (fixed + 2 * (factor - fixed), fixed) if one_sided else (factor, factor)


@jax.custom_jvp
@precise
def _push_full(covs: Array, phi: Array) -> Array:
    return jnp.einsum("in,knj->kij", phi, cross(covs, phi))


@precise
def _push_full_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The one-sided tangent reuses ΩΦᴴ, so the large matrices are read only once."""
    (covs, phi), (covs_dot, phi_dot) = primals, tangents
    product = cross(covs, phi)
    terms = []
    if not isinstance(phi_dot, SymbolicZero):
        terms.append(2 * jnp.einsum("in,knj->kij", phi_dot, product))
    if not isinstance(covs_dot, SymbolicZero):
        terms.append(symmetric(jnp.einsum("in,knj->kij", phi, cross(covs_dot, phi))))
    return jnp.einsum("in,knj->kij", phi, product), sum(terms[1:], terms[0])


_push_full.defjvp(_push_full_jvp, symbolic_zeros=True)


def square_roots(covs: Covariances, n: int) -> tuple[Array, Array]:
    """Factors F (K, n, r) and deviations d (K, n) with Ω = F Fᴴ + diag(d²); r may be 0."""
    if isinstance(covs, LowRank):
        return covs.factors, jnp.sqrt(own_variances(covs, n))
    if covs.ndim < 3:
        return jnp.zeros((len(covs), n, 0), covs.dtype), jnp.sqrt(variances(covs, n))
    return matrix_root(covs), jnp.zeros((len(covs), n), covs.real.dtype)


def safe_root(variance: Array) -> Array:
    """The square root, with a slope of zero, not infinity, at zero."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def matrix_root(covs: Array) -> Array:
    """F with F Fᴴ = `covs`, for singular matrices and for features in very different units."""
    scale = safe_root(jax.lax.stop_gradient(diagonals(covs)))
    inverse = 1 / jnp.where(scale > 0, scale, 1)
    return scale[..., None] * _symmetric_root(covs * inverse[..., None] * inverse[..., None, :])


def _spectrum(covs: Array) -> tuple[Array, Array]:
    values, vectors = jax.vmap(unbatched(jnp.linalg.eigh))(covs)
    return safe_root(jnp.where(values > 2 * epsilon(covs) * values[..., -1:], values, 0)), vectors


@jax.custom_jvp
@precise
def _symmetric_root(covs: Array) -> Array:
    roots, vectors = _spectrum(covs)
    return (vectors * roots[..., None, :]) @ adjoint(vectors)


@_symmetric_root.defjvp
@precise
def _symmetric_root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Solve the Sylvester equation; autodiff of `eigh` is NaN at repeated eigenvalues."""
    roots, vectors = _spectrum(primals[0])
    sums = roots[..., None] + roots[..., None, :]
    rotated = adjoint(vectors) @ symmetric(tangents[0]) @ vectors
    solved = rotated * jnp.where(sums > 0, 1 / jnp.where(sums > 0, sums, 1), 0)
    return _symmetric_root(primals[0]), vectors @ solved @ adjoint(vectors)
