"""The most that any design could learn, to notice a start that has nothing left to learn."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr

from bregmi.estimators.lower_bound import signal_ceiling
from bregmi.inference import Estimate
from bregmi.priors import Discrete, Prior

# A start this near to the ceiling misreads a few signals in 10,000. A wider margin would call
# a design saturated that still had errors to remove.
_MARGIN = 1e-3


def is_saturated(start: Array, result: Estimate, prior: Prior, weights: dict[str, Array]) -> Array:
    """Whether the `start` was at the prior's ceiling, or a `result` is at its lower bound's."""
    ceilings = {name: _ceiling(prior, name) for name in weights}
    saturated = _is_at(start, ceilings, weights)
    if "signal" in weights and not isinstance(prior, Discrete):
        # Past this the information may still grow, but the bound cannot lead the ascent there.
        ceilings["signal"] = signal_ceiling(prior)
        saturated |= jnp.isinf(result.upper) & _is_at(result.value, ceilings, weights)
    return saturated


def _is_at(value: Array, ceilings: dict[str, Array | float], weights: dict[str, Array]) -> Array:
    ceiling = sum(
        jnp.where(weight > 0, weight * ceilings[name], 0) for name, weight in weights.items()
    )
    return (ceiling > 0) & (value >= (1 - _MARGIN) * ceiling)


def _ceiling(prior: Prior, target: str) -> Array | float:
    if target == "nuisance":
        return jnp.inf
    of_classes = entr(prior.class_weights / prior.weights.sum()).sum()
    if not isinstance(prior, Discrete):
        return of_classes if target == "class" else jnp.inf
    # Nothing tells copies of one atom apart, so they count once.
    names = _hashes(prior.atoms)
    of_atoms = _entropy(names, prior.weights)
    if target == "signal":
        return of_atoms
    return of_classes + of_atoms - _entropy(names + prior.labels.astype(names.dtype), prior.weights)


def _hashes(atoms: Array) -> Array:
    """A number for each row, which differs between rows that differ."""
    parts = jnp.hstack([atoms.real, atoms.imag]) if jnp.iscomplexobj(atoms) else atoms
    bits = jax.lax.bitcast_convert_type(jnp.where(parts == 0, 0, parts), jnp.uint32)
    bits = bits.reshape(len(atoms), -1)
    factors = np.random.default_rng(0).integers(2**32, size=(1, bits.shape[1]), dtype=np.uint32)
    return ((bits ^ (bits >> 16)) * (factors | 1)).sum(1, dtype=jnp.uint32)


def _entropy(names: Array, weights: Array) -> Array:
    """Of the name, where equal names pool their weights."""
    first = jnp.searchsorted(jnp.sort(names), names)
    return entr(jax.ops.segment_sum(weights / weights.sum(), first, len(names))).sum()
