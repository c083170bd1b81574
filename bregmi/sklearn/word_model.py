"""The moments that keyword design needs, from sparse counts."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from bregmi.optimize.groups import WordModel

# Covariances between words count for this much beside their variances.
_COUPLING = 0.1
_SOLVER_STEPS = 8
# Once a typical word has been seen in this many documents, its variance needs less padding.
_WELL_OBSERVED = 100


def fit_word_model(counts: sparse.csr_array, labels: np.ndarray, num_classes: int) -> WordModel:
    """The model of `counts` (documents, words), in which every word occurs."""
    lengths = counts.sum(1)
    lengths = lengths / lengths.mean()
    # Documents count equally, whatever their length, except that nearly empty ones fade out.
    rows = sparse.diags_array(1 / (lengths + 0.01)) @ (counts / counts.data.mean())
    sizes = lengths / (lengths + 0.01)
    documents = len(labels)
    members = sparse.csr_array((sizes, (labels, np.arange(documents))), (num_classes, documents))
    sums, mass = (members @ rows).toarray().T, members @ sizes
    mean = sums.sum(1) / mass.sum()
    profiles = (sums + 1e-9 * mean[:, None]) / (mass + 1e-9)  # a class may have no words at all

    variances = (rows.power(2).sum(0) - (sums * profiles).sum(1)) / documents
    variances = np.maximum(variances, mean / counts.data.mean())  # never below Poisson's
    # Rare words seem to part the classes by chance, so they are treated as noisier than they look.
    seen = np.median(np.bincount(rows.indices))
    variances += 2 * np.median(variances) * min(1, _WELL_OBSERVED / seen)

    contrasts = _decorrelate(profiles - mean[:, None], variances, rows, sums, profiles)
    weights = np.bincount(labels, minlength=num_classes) / documents
    return WordModel(weights, contrasts, variances, mean * lengths.std())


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
