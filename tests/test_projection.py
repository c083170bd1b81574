"""InformationProjection as a scikit-learn estimator, and against independent references."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import softmax
from scipy.stats import poisson
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bregmi as bm
from bregmi.sklearn import InformationProjection, InformationRegressor, KeywordGroups


def project(m=2, **options):
    return InformationProjection(m, random_state=0, **options)


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True)
    return X, y, project().fit(X[::2], y[::2])


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[::2], y[::2], X[1::2], y[1::2]


@pytest.mark.slow
@parametrize_with_checks([InformationProjection(2, steps=100), InformationRegressor(2, steps=100)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_two_rows_beat_lda_on_digits(digits):
    X, y, test, truth = digits
    scores = [
        make_pipeline(first, KNeighborsClassifier(15)).fit(X, y).score(test, truth)
        for first in (project(), LinearDiscriminantAnalysis(n_components=2))
    ]
    assert scores[0] > scores[1] + 0.04  # a standard error is 0.015


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 3, 17])
def test_classes_that_differ_only_in_spread_are_found(m):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 20)), np.arange(1000) % 2
    X[y == 1, 7] *= 0.1
    assert project(m).fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.82  # Bayes gets 0.9


def test_the_exposed_model_agrees_with_the_decoder(wine):
    X, _, model = wine
    Y = model.transform(X)
    np.testing.assert_allclose(Y, X @ model.components_.T)
    result = bm.posterior(jax.random.key(0), model.channel_, model.prior_, Y)
    assert (result.class_probs.argmax(1) == model.predict(X)).mean() > 0.95
    assert ((result.mean - model.inverse_transform(Y)).var(0) / X.var(0)).mean() < 0.1
    np.testing.assert_allclose(model.transform(model.inverse_transform(Y)), Y, atol=1e-6)


def test_units_and_offsets_do_not_matter(wine):
    X, y, model = wine
    units = 10.0 ** np.linspace(-9, 9, X.shape[1])
    moved = (X + 1e7) * units
    other = project().fit(moved[::2], y[::2])
    assert other.score(moved[1::2], y[1::2]) >= max(model.score(X[1::2], y[1::2]) - 0.03, 0.94)
    error = other.inverse_transform(other.transform(moved)) / units - 1e7 - X
    assert (error.var(0) / X.var(0)).mean() < 0.6


def test_an_instrument_gets_orthonormal_rows_and_its_own_noise(wine):
    X, y, _ = wine
    model = project(noise=0.25).fit(X[::2], y[::2])
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(2), atol=1e-5)
    rows = np.tile(X, (30, 1))
    assert np.var(model.measure(rows, 0) - model.transform(rows)) == pytest.approx(0.25, rel=0.06)
    assert (model.predict_measured(model.measure(X, 0)) == y).mean() > 0.85


@pytest.mark.slow
def test_data_frames_strings_search_and_files(wine, tmp_path):
    X, y, _ = wine
    frame = pd.DataFrame(X, columns=[f"band {i}" for i in range(13)])
    names = pd.Series(np.array(["a", "b", "c"])[y])
    search = GridSearchCV(project(), {"method": ["random", "information"]}, cv=2).fit(frame, names)
    assert search.best_params_ == {"method": "information"} and search.best_score_ > 0.9
    model = search.best_estimator_.set_output(transform="pandas")
    assert list(model.transform(frame)) == ["informationprojection0", "informationprojection1"]
    model.save(tmp_path / "design")
    for copy in pickle.loads(pickle.dumps(model)), InformationProjection.load(tmp_path / "design"):
        np.testing.assert_array_equal(copy.predict_proba(frame), model.predict_proba(frame))
        assert set(copy.predict(frame)) == {"a", "b", "c"}
    bm.save(tmp_path / "other", {"phi": 1})
    with pytest.raises(ValueError, match="other than an InformationProjection"):
        InformationProjection.load(tmp_path / "other")


@pytest.mark.parametrize(
    "estimator",
    [
        project(),
        pytest.param(project(channel="poisson", brightness="unknown"), marks=pytest.mark.slow),
        KeywordGroups(2, random_state=0),
    ],
    ids=["gaussian", "poisson", "keywords"],
)
def test_other_values_trace_nothing(wine, caplog, estimator):
    X, y, _ = wine
    # Duplicates leave fewer clusters, and a dark row one atom fewer.
    other = 2 * X[[0, 70, 170]][y] * (np.arange(len(y)) > 0)[:, None]
    clone(estimator).fit(X, y).predict(X)
    with jax.log_compiles():
        clone(estimator).fit(other, y).predict(X[:7])
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
    assert any("tracing" in record.message for record in caplog.records)


@pytest.mark.slow
def test_outliers_are_left_out_but_a_distant_class_is_not(wine):
    X, y, _ = wine
    spoilt = X.copy()
    spoilt[0] *= 1e6
    spoilt[100, 7] = 1e9
    options = {"n_mixture": 1, "method": "pca"}
    clean, model = (project(**options).fit(rows) for rows in (np.delete(X, [0, 100], 0), spoilt))
    np.testing.assert_allclose(model.components_, clean.components_, atol=1e-8)
    X, y = np.vstack([X, X[:2] * 100]), np.append(y, [3, 3])
    assert (project().fit(X, y).predict(X[-2:]) == 3).all()


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
def test_sparse_rows_stay_sparse(labelled):
    rng, y = np.random.default_rng(0), np.arange(8000) % 2
    words = np.column_stack(
        [rng.integers(8000, size=(8000, 8)), 20 * y + rng.integers(20, size=8000)]
    )
    X = scipy.sparse.csr_array(
        (np.ones(words.size), (np.repeat(np.arange(8000), 9), words.ravel()))
    )
    model = project(n_mixture=1, noise=1e-3)
    tracemalloc.start()
    model.fit(X[500:], y[500:] if labelled else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 7500 * 8000 / 4
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(2), atol=1e-5)
    if labelled:
        assert model.score(X[:500], y[:500]) > 0.9
    else:
        seen = model.prior_.map(model.components_).covs[0]
        np.testing.assert_allclose(np.diag(seen), model.transform(X[500:]).var(0), rtol=0.05)


@pytest.mark.slow
def test_wide_sparse_rows_with_a_class_of_one():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    X = rng.poisson(0.01 + (np.arange(6000) // 20 == y[:, None]), (200, 6000)).astype(float)
    X[0], X[:, -1], y[1] = 0, 0, 2
    dense, sparse = (project().fit(rows[:150], y[:150]) for rows in (X, scipy.sparse.csr_array(X)))
    np.testing.assert_allclose(sparse.components_, dense.components_, atol=1e-6)
    assert sparse.score(scipy.sparse.csr_matrix(X[150:]), y[150:]) > 0.95
    assert np.isfinite(dense.inverse_transform(dense.transform(X))).all()


@pytest.mark.parametrize("rows", ["constant", "duplicates", "far apart", "outlier"])
def test_degenerate_rows(wine, rows):
    X, y, _ = wine
    X = {
        "constant": np.ones_like(X),
        "duplicates": X[[0, 70, 170]][y],
        "far apart": X + 1e6 * y[:, None],
        "outlier": np.vstack([1e6 * X[:1], X[1:]]),
    }[rows]
    model = project().fit(X[::2], y[::2])
    assert np.isfinite(model.predict_proba(X)).all()
    assert model.score(X[1::2], y[1::2]) >= (0.3 if rows == "constant" else 0.9)


def test_fewer_rows_than_features_need_no_regularization(wine):
    X, y = wine[0][::20], wine[1][::20]
    assert project(regularization=0).fit(X, y).score(X, y) == 1


def test_one_gaussian_without_labels_is_pca():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 4)) * [5, 3, 1, 1] + 100
    model = project(n_mixture=1).fit(X)
    _, sizes, axes = np.linalg.svd(X - X.mean(0), full_matrices=False)
    np.testing.assert_allclose(np.abs(model.components_), np.abs(axes[:2]), atol=1e-6)
    assert model.score(X) == pytest.approx((sizes[:2] ** 2).sum() / (sizes**2).sum(), abs=2e-3)
    with pytest.raises(ValueError, match="labels"):
        model.predict(X)


@pytest.mark.slow
def test_a_nuisance_is_suppressed():
    rng = np.random.default_rng(0)
    X, nuisance = rng.normal(size=(400, 2)) * [1, 3], rng.normal(size=(300, 2)) * [0.01, 2] + 5
    model = project(1, noise=0.01, beta=10, n_mixture=1).fit(X, nuisance=nuisance)
    np.testing.assert_allclose(model.components_, [[1, 0]], atol=0.02)
    rebuilt = model.inverse_transform(model.measure(X[:300] + nuisance, 0))
    assert np.std(rebuilt[:, 0] - X[:300, 0]) < 0.15 > abs(np.mean(rebuilt[:, 0] - X[:300, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("is_last", [True, False])
def test_a_nuisance_passes_through_the_scaler_of_a_pipeline(is_last):
    rng, units = np.random.default_rng(0), np.array([1, 1e-3])
    y = np.arange(400) % 2
    X = (rng.normal(size=(400, 2)) + np.outer(y, [4, 8]) + 50) * units
    nuisance = (rng.normal(size=(400, 2)) * [0.01, 40] + 5) * units
    model = project(1, noise=0.01, n_mixture=1)
    steps = [StandardScaler(with_mean=False), model, *[KNeighborsClassifier()] * (not is_last)]
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(*steps, transform_input=["nuisance"]).fit(X, y, nuisance=nuisance)
    np.testing.assert_allclose(model.components_, [[1, 0]], atol=0.02)
    assert model.score(pipeline[0].transform(X + nuisance), y) > 0.95


@pytest.mark.slow
def test_photon_filters(digits):
    X, y, test, truth = digits
    designed, pca = (
        project(6, channel="poisson", photons=100, dark_current=0.5, method=method).fit(X, y)
        for method in ("information", "pca")
    )
    phi = designed.components_
    assert phi.min() >= 0 and phi.sum(0).max() <= 1 + 1e-5
    scores = [(m.predict_measured(m.measure(test, 0)) == truth).mean() for m in (designed, pca)]
    assert scores[0] > scores[1] + 0.1
    # Bayes's rule with each training row as an atom, which is nearly the best in light this dim.
    counts, rates = designed.measure(test, 0), X @ phi.T * 100 / X.sum(1).mean() + 0.5
    weights = softmax(poisson.logpmf(counts[:, None], rates).sum(-1), 1)
    assert scores[0] > ((weights @ np.eye(10)[y]).argmax(1) == truth).mean() - 0.02
    errors = [np.mean((x - test) ** 2) for x in (designed.inverse_transform(counts), weights @ X)]
    assert errors[0] < 1.02 * errors[1]
    belief = bm.posterior(jax.random.key(0), designed.channel_, designed.prior_, counts)
    np.testing.assert_allclose(belief.class_probs, weights @ np.eye(10)[y], atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("brightness", ["known", "unknown"])
def test_probabilities_are_honest_in_bright_light(digits, brightness, tmp_path):
    X, y, test, truth = digits
    model = project(6, channel="poisson", photons=1e6, brightness=brightness, method="pca")
    model.fit(X, y).save(tmp_path / "design")
    probs = model.predict_proba_measured(counts := model.measure(test, 0))
    accuracy = (probs.argmax(1) == truth).mean()
    assert probs.max(1).mean() == pytest.approx(accuracy, abs=0.045)  # three standard errors
    loaded = InformationProjection.load(tmp_path / "design")
    np.testing.assert_array_equal(loaded.predict_proba_measured(counts), probs)


@pytest.mark.slow
def test_unknown_brightness_reads_the_shape_alone(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    shapes = np.array([[4, 2, 1], [1, 2, 4]])[y] * rng.uniform(0.9, 1.1, (80, 3))
    exposure = np.where(y, 3.0, 1.0)[:, None]  # misleads, as the test rows have the reverse
    model = project(channel="poisson", photons=200, brightness="unknown", method="pca")
    model.fit(shapes * exposure, y).save(tmp_path / "design")
    model = InformationProjection.load(tmp_path / "design")
    test = shapes * (4 - exposure)
    assert model.score(test, y) == 1
    np.testing.assert_allclose(model.inverse_transform(model.transform(test)), test, rtol=0.25)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_components": 14}, "n_features=13"),
        ({"n_components": 0}, "n_components"),
        ({"channel": "cauchy"}, "channel"),
        ({"noise": 0}, "noise"),
        ({"regularization": "none"}, "regularization"),
        ({"photons": 10}, "photons applies only"),
        ({"channel": "poisson", "noise": 1.0}, "noise applies only"),
        ({"channel": "poisson", "beta": 2.0}, "beta applies only with channel"),
        ({"read_noise": 1.0}, "read_noise applies only"),
        ({"brightness": 10}, "10% is 0.1"),
        ({"brightness": "unknown"}, "applies only with channel"),
        ({"drift": -1}, "drift"),
        ({"beta": 2.0}, "beta applies only with a nuisance"),
    ],
)
def test_bad_options_are_named(wine, options, cause):
    with pytest.raises(ValueError, match=cause):
        InformationProjection(**options).fit(*wine[:2])


def test_bad_rows_are_named(wine):
    X, y, model = wine
    with pytest.raises(ValueError, match="Negative values"):
        project(channel="poisson").fit(-X, y)
    with pytest.raises(ValueError, match="other units"):
        project().fit(X * 1e-30, y)
    with pytest.raises(ValueError, match="past the limit"):
        project().fit(scipy.sparse.eye_array(100, 2**21, format="csr"))
    with pytest.raises(ValueError, match="past the limit"):
        project().fit(scipy.sparse.eye_array(2**21, 600, format="csr"))
    with pytest.raises(ValueError, match="2 measurements"):
        model.inverse_transform(X)


@pytest.mark.slow
def test_digits_that_sum_to_one_are_classified():
    X, y = load_digits(return_X_y=True)
    X /= X.sum(1, keepdims=True)
    model = project(8, channel="poisson").fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.55
