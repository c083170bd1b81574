"""version1.bregmi stands for the files that users have. It must keep opening: never rewrite it."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bregmi as bm

KEY = jax.random.key(7)


@pytest.fixture(scope="module")
def saved():
    return bm.load(Path(__file__).with_name("version1.bregmi"))


def test_plain_values(saved):
    plain = saved["plain"]
    assert plain[:7] == [None, True, 2**70, 0.1, -np.inf, 1 + 2j, {3: ("é",)}]
    assert_array_equal(plain[7], np.array([0.1, 1e300]), strict=True)
    assert_array_equal(plain[8], np.array(["a", 1], object), strict=True)
    assert_array_equal(plain[9], np.int16(5), strict=True)
    assert plain[10] == KEY


def test_priors(saved):
    atoms, gaussians, lognormals, topics = saved["priors"]
    assert type(atoms) is bm.Discrete and atoms.num_classes == 3
    assert_array_equal(atoms.weights, [0.25, 0.75])
    assert_array_equal(atoms.labels, [1, 0])
    assert_array_equal(atoms.atoms, [[1, 4], [3, 1]])
    assert type(gaussians) is bm.GaussianMixture and gaussians.given_labels is None
    assert_array_equal(gaussians.means, [[0, 1]])
    assert_array_equal(gaussians.covs.factors, [[[1], [2]]])
    assert gaussians.covs.diagonal == 0.5
    assert type(lognormals) is bm.LogNormalMixture
    assert_array_equal(lognormals.covs, [[[2, 1], [1, 2]]])
    assert type(topics) is bm.GammaTopics
    assert_array_equal(topics.profiles, [[0.25, 0.75]])
    assert np.all(topics.shape == 2) and np.all(topics.rate == 0.5)


def test_channels_and_constraints(saved):
    poisson, gaussian = saved["channels"]
    assert_array_equal(poisson.rates(np.ones(2)), [3.25])
    assert_array_equal(gaussian.phi, [[1j, 2]])
    assert (gaussian.noise_cov, gaussian.noise_mean) == (0.5, 1)
    assert_array_equal(gaussian.input_noise.means, [[0, 1]])
    projected = [constraint([[3, -4]]) for constraint in saved["constraints"]]
    expected = [[2, 0], [1.2, -1.6], [3, 0], [0.6, -0.8], [1, 0], [0.6, -0.8]]
    assert_allclose(np.concatenate(projected), expected, atol=1e-6)


def test_the_paused_design_goes_on(saved):
    paused = saved["design"]
    assert (paused.status, len(paused.history), paused.estimate.method) == ("paused", 2, "exact")
    problem = KEY, saved["channels"][0], saved["priors"][0]
    resumed = bm.design(*problem, optimizer=optax.sgd(1.0), steps=5, num_samples=32, resume=paused)
    assert_array_equal(resumed.history[:2], paused.history[:])
    assert resumed.status == "finished" and resumed.estimate.value > paused.estimate.value


def test_the_experiment_goes_on(saved):
    experiment = saved["experiment"].update([0, 1], 2)
    assert_array_equal(experiment.phi, [[1, 0], [0, 1]])
    assert_array_equal(experiment.y, [3, 2])
    assert experiment.log.channel.dark_current[0] == 0.25


def test_other_results(saved):
    belief, draws, online, masks, link, mirrors = saved["results"]
    assert belief.method == "exact" and belief.query.y == 6
    assert_allclose(belief.mean, belief.class_probs[:2] @ np.array([[3, 1], [1, 4]]), rtol=1e-6)
    assert (draws.x.shape, draws.y.shape, online.mean.shape) == ((2, 2), (2, 1), (1, 2))
    assert_array_equal(masks.masks * masks.times[:, None], masks.channel.phi)
    assert link.rounded and (mirrors.exposure, mirrors.dark_rate) == (2, 0.5)
