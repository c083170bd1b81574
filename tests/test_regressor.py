"""InformationRegressor against Bayes's rule and partial least squares."""

import pickle

import numpy as np
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GridSearchCV

from bregmi.sklearn import InformationProjection, InformationRegressor

BANDS = np.linspace(0, 1, 60)
SPECTRA = np.exp(-(((BANDS - np.linspace(0.1, 0.9, 6)[:, None]) / 0.15) ** 2))


def mixtures(rows, seed=0):
    """Spectra of six substances with standard normal amounts, in noise of deviation 0.2."""
    rng = np.random.default_rng(seed)
    amounts = rng.normal(size=(rows, 6))
    return rng.normal(amounts @ SPECTRA, 0.2), amounts


def rmse(guesses, truth):
    return np.sqrt(((guesses - truth) ** 2).mean(0))


@pytest.fixture(scope="module")
def fitted():
    X, amounts = mixtures(900)
    return InformationRegressor(2, steps=300, random_state=0).fit(X, amounts[:, 1:3] * [1, 1e4] + 7)


def test_a_linear_problem_gets_the_posterior(fitted):
    X, amounts = mixtures(4000, 1)
    deviations = np.sqrt(np.diag(np.linalg.inv(np.eye(6) + SPECTRA @ SPECTRA.T / 0.04)))[1:3]
    truth, deviations = amounts[:, 1:3] * [1, 1e4] + 7, deviations * [1, 1e4]
    guesses, bars = fitted.predict(X, return_std=True)
    np.testing.assert_allclose(rmse(guesses, truth), deviations, rtol=0.05)
    np.testing.assert_allclose(bars.mean(0), deviations, rtol=0.15)
    np.testing.assert_allclose((abs(guesses - truth) < 1.96 * bars).mean(0), 0.95, atol=0.03)


def test_a_saved_regressor_keeps_its_answers(fitted, tmp_path):
    X = mixtures(9, 1)[0]
    fitted.save(tmp_path / "model")
    for copy in InformationRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_array_equal(copy.predict(X, True), fitted.predict(X, True))
        Y = copy.transform(X)
        np.testing.assert_array_equal(copy.inverse_transform(Y), fitted.inverse_transform(Y))
    with pytest.raises(ValueError, match="other than an InformationProjection"):
        InformationProjection.load(tmp_path / "model")


def test_values_and_classes_go_to_the_right_estimator():
    X, amounts = mixtures(30)
    with pytest.raises(ValueError, match="Use InformationRegressor"):
        InformationProjection().fit(X, amounts[:, 0])
    with pytest.raises(ValueError, match="NaN"):
        InformationRegressor().fit(X, np.full(30, np.nan))
    with pytest.raises(ValueError, match="groups must have shape"):
        InformationRegressor().fit(X, amounts, groups=[1, 2])


@pytest.mark.slow
def test_transmitted_light_is_read_better_than_by_pls():
    absorbance, amounts = mixtures(2300)
    X, y = np.exp(-(amounts @ SPECTRA) / 2 - absorbance / 50), amounts[:, 2]
    pls = GridSearchCV(PLSRegression(), {"n_components": range(1, 12)}).fit(X[:300], y[:300])
    guesses = InformationRegressor(4, random_state=0).fit(X[:300], y[:300]).predict(X[300:])
    assert guesses.shape == (2000,)
    assert rmse(guesses, y[300:]) < 0.7 * rmse(pls.predict(X[300:]), y[300:])


@pytest.mark.slow
def test_error_bars_follow_the_light():
    rng = np.random.default_rng(0)
    amounts = rng.uniform(size=(4500, 6))
    X, y = amounts @ SPECTRA, amounts[:, 0] / amounts.sum(1)
    options = {"channel": "poisson", "photons": 2000, "brightness": "unknown", "random_state": 0}
    model = InformationRegressor(3, **options).fit(X[:500], y[:500])
    light = rng.gamma(2, 0.5, (4000, 1))
    Y = model.measure(light * X[500:] / X[500:].sum(1, keepdims=True) * X.sum(1).mean(), 0)
    guesses, bars = model.predict_measured(Y, return_std=True)
    is_dim, is_covered = light[:, 0] < np.median(light), abs(guesses - y[500:]) < 1.96 * bars
    assert bars[is_dim].mean() > 1.3 * bars[~is_dim].mean()
    np.testing.assert_allclose(
        [is_covered[is_dim].mean(), is_covered[~is_dim].mean()], 0.95, atol=0.03
    )


@pytest.mark.slow
def test_a_nuisance_is_kept_out_of_a_regression():
    rng = np.random.default_rng(0)
    y = rng.normal(size=400)
    X, nuisance = rng.normal(np.outer(y, [1, 3]), 0.1), rng.normal(size=(400, 2)) * [0.01, 20]
    model = InformationRegressor(1, noise=0.01, n_mixture=1, random_state=0)
    model.fit(X, y, nuisance=nuisance)
    np.testing.assert_allclose(model.components_, [[1, 0]], atol=0.02)
    assert model.score(X + nuisance, y) > 0.95
