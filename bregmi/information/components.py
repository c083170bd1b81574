"""What all continuous priors share, once each component has been conditioned on each draw.

I(X;Y) = I(K;Y) + I(X;Y|K) for the component K. The first term, and I(C;Y), need only each
component's evidence and posterior mean, and come from the rule for mixtures.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, sum_over
from bregmi.core.numerics import tiny, unfused
from bregmi.inference.families import Family
from bregmi.information.overlap import Overlap


def contrasts(family: Family, overlap: Overlap, probs: Array, means: Array, own: Array) -> Array:
    """θ(μ̂_G) − θ(μ̂), (K, draws, m), from each component's probability and posterior mean."""
    origin = jnp.take_along_axis(means, own[None, :, None], 0, mode="clip")[0]

    def natural(offsets: Array, values: Array) -> Array:
        return family.natural(offsets, jnp.maximum(values, means.min(0)), origin)

    parts = unfused(probs[..., None] * (means - origin)), unfused(probs[..., None] * means)
    overall = natural(*(part.sum(0) for part in parts))
    if overlap.labels is None:
        return natural(means - origin, means) - overall
    mass = jnp.maximum(overlap.by_class(probs), tiny(probs))[..., None]
    return natural(*(overlap.by_class(part) / mass for part in parts))[overlap.labels] - overall


def leave_out_gap(overlap: Overlap, kept: Array, without: Array, own: Array, signal: bool) -> Array:
    """Upper less lower bound, from log-evidences (K, draws) with and `without` a draw's own latent.

    Keeping it overstates the evidence of the draw's own component. That bounds I(X;Y) from below
    and I(C;Y) from above, for any proposal, and leaving it out gives the other bounds.
    """
    is_own = jnp.arange(len(kept))[:, None] == own
    joint = jnp.stack([kept, jnp.where(is_own, without, kept)]) - kept.max(0)
    joint += jnp.log(overlap.weights)[:, None]
    scores = jax.nn.logsumexp(joint, 1)
    if not signal:
        same = is_own if overlap.labels is None else overlap.labels[:, None] == overlap.labels[own]
        scores = jax.nn.logsumexp(jnp.where(same, joint, -jnp.inf), 1) - scores
    return scores[0] - scores[1]


def in_rounds(
    run: Callable[[Array, Plan], tuple[Array, Any]], key: Array, plan: Plan, most: int
) -> tuple[Array, Any]:
    """Average `run(key, plan) -> (figures, gradient)` over rounds of at most `most` draws.

    The draws of a round share random numbers, so no round serves two replicates. The figures
    come back for each replicate, (figures, replicates).
    """
    each = -(-plan.per_replicate // most)
    rounds = each * plan.replicates
    one = dataclasses.replace(plan, num_samples=-(-plan.per_replicate // each), replicates=1)

    def term(number: Array) -> tuple[Array, Any]:
        figures, gradient = run(jax.random.fold_in(key, number), one)
        column = jnp.arange(plan.replicates) == number // each
        return figures[:, None] * column / each, jax.tree.map(lambda g: g / rounds, gradient)

    return sum_over(term, 0, rounds)
