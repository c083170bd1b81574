"""The log-loss of labelled rows and its closed-form gradient, against a plain restatement."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import make_classification

from bregmi.optimize.log_loss import Loss, Sample
from bregmi.sklearn import InformationProjection

NOISE, LOSS = 0.3, Loss(1.5, 0.2)


def restated(directions, x, clusters, labels, draws):
    phi, triangle = np.linalg.qr(directions)
    repeats, m = len(draws) // len(x), directions.shape[1]
    y = np.tile(x @ phi * np.sign(np.diag(triangle)), (repeats, 1)) + NOISE**0.5 * draws
    sizes, clusters = np.bincount(clusters), np.tile(clusters, repeats)
    parts = [y[clusters == k] for k in range(len(labels))]
    covs = np.array([np.atleast_2d(np.cov(part.T, bias=True)) for part in parts])
    pooled = np.average(covs, 0, sizes)
    logits = [
        multivariate_normal(part.mean(0), (size * cov + (m + 1) * pooled) / (size + m + 1)).logpdf(
            y
        )
        + np.log(size)
        for part, cov, size in zip(parts, covs, sizes, strict=True)
    ]
    probs = softmax(LOSS.sharpness * np.array(logits), 0)
    return -np.log((probs * (labels[:, None] == labels[clusters])).sum(0) + LOSS.floor).mean()


@pytest.mark.parametrize("m", [1, 2, 4])
def test_value_and_gradient(m):
    rng, labels = np.random.default_rng(m), np.array([0, 0, 1, 2])
    clusters = np.repeat(np.arange(4), [30, 12, 1, 7])
    x = rng.normal(size=(50, 5)) * rng.uniform(0.3, 2, (4, 5))[clusters] + np.eye(5)[clusters]
    sample, directions = Sample(rng, x, clusters, labels, m), rng.normal(size=(5, m))
    problem = x, clusters, labels, sample.draws.T
    value, gradient = sample.value_and_gradient(directions, NOISE, LOSS)
    assert value == pytest.approx(restated(directions, *problem), abs=1e-4)
    differences = [
        restated(directions + step, *problem) - restated(directions - step, *problem)
        for step in 1e-5 * np.eye(5 * m).reshape(-1, 5, m)
    ]
    np.testing.assert_allclose(gradient.ravel(), np.array(differences) / 2e-5, atol=1e-4)


def test_classes_of_several_clusters_are_found():
    options = {"n_informative": 2, "n_redundant": 0, "class_sep": 3, "flip_y": 0, "shuffle": False}
    X, _ = make_classification(1200, 12, random_state=0, **options)
    y = X[:, 0] * X[:, 1] > 0  # the classes share their mean
    assert (
        InformationProjection(2, random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    )
