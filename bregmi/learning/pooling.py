"""Weights for several decoders, from their answers for rows that they had not seen (stacking).

Classes get the logarithmic pool q ∝ π^b Πₑ qₑ^wₑ, whose weights maximise the held-out bound
H(C) + E log q, and so calibrate it too. Values get the convex sum of least squared error.
"""

import numpy as np
import scipy.optimize
from scipy.special import log_softmax

# Of the penalty that draws weights towards equal shares, in nats. It decides when few rows are
# held out, or none is misread.
_PRIOR_STRENGTH = 1.0
_DOUBT = 1e-3  # spread over the classes, so that no decoder can rule one out alone


def log_answers(probs: np.ndarray) -> np.ndarray:
    return np.log(probs + _DOUBT / probs.shape[-1])


def pooled(weights: np.ndarray, answers: np.ndarray, has_classes: bool) -> np.ndarray:
    """Probabilities or values, from `answers` (decoders, rows, outputs)."""
    total = np.tensordot(weights, answers, 1)
    return np.exp(log_softmax(total, 1)) if has_classes else total


def fit_pool(answers: np.ndarray, targets: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and the squared error of each pooled answer, which for classes is Brier's score.

    Args:
        answers: for classes, `log_answers`, of which the last is the prior's.
        rows: how many different rows they are of.
    """
    if has_classes := targets.ndim == 1:
        targets = np.eye(answers.shape[2])[targets]
    weights = (_class_weights if has_classes else _value_weights)(answers, targets, rows)
    return weights, ((pooled(weights, answers, has_classes) - targets) ** 2).sum(1)


def _class_weights(answers: np.ndarray, truth: np.ndarray, rows: int) -> np.ndarray:
    count = len(answers) - 1
    start, strength = np.append(np.full(count, 1 / count), 0), _PRIOR_STRENGTH / rows

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs, gap = log_softmax(np.tensordot(weights, answers, 1), 1), weights - start
        slopes = np.tensordot(answers, np.exp(logs) - truth, 2) / len(truth)
        return strength * gap @ gap / 2 - np.vdot(logs, truth) / len(truth), slopes + strength * gap

    bounds = [(0, None)] * count + [(None, None)]
    return scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, tol=1e-5).x


def _value_weights(answers: np.ndarray, truth: np.ndarray, rows: int) -> np.ndarray:
    errors = (answers - truth).reshape(len(answers), -1)
    gram = errors @ errors.T
    gram += np.diag(np.diag(gram) / rows + 1e-200)  # shares the weight between twins
    root = np.linalg.cholesky(gram / np.diag(gram).min()).T
    # Least |root w|² + (1 − Σw)² over w ≥ 0 is a multiple of least |root w|² on the simplex.
    weights = scipy.optimize.nnls(np.vstack([root, np.ones(len(root))]), np.eye(len(root) + 1)[-1])[
        0
    ]
    return weights / weights.sum()
