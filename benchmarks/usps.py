"""Coutts et al., section IV-D: measure USPS digits 0-4 while hiding the digits 5-9 added to them.

`python benchmarks/usps.py` prints held-out scores with the paper's settings and our defaults.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.fft import dctn
from timing import table

import bregmi as bm
from bregmi import datasets

NOISE, ROWS_PER_DIGIT = 1e-6, 500
PRIVATE = {"signal": 1.0, "nuisance": -1.0}
PAPER_DESIGN = {"optimizer": optax.sgd(0.01), "steps": 100, "num_samples": 500}
# The paper gives no regularisation, but 500 rows cannot fill three 256×256 covariances.
PAPER_FIT = {"regularization": 1e-3}
SCORES = ["accuracy for X", "accuracy for N", "error for X", "error for N"]


class Digits(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray  # from 0 within each source


def load(dct):
    """Training and test digits, each as (signal, nuisance)."""
    data = datasets.load("usps")
    X = (
        dctn(data.X.reshape(-1, 16, 16), axes=(1, 2), norm="ortho").reshape(-1, 256)
        if dct
        else data.X
    )

    def source(first, split, limit):
        chosen = [
            np.flatnonzero((data.y == first + c) & (data.split == split))[:limit] for c in range(5)
        ]
        chosen = np.concatenate(chosen)
        return Digits(X[chosen].astype(np.float32), data.y[chosen].astype(np.int32) - first)

    return [source(first, 0, ROWS_PER_DIGIT) for first in (0, 5)], [
        source(first, 1, None) for first in (0, 5)
    ]


def fit(key, training, **options):
    return [bm.GaussianMixture.fit(key, *digits, **options) for digits in training]


def pairs(rng, test, count):
    """Test digits to superpose, and the noise on up to 256 measurements of each sum."""
    chosen = [rng.integers(len(digits.rows), size=count) for digits in test]
    x, n = (Digits(d.rows[i], d.labels[i]) for d, i in zip(test, chosen, strict=True))
    return x, n, rng.normal(scale=NOISE**0.5, size=(count, 256)).astype(np.float32)


def random_channel(rng, m, nuisance):
    phi = rng.normal(size=(m, 256))
    return bm.GaussianChannel(phi * np.sqrt(m / (phi**2).sum()), NOISE, input_noise=nuisance)


def posteriors(prior, held_out, channel):
    x, n, noise = held_out
    y = (x.rows + n.rows) @ channel.phi.T + noise[:, : len(channel.phi)]
    return [bm.posterior(jax.random.key(0), channel, prior, y, target=t) for t in PRIVATE]


@jax.jit
def scores(prior, held_out, channel):
    """`SCORES`; the errors are those of eq 26."""
    accuracies, errors = [], []
    for belief, truth in zip(posteriors(prior, held_out, channel), held_out, strict=False):
        accuracies.append((belief.class_probs.argmax(-1) == truth.labels).mean())
        errors.append((((belief.mean - truth.rows) ** 2).sum(-1) / (truth.rows**2).sum(-1)).mean())
    return jnp.array(accuracies + errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="random starts to average over")
    repeats, rows = parser.parse_args().repeats, []
    settings = [
        ("random Φ", True, PAPER_FIT, None),
        ("the paper's settings", True, PAPER_FIT, PAPER_DESIGN),
        ("our defaults, on DCT coefficients", True, {}, {}),
        ("our defaults, on pixels", False, {}, {}),
    ]
    for name, dct, fit_options, design_options in settings:
        training, test = load(dct)
        prior, nuisance = fit(jax.random.key(0), training, **fit_options)
        runs = []
        for seed in range(repeats):
            rng = np.random.default_rng(seed)
            held_out, channel = pairs(rng, test, 4000), random_channel(rng, 8, nuisance)
            if design_options is not None:
                key = jax.random.key(seed)
                channel = bm.design(key, channel, prior, target=PRIVATE, **design_options).channel
            runs.append(scores(prior, held_out, channel))
        spreads = zip(np.mean(runs, 0), np.std(runs, 0), strict=True)
        rows.append([name, *(f"{mean:.3f} ± {spread:.3f}" for mean, spread in spreads)])
    print(table(["m = 8", *SCORES], rows))


if __name__ == "__main__":
    main()
