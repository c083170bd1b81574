"""The moments that keyword design needs, from sparse counts.

The constants were set by cross-validation within the training rows of the sets in
benchmarks/keyword_speed.py, both whole and cut short.
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from bregmi.optimize.groups import WordModel

# A document of this many words has half the weight of a very long one. Weights in proportion to
# length suit Poisson counts, and equal ones suit words that come in bursts. 40 cost long texts a
# point, and 0 cost as much on short ones of varied length.
_HALF_WEIGHT_LENGTH = 10
# Degrees of freedom given to the trend over all words, against a word's own classes − 1. More
# misses rare words that do tell, and fewer trusts chance. 2 and 3 gained half a point on 10.
_TREND_FREEDOM = 3
# In fitting that trend, words in more documents than this count about equally. Less leaves it to
# the words that say least, and more to the commonest. It was not tuned.
_COMMON = 20
# Covariances between words count for this much beside their variances. More removes more of what
# words repeat, and fits more noise. 0.3 cost up to a point, and 0.03 nearly as much.
_COUPLING = 0.1
# Each costs two products with the counts. Stopping early only regularises.
_SOLVER_STEPS = 8


def fit_word_model(counts: sparse.csr_array, labels: np.ndarray, num_classes: int) -> WordModel:
    """The model of `counts` (documents, words), in which every word occurs.

    It is a weighted analysis of variance of the rows, each scaled to the average length.
    """
    documents, lengths, unit = len(labels), counts.sum(1), counts.data.mean()
    weights = lengths / (lengths + _HALF_WEIGHT_LENGTH)
    roots = np.sqrt(weights / weights.mean())
    stretch = lengths.mean() / np.where(lengths > 0, lengths, 1)
    rows = sparse.diags_array(roots * stretch / unit) @ counts
    members = sparse.csr_array((roots, (labels, np.arange(documents))), (num_classes, documents))
    sums, mass = (members @ rows).toarray().T, members @ roots
    mean = sums.sum(1) / documents
    profiles = (sums + 1e-9 * mean[:, None]) / (mass + 1e-9)  # a class may have no words at all
    contrasts = profiles - mean[:, None]

    between = contrasts**2 @ mass / documents
    within = rows.power(2).sum(0) / documents - mean**2 - between
    variances = np.maximum(within, mean / unit)  # never below Poisson's
    # Words part the classes by chance too, so each is treated as noisier than it looks.
    explained = between / (between + np.maximum(within, 1e-9 * variances))
    seen = np.bincount(counts.indices)
    variances /= _reliability(explained * (documents - 1), seen, num_classes - 1)

    contrasts = _decorrelate(contrasts, variances, rows, sums, profiles)
    shares = np.bincount(labels, minlength=num_classes) / documents
    return WordModel(shares, contrasts, variances, mean * lengths.std() / lengths.mean())


def class_directions(groups: np.ndarray, model: WordModel) -> np.ndarray:
    """Orthonormal combinations of the groups, (m, fewer than L), that hold all `model` expects.

    A classifier that was free to use the others would undo the discounting of rare words, since
    on the training rows they look reliable.
    """
    drift = groups @ model.length_effect
    cov = (groups * model.variances) @ groups.T + np.outer(drift, drift)
    cov += np.diag(np.where(groups.any(1), 1e-9 * cov.diagonal(), 1))  # for equal or empty groups
    return linalg.orth(np.linalg.solve(cov, groups @ model.contrasts), rcond=1e-6)


def _reliability(chi_squares: np.ndarray, seen: np.ndarray, freedom: int) -> np.ndarray:
    """The share of each word's contrast that would recur in new documents, by empirical Bayes.

    Chance gives χ² a mean of `freedom`, and a real contrast adds to it in proportion to the
    documents that the word was `seen` in. The corpus sets that proportion, so rare words are
    trusted in one where they tend to tell.
    """
    excess, say = chi_squares / freedom - 1, 1 / (seen + _COMMON)
    # A word in one document has the same χ² whatever its class, hence the 1.
    slope = max(say @ excess, 1e-3) / max(say @ (seen - 1), 1e-3)
    own = freedom / (freedom + _TREND_FREEDOM)
    signal = own * np.maximum(excess, 0) + (1 - own) * slope * seen
    return signal / (1 + signal)


def _decorrelate(
    contrasts: np.ndarray,
    variances: np.ndarray,
    rows: sparse.csr_array,
    sums: np.ndarray,
    profiles: np.ndarray,
) -> np.ndarray:
    """Contrasts under which independent words would be weighed as the real, correlated ones are.

    They are D (D + c S)⁻¹ B, for variances D and the within-class covariance S, never formed.
    """
    scale = np.sqrt(variances)[:, None]

    def multiply(flat: np.ndarray) -> np.ndarray:
        weights = flat.reshape(contrasts.shape) / scale
        within = rows.T @ (rows @ weights) - sums @ (profiles.T @ weights)
        return flat + (_COUPLING / rows.shape[0] * within / scale).ravel()

    system = LinearOperator((contrasts.size,) * 2, multiply, dtype=float)
    solution = cg(system, (contrasts / scale).ravel(), rtol=1e-3, maxiter=_SOLVER_STEPS)[0]
    return solution.reshape(contrasts.shape) * scale
