"""Binary groups of words that tell classes apart, with their overlap modelled.

Summed counts ΦW have covariance Φ diag(d) Φᵀ, which Wang's eq 52 leaves out. Here it is kept, as
the input noise of a Gaussian channel (Coutts et al., eq 2). That channel is a surrogate: it ranks
designs, and its nats are never reported.

A step costs a few products of groups × words, with a gradient in closed form. It is written in
NumPy because a whole design takes less time than compiling one would.
"""

from typing import NamedTuple

import numpy as np

# Squared separation given to a typical class and its nearest rival under all words. Distances
# measured on training rows are too optimistic to be used as they are.
_SEPARATION = 12.0
# The shape of the Gamma law of evidence over documents. Its tail keeps distant pairs in play.
_TAIL = 4.0
_RATE, _MOMENTUM, _MEMORY = 0.25, 0.8, 0.9
_LOGIT_LIMIT = 5.0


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
    model = _rescaled(model)
    # Disjoint groups compete for each word, along with one more row for leaving it out.
    logits = 0.3 * rng.standard_normal((count + disjoint, len(model.variances)), np.float32) - 1
    velocity, power = np.zeros_like(logits), np.zeros_like(logits[0])
    for step in range(1, steps + 1):
        probs = _softmax(logits) if disjoint else 0.5 + 0.5 * np.tanh(logits / 2)
        rounding = min(1.0, 1.25 * step / steps) ** 2
        gradient = surrogate(probs[:count], model, rounding, disjoint)[1]
        if disjoint:
            gradient = np.vstack([gradient, np.zeros_like(power)])
            gradient -= (probs * gradient).sum(0)
        # Adam, with one scale for each word. Leaving out the link's own slope makes it a mirror
        # step, so a word can still leave a group that it has settled in.
        velocity *= _MOMENTUM
        velocity += gradient
        power = _MEMORY * power + (1 - _MEMORY) * np.einsum("ij,ij->j", gradient, gradient)
        scale = np.sqrt(power / (len(logits) * (1 - _MEMORY**step))) + 1e-20
        logits += velocity * (_RATE * (1 - _MOMENTUM) / (1 - _MOMENTUM**step) / scale)
        if disjoint:
            logits -= logits.max(0) - _LOGIT_LIMIT
        np.clip(logits, -_LOGIT_LIMIT, _LOGIT_LIMIT, out=logits)
    return np.arange(count)[:, None] == logits.argmax(0) if disjoint else logits > 0


def surrogate(
    probs: np.ndarray, model: WordModel, rounding: float, disjoint: bool
) -> tuple[float, np.ndarray]:
    """How well groups with these membership probabilities part the classes, and the gradient.

    Drawing a binary Φ from `probs` adds variance. `rounding` is the share of it that is charged,
    so raising it from 0 to 1 leads from a smooth problem to one whose maxima are binary.
    """
    count, dtype = len(probs), probs.dtype
    weighted = probs * model.variances
    means, drift = probs @ model.contrasts, probs @ model.length_effect
    kept = 1 - rounding * (np.ones((count, count)) if disjoint else np.eye(count))
    own = rounding + 1e-5  # the excess keeps identical groups from being singular
    cov = kept * (weighted @ probs.T) + np.diag(own * weighted.sum(1))
    cov += np.outer(drift.astype(float), drift)
    readout = np.linalg.solve(cov, means)
    value, by_gram = _pairwise_information(means.T @ readout, model.weights)
    by_means = 2 * readout @ by_gram
    by_cov = -by_means @ readout.T / 2
    gradient = (2 * kept * by_cov).astype(dtype) @ weighted
    slopes = np.column_stack([by_means, 2 * by_cov @ drift, own * np.diag(by_cov)])
    columns = np.vstack([model.contrasts.T, model.length_effect, model.variances])
    gradient += slopes.astype(dtype) @ columns
    return value, gradient


def _distances(gram: np.ndarray) -> np.ndarray:
    return np.maximum(np.diag(gram)[:, None] + np.diag(gram) - gram - gram.T, 0)


def _pairwise_information(gram: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """−Σ π_c log Σ π_d (overlap of classes c and d), and its gradient in the means' Gram matrix."""
    base = 1 + _distances(gram) / _TAIL
    overlaps = weights * base**-_TAIL
    totals = overlaps.sum(1)
    slopes = (weights / totals)[:, None] * overlaps / base
    slopes += slopes.T
    np.fill_diagonal(slopes, 0)
    return -weights @ np.log(totals), np.diag(slopes.sum(1)) - slopes


def _rescaled(model: WordModel) -> WordModel:
    """`model` in float32, with variances that sum to 1 and classes `_SEPARATION` apart."""
    unit = np.sqrt(model.variances.sum())
    distances = _distances(model.contrasts.T @ (model.contrasts / model.variances[:, None]))
    nearest = np.where(distances > 1e-9 * distances.max(), distances, np.inf).min(1)
    gain = np.sqrt(_SEPARATION / np.median(nearest))
    parts = gain * model.contrasts / unit, model.variances / unit**2, model.length_effect / unit
    return WordModel(model.weights, *(np.asarray(part, np.float32, order="F") for part in parts))


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits)
    return odds / odds.sum(0)
