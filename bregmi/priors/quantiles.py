"""Any scalar density as a function of a standard normal z, by a table of its quantiles at Φ(z).

The table is built from numpyro's support and log-density alone, and is differentiable in the
distribution's parameters. Unlike an inverse distribution function, it stays accurate in float32
far into both tails.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from bregmi.core.sampling import pilot_key

# Linear interpolation at this spacing keeps a density within about 1%. A power of two is exact.
_KNOTS_PER_DEVIATION = 32
_REACH = 8  # deviations; beyond them the table is extrapolated
_CELLS = 1024
_MOST_LOST_MASS = 0.01


def tabulate(positions: Array, masses: Array, reach: int) -> Array:
    """Quantiles at normal scores up to ±`reach`, from the `masses` (..., cells) at `positions`."""
    below = jnp.cumsum(masses, -1) - masses / 2
    above = jax.lax.cumsum(masses, masses.ndim - 1, reverse=True) - masses / 2
    tails = jax.scipy.special.ndtri(jnp.maximum(jnp.where(below < above, below, above), 1e-18))
    scores = jnp.where(below < above, tails, -tails)
    last = reach * _KNOTS_PER_DEVIATION
    knots = jnp.arange(-last, last + 1, dtype=scores.dtype) / _KNOTS_PER_DEVIATION
    interpolate = jnp.vectorize(lambda xp, fp: jnp.interp(knots, xp, fp), signature="(c),(c)->(k)")
    return interpolate(scores, positions)


def look_up(table: Array, normals: Array) -> Array:
    """The quantiles at `normals`, to whose shape the table's leading axes broadcast."""
    size, position = table.shape[-1], normals * _KNOTS_PER_DEVIATION
    knot = jnp.clip(jnp.floor(position), -(size // 2), size // 2 - 1)
    rows = size * jnp.arange(table.size // size).reshape(table.shape[:-1])
    index = knot.astype(jnp.int32) + size // 2 + rows
    left, right = table.ravel()[index], table.ravel()[index + 1]
    return left + (position - knot) * (right - left)


def quantile_function(law: Any) -> Partial:
    """From normals of the batch shape of `law` to its draws, with its support unconstrained."""
    from numpyro.distributions.transforms import biject_to

    def log_density(law: Any, u: Array) -> Array:
        transform = biject_to(law.support)
        return law.log_prob(x := transform(u)) + transform.log_abs_det_jacobian(u, x)

    held = jax.lax.stop_gradient(law)
    draws = biject_to(held.support).inv(held.sample(pilot_key(), (33,)))
    low, centre, high = jnp.sort(jnp.nan_to_num(draws, posinf=16, neginf=-16), 0)[8:25:8]
    spread = jnp.maximum((high - low) / 1.35, 1e-6 * jnp.abs(centre))
    return Partial(_quantile, biject_to(law.support), *_table(log_density, law, centre, spread))


def beta_quantile_function(first: Array, second: Array) -> Partial:
    """The same for a Beta, in its logit, since much of its mass can round to 0 or 1."""

    def log_density(shapes: tuple[Array, Array], u: Array) -> Array:
        changes = (jax.nn.log_sigmoid(s * u) - jax.nn.log_sigmoid(s * centre) for s in (1, -1))
        return sum(shape * change for shape, change in zip(shapes, changes, strict=True)) - jnp.log(
            spread
        )

    shapes = tuple(jnp.broadcast_arrays(1.0 * first, 1.0 * second))
    a, b = jax.lax.stop_gradient(shapes)
    centre, spread = jnp.log(a / b), jnp.sqrt(1 / a + 1 / b)
    return Partial(
        _quantile, Partial(jax.nn.sigmoid), *_table(log_density, shapes, centre, spread, False)
    )


def _table(
    log_density: Callable[[Any, Array], Array],
    parameters: Any,
    centre: Array,
    spread: Array,
    is_normalized: bool = True,
) -> tuple[Array, Array, Array]:
    """The centre, the spread and quantiles of t, where u = centre + spread · sinh(t).

    That covers heavy tails with few cells. The centre is NaN if a normalized density does not sum
    to 1 on them.
    """
    # Cells are 0.01 wide in the bulk, and reach 1e15 spreads, which is 8 deviations of a Cauchy.
    v = (jnp.arange(_CELLS, dtype=centre.dtype) + 0.5) * (2 / _CELLS) - 1
    t, widths = 5 * v + 31 * v**7, (5 + 217 * v**6) * (2 / _CELLS)
    column = t.reshape(-1, *[1] * centre.ndim)
    u, log_slope = centre + spread * jnp.sinh(column), jnp.log(spread * jnp.cosh(column))
    # Cells that overflow, or hold no mass that float32 can show, must not reach the gradient.
    logs = log_density(jax.lax.stop_gradient(parameters), u) + log_slope
    usable = jnp.isfinite(logs) & (logs > -45)
    logs = log_density(parameters, jnp.where(usable, u, centre)) + log_slope
    masses = jnp.moveaxis(jnp.exp(jnp.where(usable, logs, -jnp.inf)), 0, -1) * widths
    total = masses.sum(-1)
    if is_normalized:
        centre *= jnp.where(jnp.abs(total - 1) < _MOST_LOST_MASS, 1, jnp.nan)
    return centre, spread, tabulate(t, masses / total[..., None], _REACH)


def _quantile(to_support: Any, centre: Array, spread: Array, table: Array, normals: Array) -> Array:
    return to_support(centre + spread * jnp.sinh(jnp.clip(look_up(table, normals), -40, 40)))
