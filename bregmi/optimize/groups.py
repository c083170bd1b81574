"""Binary groups of words that tell classes apart, with their overlap modelled.

Summed counts ΦW have covariance Φ diag(d) Φᵀ, which Wang's eq 52 leaves out. Here it is kept, as
the input noise of a Gaussian channel (Coutts et al., eq 2). That channel is a surrogate: it ranks
designs, and its nats are never reported.

Compiling takes longer than the ascent, so the program is kept small. The constants were set on the
sets of benchmarks/keyword_speed.py, on other splits or within the training rows of its own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bregmi.core.numerics import compiled, diagonals, tiny
from bregmi.core.padding import padded_size
from bregmi.core.xla import inner

# Squared separation given to a typical class and its nearest rival under all words, as distances
# on training rows are too optimistic. More attends only to the closest pairs, and less to all
# alike. With ten groups, 5 cost up to three points of accuracy and 30 up to one.
_SEPARATION = 12.0
# The shape of the Gamma law of evidence over documents. Less keeps distant pairs in play for
# longer. It is an integer so that the power compiles to products.
_TAIL = 4
# How far a word's logits move in a step, and the share of the last move that is kept. Larger steps
# settle sooner and explore less. With these, 400 steps gained half a point at most on 150.
_RATE, _MOMENTUM = 0.25, 0.8
# A wider limit leaves memberships nearer 0 and 1, and slower to change. This is within 1%.
_LOGIT_LIMIT = 5.0
# Added to each group's variance, as a share of it. It must exceed float32's rounding for identical
# groups to be factored, and any more rewards repeating a group.
_JITTER = 1e-4


class WordModel(NamedTuple):
    """Moments of the counts of n words in a document of average length, for L classes.

    Attributes:
        weights: (L,) class probabilities.
        contrasts: (n, L) each class's mean less the overall mean.
        variances: (n,) within a class; positive.
        length_effect: (n,) the change that one standard deviation of length makes.
    """

    weights: np.ndarray
    contrasts: np.ndarray
    variances: np.ndarray
    length_effect: np.ndarray


def design_groups(
    rng: np.random.Generator, model: WordModel, count: int, *, disjoint: bool, steps: int
) -> np.ndarray:
    """A boolean matrix (`count`, n), by ascent on the logits of membership (Wang et al., eq 53)."""
    words = len(model.variances)
    model = _padded(_rescaled(model))
    # Disjoint groups compete for each word, along with one more row for leaving it out.
    start = 0.3 * rng.standard_normal((count + disjoint, len(model.variances)), np.float32) - 1
    logits = np.asarray(_ascend(start, model, steps, disjoint))[:, :words]
    return np.arange(count)[:, None] == logits.argmax(0) if disjoint else logits > 0


@compiled("disjoint")
def _ascend(start: Array | np.ndarray, model: WordModel, steps: int, disjoint: bool) -> Array:
    """The logits after `steps` steps from `start`."""
    optimizer = optax.sgd(_RATE * (1 - _MOMENTUM), _MOMENTUM)

    def loss(probs: Array, rounding: Array) -> Array:
        return -surrogate(probs[:-1] if disjoint else probs, model, rounding, disjoint)

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        logits, state = carry
        probs = jax.nn.softmax(logits, axis=0) if disjoint else jax.nn.sigmoid(logits)
        rounding = jnp.minimum(1, 1.25 * (index + 1) / steps).astype(probs.dtype) ** 2
        # Leaving out the link's own slope makes it a mirror step, so a word can still leave a
        # group that it has settled in.
        gradient = jax.grad(loss)(probs, rounding)
        if disjoint:
            gradient -= inner(probs, gradient, 0)
        # One scale for each word, so that rare words move as fast as common ones.
        gradient *= jax.lax.rsqrt(inner(gradient, gradient, 0) / len(gradient) + tiny(gradient))
        updates, state = optimizer.update(gradient, state)
        logits = optax.apply_updates(logits, updates)
        if disjoint:
            logits -= logits.max(0) - _LOGIT_LIMIT
        return logits.clip(-_LOGIT_LIMIT, _LOGIT_LIMIT), state

    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def surrogate(probs: Array, model: WordModel, rounding: Array | float, disjoint: bool) -> Array:
    """How well groups with these membership probabilities part the classes.

    It is −Σ π_c log Σ π_d (overlap of classes c and d). Only first derivatives are right.

    Drawing a binary Φ from `probs` adds variance. `rounding` is the share of it that is charged,
    so raising it from 0 to 1 leads from a smooth problem to one whose maxima are binary.
    """
    identity = jnp.eye(len(probs), dtype=probs.dtype)
    sums = probs @ jnp.column_stack([model.contrasts, model.length_effect, model.variances])
    means, variances = sums[:, :-1], sums[:, -1]
    # The product is symmetric, so the gradient of one factor gives both at half the cost.
    half = (probs * model.variances) @ jax.lax.stop_gradient(probs).T
    products = half + half.T - jax.lax.stop_gradient(half)
    cov = (1 - rounding * (1 if disjoint else identity)) * products
    cov += (rounding + _JITTER) * variances * identity
    gram = _gram(means, cov)
    # Length is noise of rank one. Added to `cov` itself, it would swamp the rest in float32.
    gram = gram[:-1, :-1] - gram[:-1, -1:] * gram[-1:, :-1] / (1 + gram[-1, -1])
    overlaps = (1 + _distances(gram, diagonals(gram)) / _TAIL) ** -_TAIL
    return -jnp.log(overlaps @ model.weights) @ model.weights


def _gram(means: Array, cov: Array) -> Array:
    """Mᵀ C⁻¹ M, in a form that is stationary in C⁻¹ M, so the solve needs no derivative."""
    root = jax.lax.linalg.cholesky(jax.lax.stop_gradient(cov), symmetrize_input=False)
    readout = jax.scipy.linalg.cho_solve((root, True), jax.lax.stop_gradient(means))
    return readout.T @ (2 * means - cov @ readout)


def _distances(gram: Any, diagonal: Any) -> Any:
    """Squared distances between the classes, in NumPy or JAX."""
    return (diagonal[:, None] + diagonal - gram - gram.T).clip(0)


def _rescaled(model: WordModel) -> WordModel:
    """`model` with variances that sum to 1 and classes `_SEPARATION` apart."""
    unit = np.sqrt(model.variances.sum())
    gram = model.contrasts.T @ (model.contrasts / model.variances[:, None])
    distances = _distances(gram, gram.diagonal())
    nearest = np.where(distances > 1e-9 * distances.max(), distances, np.inf).min(1)
    gain = np.sqrt(_SEPARATION / np.median(nearest))
    parts = gain * model.contrasts / unit, model.variances / unit**2, model.length_effect / unit
    return WordModel(model.weights, *parts)


def _padded(model: WordModel) -> WordModel:
    """`model` in float32, with words that never occur, so that vocabularies share programs."""
    extra = padded_size(len(model.variances)) - len(model.variances)
    parts = (np.pad(part, [(0, extra), (0, 0)][: part.ndim]) for part in model[1:])
    return WordModel(*(part.astype(np.float32) for part in (model.weights, *parts)))
