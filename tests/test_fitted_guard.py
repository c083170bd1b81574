"""A fitted prior gives calibrated posteriors, and its guard reaches designs and nothing else."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import bregmi as bm
from bregmi.core.covariance import dense
from bregmi.priors.padding import pad_components

# The first feature parts the classes best, unless the guard on it is added.
GUARDED = bm.GaussianMixture([0.5, 0.5], [[0, 0], [1, 1]], [[0.1, 1]] * 2, guard=[[100, 0]] * 2)
START = bm.GaussianChannel([[0.6, 0.8]], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "low_rank"])
@pytest.mark.parametrize(("rows", "gap"), [(1200, 0.05), (300, 0.1)])
def test_posteriors_are_calibrated(key, covariance, rows, gap):
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    known, new = order[:rows], order[1200:]
    prior = bm.GaussianMixture.fit(key, X[known], y[known], covariance=covariance)
    channel = bm.GaussianChannel(np.random.default_rng(0).normal(size=(8, 64)) / 8, 0.01)
    belief = bm.posterior(key, channel, prior, channel.sample(key, X[new]))
    probs = np.asarray(belief.class_probs)
    assert abs(probs.max(1).mean() - (probs.argmax(1) == y[new]).mean()) < gap
    variance = np.trace(belief.covariance, axis1=1, axis2=2).sum()
    assert 0.8 < variance / ((belief.mean - X[new]) ** 2).sum() < 1.4


def test_a_tight_component_borrows_nothing_from_a_wide_one(key):
    X = np.random.default_rng(0).normal(size=(2, 40, 2)) * np.array([0.01, 1])[:, None, None]
    prior = bm.GaussianMixture.fit(key, X.reshape(80, 2), np.arange(80) // 40, components=1)
    assert prior.covs[0].max() < 1e-3


def test_only_an_automatic_ridge_sets_a_guard(key):
    X = np.random.default_rng(0).lognormal(size=(30, 8))
    assert bm.GaussianMixture.fit(key, X, components=1, regularization=0.1).guard is None
    prior = bm.LogNormalMixture.fit(key, X, components=1)
    assert_allclose(prior.guarded().covs[0] - prior.covs[0], np.diag(prior.guard[0]), atol=1e-5)
    assert prior.guard.min() > 0 and prior.guarded().guard is None
    assert_array_equal(prior.map(np.eye(8)).guarded().source.covs, prior.guarded().covs)


@pytest.mark.parametrize("covs", [[1, 2], [np.eye(2)] * 2, bm.LowRank(np.ones((2, 2, 1)), [1, 2])])
@pytest.mark.parametrize("guard", [[[1, 2], [3, 4]], bm.LowRank(np.ones((2, 2, 1)), [1, 2])])
def test_a_guard_survives(covs, guard, tmp_path):
    prior = GUARDED.replace(guard=guard).replace(covs=covs)
    total = dense(prior.covs, 2) + dense(prior.guard, 2)
    bm.save(tmp_path / "prior", prior)
    for copy in (prior, bm.load(tmp_path / "prior"), pad_components(prior, 2)):
        assert_allclose(dense(copy.guarded().covs, 2), total)
    assert_allclose(dense(prior.guarded(0).covs, 2), dense(prior.covs, 2))
    H = np.array([[1.0, 2.0]])
    assert_allclose(prior.map(H).guarded().covs, H @ total @ H.T, rtol=1e-6)


def test_padding_repeats_a_guard():
    assert pad_components(GUARDED, 5).guard.shape == (5, 2)


@pytest.mark.slow
def test_a_design_ascends_with_the_guard_and_reports_without(key):
    result = bm.design(key, START, GUARDED, target="class", steps=100)
    wide = bm.design(key, START, GUARDED.guarded(), target="class", steps=100)
    assert_allclose(result.channel.phi, wide.channel.phi, atol=1e-4)
    assert abs(result.channel.phi[0, 0]) < 0.1
    stays = bm.design(key, START, GUARDED, target="class", steps=0).estimate
    given = bm.estimate(key, START, GUARDED, target="class")
    assert abs(stays.value - given.value) < 5 * np.hypot(stays.stderr, given.stderr)


@pytest.mark.slow
def test_input_noise_is_guarded_in_a_builder_too(key):
    noise = bm.GaussianMixture([1], [[0, 0]], [[0.1, 1]], guard=[[100, 0]])
    prior, start = bm.GaussianMixture([1], [[0, 0]], [1]), START.replace(input_noise=noise)

    def build(phi):
        return start.replace(phi=phi)

    for result in (
        bm.design(key, start, prior),
        bm.design(key, build, prior, params=START.phi, constraint=bm.constraints.energy(1)),
    ):
        assert abs(result.channel.phi[0, 0]) < 0.1
        assert_array_equal(result.channel.input_noise.covs, noise.covs)
        assert_allclose(result.estimate.value, np.log1p(1 / 1.01) / 2, atol=0.01)


@pytest.mark.slow
def test_online_and_binary_searches_use_the_guard(key):
    assert abs(bm.Experiment(START, GUARDED).propose(key, target="class")[0, 0]) < 0.1
    result = bm.design_binary(key, START, GUARDED, target="class", restarts=2, steps=20)
    assert_array_equal(result.masks, [[0, 1]])


def test_information_has_no_slope_in_a_guard(key):
    assert not jax.grad(bm.mutual_information, 2)(key, START, GUARDED).guard.any()
