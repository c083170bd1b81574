"""Property-based tests of what information must satisfy, whatever the problem."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import entr

import bregmi as bm

KEY = jax.random.key(0)
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds, decades = st.integers(0, 2**32 - 1), st.floats(-3, 3)


def gaussian(rng, snr):
    def mixture(count, labels):
        roots = rng.normal(size=(count, 3, 3)) * rng.uniform(0, 1, (count, 1, 1))
        weights, means = rng.dirichlet(np.ones(count)), rng.normal(size=(count, 3))
        return bm.GaussianMixture(weights, means, roots @ roots.swapaxes(1, 2), labels)

    prior, nuisance, phi = mixture(3, [0, 1, 1]), mixture(2, None), rng.normal(size=(2, 3))
    return lambda noise: bm.GaussianChannel(phi, noise / snr, input_noise=nuisance), prior


def poisson(rng, snr):
    prior = bm.Discrete(rng.dirichlet(np.ones(4)), rng.gamma(0.7, size=(4, 3)), [0, 1, 1, 2])
    phi = snr * rng.uniform(size=(2, 3))
    return lambda noise: bm.PoissonChannel(phi, snr * (noise - 1)), prior


def at_most(low, high):
    return low.value <= high.value + 5 * np.hypot(low.stderr, high.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("make", [gaussian, poisson])
@quick
@given(seed=seeds, level=decades, more=st.floats(1, 10))
def test_information_is_bounded_and_noise_never_helps(make, seed, level, more):
    channel, prior = make(np.random.default_rng(seed), 10**level)
    signal, label, noisier_signal, noisier_label = (
        bm.estimate(KEY, channel(noise), prior, target=target, num_samples=4096)
        for noise in (1.0, more)
        for target in ("signal", "class")
    )
    assert min(each.value for each in (signal, label, noisier_signal, noisier_label)) >= 0
    assert label.value <= entr(prior.class_weights).sum() + 1e-6
    assert at_most(label, signal)
    assert at_most(noisier_signal, signal) and at_most(noisier_label, label)


@settings(quick, max_examples=15)
@given(seed=seeds, level=decades)
def test_design_reaches_the_water_filling_optimum(seed, level):
    rng = np.random.default_rng(seed)
    root, phi, noise = rng.normal(size=(5, 5)), rng.normal(size=(3, 5)), rng.uniform(0.3, 3, 3)
    cov, noise = root @ root.T, noise * 10**level
    # The quietest detector takes the strongest direction.
    floors = np.sort(noise) / np.linalg.eigvalsh(cov)[:1:-1]
    energy = (phi**2).sum()
    water = brentq(lambda w: np.maximum(w - floors, 0).sum() - energy, 0, floors.max() + energy)
    optimum = np.log(np.maximum(water / floors, 1)).sum() / 2
    prior = bm.GaussianMixture([1.0], np.zeros((1, 5)), cov[None])
    reached = bm.design(KEY, bm.GaussianChannel(phi, noise), prior).estimate.value
    assert reached == pytest.approx(optimum, rel=1e-3)
