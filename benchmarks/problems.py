"""The problems that performance.py measures."""

import functools

import jax
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

import bregmi as bm
from bregmi import datasets

KEY = jax.random.key(0)


@functools.cache
def _digits(offline):
    if offline:
        X, y = load_digits(return_X_y=True)
        return ndimage.zoom(X.reshape(-1, 8, 8) / 16, (1, 2, 2), order=1).reshape(-1, 256), y
    data = datasets.load("usps")
    rows = np.concatenate(
        [np.flatnonzero((data.y == c) & (data.split == 0))[:500] for c in range(10)]
    )
    return data.X[rows], data.y[rows]


@functools.cache
def _digit_mixture(offline, first, last, components):
    X, y = _digits(offline)
    rows = (y >= first) & (y <= last)
    options = {"components": components, "regularization": 1e-3}
    return bm.GaussianMixture.fit(KEY, X[rows], y[rows].astype(int) - first, **options)


def digits(offline, m, components, nuisance=True):
    """Coutts et al., section IV-D, at a random Φ; or all ten digits with no input noise."""
    phi = np.random.default_rng(m).normal(size=(m, 256))
    phi *= np.sqrt(m / (phi**2).sum())
    if not nuisance:
        return bm.GaussianChannel(phi, 0.01), _digit_mixture(offline, 0, 9, components)
    noise = _digit_mixture(offline, 5, 9, components)
    return bm.GaussianChannel(phi, 1e-6, 0, noise), _digit_mixture(offline, 0, 4, components)


def spectra(offline, counts):
    """2,000 spectra as atoms, and 8 random filters that each count `counts` photons on average."""
    rng = np.random.default_rng(0)
    if offline:
        y = rng.integers(16, size=2000)
        rough = rng.normal(size=(16, 200))[y] + rng.normal(size=(2000, 200)) / 2
        X = np.exp(ndimage.gaussian_filter1d(rough, 10))
    else:
        data = datasets.load("indian_pines")
        rows = rng.choice(len(data.y), 2000, replace=False)
        X, y = data.X[rows].astype(float), data.y[rows]
    phi = rng.uniform(size=(8, 200))
    return bm.PoissonChannel(phi * counts / (X @ phi.T).mean()), bm.Discrete.fit(KEY, X, y)


def synthetic(channel, prior, m, n, count):
    """A random problem of any size; "noisy" is a Gaussian channel with 8 input-noise components."""
    rng = np.random.default_rng(0)

    def gaussians(kind, count, scale=1.0):
        if n <= 256 and count <= 100:
            roots = rng.normal(size=(count, n, n)) / n**0.5
            covs = scale**2 * roots @ roots.mT
        else:
            covs = bm.LowRank(scale * rng.normal(size=(count, n, 4)) / 2, scale**2 / 4)
        means = scale * rng.normal(size=(count, n)) / m**0.5
        return kind(np.full(count, 1 / count), means, covs, np.arange(count) % 5)

    weights, labels = np.full(count, 1 / count), np.arange(count) % 5
    source = {
        "Discrete": lambda: bm.Discrete(weights, rng.gamma(2, 0.5, (count, n)), labels),
        "GaussianMixture": lambda: gaussians(bm.GaussianMixture, count),
        "LogNormalMixture": lambda: gaussians(bm.LogNormalMixture, count, 0.3),
        "GammaTopics": lambda: bm.GammaTopics(
            weights, rng.dirichlet(np.ones(n), count), 4, 4 / n, labels
        ),
    }[prior]()
    if channel == "Poisson":
        return bm.PoissonChannel(rng.gamma(0.2, size=(m, n)) * 100 / n), source
    noise = gaussians(bm.GaussianMixture, 8) if channel == "noisy" else None
    return bm.GaussianChannel(rng.normal(size=(m, n)) / n**0.5, 0.5, 0, noise), source
