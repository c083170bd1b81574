"""Expectation propagation (Minka 2001) for Gaussian light Z ~ N(μ, C) that is clipped and counted.

With u = Z − μ, each row's likelihood is replaced by a Gaussian site exp(ν u − τ u² / 2). The cavity
N(c, b) of a row is its law given the other sites. A site is right when it gives the cavity the
same mean and variance as the true likelihood does. With R = diag(√τ), A = I + R C R,
a = diag(A⁻¹) and α = C⁻¹ E[u] = R A⁻¹ R⁻¹ ν,

    b = (1 / a − 1) / τ,    c = C α − b α,
    log p(y) = Σ log ζ − ½ (log det A + Σ log a + α·c),

where ζ is the evidence of a row under its cavity (Rasmussen and Williams 2006, eq 3.65, rearranged
so that nothing large cancels). C is never inverted, so it may be singular. The batch is the last
axis of every array.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.rates import Detector
from bregmi.conditioners.tilted import Tilted, tilt
from bregmi.core.xla import computed_once, inner

_MOST_UPDATES = 32  # bright light takes one, and clipped light two to ten
# The share of an update that is taken. Clipped rows that are strongly correlated overshoot
# together, so it shrinks whenever an update turns back, and then recovers.
_FIRST_STEP, _SHRINKAGE, _RECOVERY = 0.8, 0.5, 1.2
_LEAST_PRECISION = 1e-6  # of a site, relative to its cavity. A negative one could make A singular
_HERMITE: dict[int, Callable[[Array], Array]] = {
    1: lambda x: x,
    2: lambda x: x**2 - 1,
    3: lambda x: x**3 - 3 * x,
    4: lambda x: x**4 - 6 * x**2 + 3,
}


class Cavities(NamedTuple):
    """What Gaussian sites imply, (m, batch) unless noted."""

    precisions: Array  # τ
    shifts: Array  # ν
    inverse: Array  # A⁻¹, (m, m, batch)
    kept: Array  # a, the share of a cavity's variance that its site leaves
    log_determinant: Array  # of A, (batch,)
    pulls: Array  # α
    centres: Array  # c
    variances: Array  # b

    @property
    def means(self) -> Array:
        """Of u, given all the sites."""
        return self.centres + self.variances * self.pulls

    @property
    def explained(self) -> Array:
        """C⁻¹ − Cov[C⁻¹u] = R A⁻¹ R, (m, m, batch)."""
        root = jnp.sqrt(self.precisions)
        return self.inverse * root * root[:, None]

    def log_evidence(self, of_rows: Array) -> Array:
        """log p(y), less the noise model's constant, from each row's log ζ."""
        rows = of_rows - (jnp.log(self.kept) + self.pulls * self.centres) / 2
        return rows.sum(0) - self.log_determinant / 2


class Approximation(NamedTuple):
    """The cavities, and each of them times its row's true likelihood."""

    cavities: Cavities
    tilted: Tilted

    @property
    def log_evidence(self) -> Array:
        return self.cavities.log_evidence(self.tilted.log_evidence)

    @property
    def regression(self) -> Array:
        """B, (m, m, batch): given u_i, the mean of C⁻¹u is α + B[i] ((u_i − c_i) / b_i − α_i)."""
        root = jnp.sqrt(self.cavities.precisions)
        return self.cavities.inverse * root * (1 / (root * self.cavities.kept))[:, None]

    def moments(self) -> tuple[Array, Array]:
        """E[C⁻¹u] and C⁻¹ − Cov[C⁻¹u], with what each site misses added through `regression`."""
        sites, rows = self.cavities, self.regression
        shift, spread = (each / sites.variances for each in self.tilted.moments())
        mean = sites.pulls + inner(rows, (shift - sites.pulls)[:, None], 0)
        excess = rows * ((spread - sites.kept) / sites.variances)[:, None]
        missed = jnp.einsum("ijb,ikb->jkb", excess, rows)
        return mean, sites.explained - missed

    @property
    def error(self) -> Array:
        """The leading term of the true log-evidence less `log_evidence`.

        It is Σ_{i<j} Σ_{l≤4} ρ_ij^l h_il h_jl / l!, where ρ is the approximation's correlation, and
        h_il the tilted mean of the Hermite polynomial He_l of its standardised u_i (Opper, Paquet
        and Winther 2013). The terms l ≤ 2 vanish once the sites are right.
        """
        sites, tilted = self
        scale = jax.lax.rsqrt(sites.variances * sites.kept)
        offset, spread = (
            tilted.start - sites.variances * sites.pulls,
            jax.lax.rsqrt(sites.precisions) * scale,
        )
        is_pair = jnp.tri(len(scale), k=-1, dtype=bool)[..., None]
        correlations = jnp.where(is_pair, -sites.inverse * spread * spread[:, None], 0)

        def hermite_mean(order: int) -> Array:
            return tilted.expect(lambda position: _HERMITE[order]((position + offset) * scale))

        terms = jnp.zeros_like(correlations)
        for order in (4, 3, 2, 1):
            mean = hermite_mean(order)
            terms = (terms + mean * mean[:, None] / math.factorial(order)) * correlations
        return terms.sum((0, 1))


class _State(NamedTuple):
    number: Array
    change: Array
    step: Array
    pushes: Array  # how far the last update would move each row, in its own deviations
    precisions: Array
    shifts: Array
    cavities: Cavities  # before that update


def propagate(
    detector: Detector, y: Array, means: Array, covs: Array, settled: float
) -> Approximation:
    """For readings `y` and light `means`, both (m, batch), and `covs` (m, m, batch).

    All sites are updated together, until the marginals move by less than `settled`, in squared
    deviations. What is left enters the approximation's `error`.
    """

    def matched(centres: Array, variances: Array) -> tuple[Array, Array]:
        shift, spread = tilt(detector, y, means + centres, variances, rough=True).moments()
        precisions = jnp.maximum(1 / spread - 1 / variances, _LEAST_PRECISION / variances)
        return precisions, precisions * (centres + shift) + shift / variances

    def update(state: _State) -> _State:
        old = cavities_of(covs, state.precisions, state.shifts)
        precisions, shifts = matched(old.centres, old.variances)
        more, further = precisions - old.precisions, shifts - old.shifts
        pushes = (further - more * old.means) * jnp.sqrt(old.variances * old.kept)
        turns = inner(pushes, state.pushes, 0) < 0
        step = jnp.minimum(state.step * jnp.where(turns, _SHRINKAGE, _RECOVERY), _FIRST_STEP)
        change = jnp.minimum(_unsettled(old, more, pushes), 1).mean()
        precisions, shifts = old.precisions + step * more, old.shifts + step * further
        return _State(state.number + 1, change, step, pushes, precisions, shifts, old)

    def is_open(state: _State) -> Array:
        return (state.number < _MOST_UPDATES) & (state.change > settled)

    zeros, ones = jnp.zeros_like(means), jnp.ones_like(means[0])
    sites = matched(zeros, _diagonal(covs))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(cavities_of, covs, *sites))
    first = _State(jnp.int32(0), ones[0], ones, zeros, *sites, blank)
    cavities = jax.lax.while_loop(is_open, update, first).cavities
    tilted = tilt(detector, y, means + cavities.centres, cavities.variances, rough=False)
    return Approximation(cavities, tilted)


def _unsettled(sites: Cavities, more: Array, pushes: Array) -> Array:
    """An update's size: a typical row's squared move, and the term l = 1 of the `error`.

    That term matters when many correlated rows all move a little, in the same direction.
    """
    spread = sites.variances * sites.kept
    moves = pushes**2 + (spread * more) ** 2 / 2
    pushes *= jax.lax.rsqrt(spread * sites.precisions)
    is_pair = jnp.tri(len(more), k=-1, dtype=bool)[..., None]
    pairs = inner(jnp.where(is_pair, sites.inverse, 0), pushes[:, None], 0)
    return moves.mean(0) + jnp.abs(inner(pairs, pushes, 0))


def cavities_of(covs: Array, precisions: Array, shifts: Array) -> Cavities:
    root = computed_once(jnp.sqrt(precisions))
    scaled = covs * root * root[:, None]
    inverse, log_determinant = _invert(scaled + jnp.eye(len(root), dtype=root.dtype)[..., None])
    kept = _diagonal(inverse)
    # 1 − a is also the diagonal of A⁻¹ (A − I), which keeps a weak site from rounding to nothing.
    removed = jnp.where(kept < 0.9, 1 - kept, inner(inverse, scaled, 0))
    variances = jnp.maximum(removed / (kept * precisions), 1e-9 * _diagonal(covs))
    pulls = root * inner(inverse, (shifts / root)[:, None], 0)
    # Under a strong site, C α is a sum of large terms, and equals (ν − α) / τ.
    mean = jnp.where(kept < 0.5, (shifts - pulls) / precisions, inner(covs, pulls[:, None], 0))
    centres = mean - variances * pulls
    return Cavities(precisions, shifts, inverse, kept, log_determinant, pulls, centres, variances)


def _diagonal(matrices: Array) -> Array:
    return matrices.reshape(-1, matrices.shape[-1])[:: len(matrices) + 1]


def _invert(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log-determinants, by the sweep operator (Goodnight 1979).

    With the batch last, this is several times faster than `factorize` and a product.
    """
    index = jnp.arange(len(matrices))[:, None]

    def sweep(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, row, logs = carry
        is_pivot, pivot = index == i, row[i]
        row = jnp.where(is_pivot, -1, row)
        table = jnp.where(is_pivot | is_pivot[:, None], 0, table) - row[:, None] * (row / pivot)
        return table, table[jnp.minimum(i + 1, len(table) - 1)], logs + jnp.log(pivot)

    first = matrices, matrices[0], jnp.zeros_like(matrices[0, 0])
    table, _, logs = jax.lax.fori_loop(0, len(matrices), sweep, first)
    return -table, logs
