"""Other ways to group words: Wang's section VI-B, its rivals, and `sib-clustering`.

Each takes (counts, labels, m, seed) and returns a binary matrix (m, words).
"""

import warnings

import jax
import numpy as np
import optax
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

import bregmi as bm

DENSITY = 0.05
PRIOR = 0.1  # the paper's Dirichlet concentration, and its Gamma shape and rate


def class_totals(counts, labels):
    return (counts.T @ np.eye(labels.max() + 1)[labels]).T


def profiles(counts, labels):
    return normalize(class_totals(counts, labels) + PRIOR, "l1")


def map_classes(phi, counts, labels, sums):
    """The paper's classifier (eq 54 to 56) on the group counts `sums`, with γ integrated out."""
    rates = profiles(counts, labels) @ phi.T
    scores = sums @ np.log(np.where(rates > 0, rates, 1)).T + np.log(np.bincount(labels))
    scores -= np.outer(PRIOR + sums.sum(1), np.log(PRIOR + rates.sum(1)))
    return scores.argmax(1)


def random(counts, labels, m, seed):
    return np.random.default_rng(seed).random((m, counts.shape[1])) < DENSITY


def random_orthogonal(counts, labels, m, seed):
    return np.random.default_rng(seed).integers(m, size=counts.shape[1]) == np.arange(m)[:, None]


def nmf(counts, labels, m, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = NMF(m, init="nndsvda", random_state=seed)
        factors = model.fit(normalize(counts.astype(np.float32), "l1")).components_
    return factors > np.quantile(factors, 1 - DENSITY, axis=1, keepdims=True)


def sib(counts, labels, m, seed):
    from sib import SIB  # pip install sib-clustering

    totals = class_totals(counts, labels).T
    seen = totals.any(1)
    clusters = np.full(len(totals), -1)
    model = SIB(m, uniform_prior=False, random_state=seed)
    clusters[seen] = model.fit(sparse.csr_matrix(totals[seen])).labels_
    return clusters == np.arange(m)[:, None]


# The largest entry of M moves by 0.1 in each step.
PAPER_STEP = optax.stateless_with_tree_map(lambda slope, _: -0.1 * slope / abs(slope).max())


def paper(counts, labels, m, seed, shape=PRIOR, rate=PRIOR):
    weights = np.bincount(labels) / len(labels)
    prior = bm.GammaTopics(weights, profiles(counts, labels), shape, rate)
    logits = np.random.default_rng(seed).normal(0, 0.01, (m, counts.shape[1]))
    result = bm.design(
        jax.random.key(seed),
        bm.LogisticLink(bm.PoissonChannel(np.ones_like(logits))),
        prior,
        target="class",
        params={"logits": logits},
        optimizer=PAPER_STEP,
        steps=500,
        num_samples=500,
        progress=False,
    )
    return np.asarray(result.params["logits"]) > 0


def paper_fitted_lengths(counts, labels, m, seed):
    """The paper's prior expects one word in a document. This one matches the real lengths."""
    lengths = counts.sum(1)
    rate = lengths.mean() / lengths.var()
    return paper(counts, labels, m, seed, lengths.mean() * rate, rate)
