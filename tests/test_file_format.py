"""The files in version1/ stand for those that users have. They must keep their answers."""

from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from version1 import write_learned

import bregmi as bm
from bregmi.sklearn import InformationProjection

FOLDER = Path(__file__).with_name("version1")
KEY = jax.random.key(7)
ESTIMATORS = [
    path.stem
    for kind in ("gaussian", "poisson", "command")
    for path in sorted(FOLDER.glob(f"{kind}_*"))
]


def answers(name):
    """What the release that wrote the files answered."""
    with np.load(FOLDER / "answers.npz") as arrays:
        prefix = f"{name}/"
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.fixture(scope="module")
def saved():
    return bm.load(FOLDER / "objects.bregmi")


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_keep_their_answers(name, tmp_path):
    InformationProjection.load(FOLDER / f"{name}.bregmi").save(tmp_path / "again")
    then = answers(name)
    for path in (FOLDER / f"{name}.bregmi", tmp_path / "again"):
        fitted, X = InformationProjection.load(path), then["X"]
        if name in ("gaussian_names", "command_line"):
            X = pd.DataFrame(X, columns=[f"band {i}" for i in range(6)])
            assert list(fitted.feature_names_in_) == list(X.columns)
        assert_array_equal(fitted.components_, then["components"])
        assert_allclose(fitted.transform(X), then["transform"], rtol=1e-9)
        assert_allclose(fitted.measure(X, random_state=0), then["measured"], rtol=1e-9)
        rebuilt = fitted.inverse_transform(then["measured"])
        assert_allclose(rebuilt, then["inverse_transform"], rtol=0, atol=2e-3)
        assert (fitted.classes_ is None) == ("proba" not in then)
        if "proba" in then:
            probs = fitted.predict_proba_measured(then["measured"])
            assert_allclose(probs, then["proba"], atol=1e-3)
            predicted = fitted.predict_measured(then["measured"])
            assert_array_equal(predicted.astype(str), then["predicted"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("default", {}),
        ("restarts", {"target": "class", "restarts": 2}),
        ("adam", {"optimizer": optax.adam(0.02)}),
    ],
)
def test_paused_designs_end_as_well_as_they_did(name, options):
    saved, then = bm.load(FOLDER / "designs.bregmi")[name], answers(f"design_{name}")
    paused = saved["paused"]
    assert (paused.status, paused.estimate.value) == ("paused", then["value"])
    assert_array_equal(paused.channel.phi, then["phi"])
    resumed = bm.design(KEY, *saved["problem"], steps=100, resume=paused, **options)
    assert (resumed.status, len(resumed.history)) == ("finished", 100)
    assert_array_equal(resumed.history[:10], then["history"])
    assert resumed.estimate.value > then["final"] - 6 * resumed.estimate.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "error"),
    [
        *((name, 1e-4) for name in ("atoms", "gaussians", "nuisance", "topics")),
        # Covariances are computed when read, so a method that samples has about 1,000 new draws.
        *((name, 0.25) for name in ("lognormals", "importance", "prior_draws")),
        *((name, 0.25) for name in ("laplace", "wang", "nuts")),
    ],
)
def test_posteriors_keep_their_answers(name, error):
    belief, then = bm.load(FOLDER / "posteriors.bregmi")[name], answers(f"posterior_{name}")
    assert_array_equal(belief.mean, then["mean"])
    assert_array_equal(belief.class_probs, then["probs"])
    assert_array_equal(belief.log_evidence, then["log_evidence"])
    distance = np.linalg.norm(belief.covariance - then["covariance"])
    assert distance < error * np.linalg.norm(then["covariance"])


@pytest.mark.parametrize("name", ["binary", "mirrors"])
def test_masks_keep_their_information(name, tmp_path):
    saved, then = bm.load(FOLDER / "masks.bregmi"), answers(f"masks_{name}")
    result = saved[name]
    assert_array_equal(result.channel.phi, then["phi"])
    now = bm.estimate(KEY, result.channel, saved["prior"])
    assert result.estimate.value == then["value"]
    assert abs(now.value - then["value"]) < 4 * np.hypot(now.stderr, result.estimate.stderr)
    result.export(tmp_path / "masks.csv")
    table = np.loadtxt(tmp_path / "masks.csv", delimiter=",", skiprows=1)
    assert_array_equal(table[:, -4:], then["masks"])


@pytest.mark.parametrize("name", ["atoms", "gaussians"])
def test_experiments_keep_their_answers(name):
    experiment, then = bm.load(FOLDER / "experiments.bregmi")[name], answers(f"experiment_{name}")
    assert_array_equal(experiment.phi, then["phi"])
    assert_array_equal(experiment.y, then["y"])
    belief = experiment.posterior(KEY)
    assert_allclose(belief.mean, then["mean"], atol=1e-4)
    assert_allclose(belief.log_evidence, then["log_evidence"], rtol=1e-4)
    later = experiment.update(np.eye(2, 4), [1, 2])
    assert_allclose(later.posterior(KEY).mean, then["later_mean"], atol=1e-4)


def test_estimates_without_a_verdict_are_judged_by_their_bounds():
    estimate = bm.load(FOLDER / "designs.bregmi")["default"]["paused"].estimate
    assert estimate.is_resolved is None and estimate.resolved
    assert estimate.num_samples.shape == () and estimate.num_samples == 16 * 512


@pytest.mark.parametrize("name", write_learned.CLASSES)
def test_learned_decoders_keep_their_answers(name):
    with np.load(FOLDER / "learned_answers.npz") as then:
        for field, answer in write_learned.answers_of(name, then[f"{name}/Y"]).items():
            assert_allclose(answer, then[f"{name}/{field}"], rtol=1e-4, atol=1e-4)
