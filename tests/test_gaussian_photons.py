"""Gaussian mixtures under photon noise, against quadrature over the light."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from light_quadrature import Reference

import bregmi as bm

pytestmark = pytest.mark.slow

LABELS = np.array([0, 1, 0])
MEANS = np.array([[0.3, 1.0, 0.0], [1.5, 0.2, 0.5], [2.0, 2.0, 1.0]])
COVS = np.array(
    [
        [[1.0, 0.5, 0.2], [0.5, 1.0, 0.0], [0.2, 0.0, 0.7]],
        [[0.6, -0.3, 0.0], [-0.3, 1.2, 0.3], [0.0, 0.3, 1.0]],
        [[1.5, 0.2, -0.4], [0.2, 0.5, 0.1], [-0.4, 0.1, 0.8]],
    ]
)
TARGETS = "signal", "class"


def model_of(counts, offset=0.0, overlap=0.2, dark=0.1, rows=2, **camera):
    """With no `offset`, a third of the first component's first row is clipped."""
    phi = np.array([[1, overlap, 0.1], [overlap, 1, 0.2]])[:rows]
    phi *= counts / (phi @ (MEANS + offset).mean(0)).sum()
    weights = np.array([0.3, 0.45, 0.25])
    return dict(phi=phi, dark=dark, weights=weights, means=MEANS + offset, covs=COVS, **camera)


def problem_of(model):
    weights = model["weights"] / model["weights"].sum()
    prior = bm.GaussianMixture(weights, model["means"], model["covs"], LABELS)
    if "read_noise" not in model:
        return bm.PoissonChannel(model["phi"], model["dark"]), prior
    well = jax.lax.stop_gradient(model.get("full_well"))
    camera = {"read_noise": model["read_noise"], "full_well": well}
    return bm.CameraChannel(model["phi"], model["dark"], gain=2.0, offset=5.0, **camera), prior


def reference_of(model, points=200):
    return Reference(model["phi"], model["means"], model["covs"], points)


def as_arrays(model):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), model)


@functools.partial(jax.jit, static_argnums=2)
def value_and_gradient(key, model, target):
    def information(model):
        return bm.mutual_information(key, *problem_of(model), target=target, num_samples=32768)

    return jax.value_and_grad(information)(model)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def check_information(key, model, names, targets=TARGETS):
    reference = reference_of(model)
    values = reference.information(**model, labels=LABELS)
    slopes = {name: reference.slopes(model, name, labels=LABELS) for name in names}
    errors = {}
    for target in targets:
        value, gradient = value_and_gradient(key, as_arrays(model), target)
        index = TARGETS.index(target)
        assert value == pytest.approx(values[index], rel=0.02)
        errors |= {(target, name): distance(gradient[name], slopes[name][index]) for name in names}
    assert max(errors.values()) < 0.05, errors


@pytest.mark.parametrize(
    ("counts", "offset", "overlap", "dark"),
    [
        (3, 0, 0.2, 0.1),
        (3, 0, 0.7, 0.1),
        (10, 0, 0.7, 3.0),
        (300, 0, 0.2, 0.1),
        (30, 0, 0.2, 0.0),
        (3, 7, 0.5, 0.1),
        (100, 7, 0.5, 0.1),
        (1000, 2.5, 0.2, 0.1),
        (300, 2.5, 0.2, 0.1),
        (300, 4, 0.5, 0.1),
        (1e4, 30, 0.5, 0.1),
        (1e6, 100, 0.5, 0.1),
    ],
)
def test_counts_match_quadrature(key, counts, offset, overlap, dark):
    check_information(key, model_of(counts, offset, overlap, dark), ["phi"])


@pytest.mark.parametrize(("counts", "offset"), [(20, 0), (1e4, 30)])
def test_gradients_reach_the_dark_current_and_the_prior(key, counts, offset):
    check_information(key, model_of(counts, offset), ["dark", "weights", "means", "covs"])


@pytest.mark.parametrize(
    ("counts", "offset", "full_well"), [(3, 0, 500.0), (30, 0, 20.0), (1e6, 100, 1e6)]
)
def test_a_camera_matches_quadrature(key, counts, offset, full_well):
    model = model_of(counts, offset, read_noise=1.5, full_well=full_well)
    check_information(key, model, ["phi", "read_noise"] if counts < 100 else ["phi"])


def test_a_repeated_row_is_one_row_with_all_the_light(key):
    """The pushed covariances are singular, and the sum of the two counts is sufficient."""
    for counts, offset in [(3, 2), (1e3, 3), (1e6, 100)]:
        single = model_of(counts, offset, rows=1)
        expected = reference_of(single, 2000).information(**single, labels=LABELS)
        double = single | {"phi": np.tile(single["phi"] / 2, (2, 1)), "dark": 0.05}
        found = [value_and_gradient(key, as_arrays(double), target)[0] for target in TARGETS]
        np.testing.assert_allclose(found, expected, rtol=0.02)


def test_many_rows_that_are_clipped_together_are_right_or_refused(key):
    def repeated(counts, offset):
        model = model_of(counts, offset, rows=1, dark=2.4)
        model |= {"weights": np.ones(1), "means": model["means"][:1], "covs": COVS[:1]}
        channel = bm.PoissonChannel(np.tile(model["phi"] / 24, (24, 1)), 0.1)
        return model, channel, bm.GaussianMixture([1.0], model["means"], COVS[:1])

    model, *problem = repeated(30, 3)
    expected = reference_of(model, 2000).information(**model, labels=LABELS[:1])[0]
    assert bm.estimate(key, *problem).value == pytest.approx(expected, rel=0.02)
    for counts in (3, 30):
        for seed in range(3):
            assert not bm.estimate(jax.random.key(seed), *repeated(counts, 0.3)[1:]).resolved


def test_what_float32_cannot_hold_is_refused_on_every_key():
    model = model_of(1e9, 3, overlap=1.0)
    model["phi"][1] = model["phi"][0]
    for seed in range(3):
        value, gradient = value_and_gradient(jax.random.key(seed), as_arrays(model), "signal")
        assert np.isnan(value) and np.isnan(gradient["phi"]).all()


def test_an_invalid_model_is_nan(key):
    model = model_of(30)
    assert np.isnan(value_and_gradient(key, as_arrays(model | {"dark": -1.0}), "signal")[0])
    assert np.isnan(value_and_gradient(key, as_arrays(model | {"covs": -COVS}), "signal")[0])


@pytest.mark.parametrize(
    ("model", "readings"),
    [
        (model_of(3), [[0, 0], [0, 3], [2, 1]]),
        (model_of(10, overlap=0.6, dark=2.0), [[1, 2], [2, 9], [8, 7]]),
        (model_of(300), [[0, 0], [0, 140], [90, 200]]),
        (model_of(1e6, 100), [[481e3, 519e3], [470e3, 515e3], [486e3, 521e3]]),
        (model_of(30, read_noise=1.5, full_well=20.0), [[-1.2, 0.4], [3.3, 21.0], [11.0, 17.5]]),
    ],
)
def test_posteriors_match_quadrature(key, model, readings):
    channel, prior = problem_of(as_arrays(model))
    is_camera, readings = "read_noise" in model, np.array(readings)
    belief = bm.posterior(key, channel, prior, 2 * readings + 5 if is_camera else readings)
    covariances, reference = belief.covariance, reference_of(model, 400)
    draws, labels = (np.asarray(each, float) for each in belief.sample_with_labels(key, 20000))
    for i, y in enumerate(readings):
        mean, cov, probs, log_evidence = reference.posterior(y, **model, labels=LABELS)
        # In units of the posterior's own spread, so that the measured directions count too.
        whitener = np.linalg.inv(np.linalg.cholesky(cov))
        found = [(belief.mean[i], covariances[i]), (draws[:, i].mean(0), np.cov(draws[:, i].T))]
        for (centre, spread), tolerance in zip(found, (0.03, 0.05), strict=True):
            np.testing.assert_allclose(whitener @ (centre - mean), 0, atol=tolerance)
            np.testing.assert_allclose(whitener @ spread @ whitener.T, np.eye(3), atol=0.05)
        np.testing.assert_allclose(belief.class_probs[i], probs, atol=0.005)
        assert labels[:, i].mean() == pytest.approx(probs[1], abs=0.015)
        log_gain = is_camera * 2 * np.log(2)
        assert belief.log_evidence[i] + log_gain == pytest.approx(log_evidence, abs=0.02)
