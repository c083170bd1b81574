"""Tables on which a design is easily misled, each beside what a user would write instead."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import poisson
from sklearn.datasets import load_digits, load_wine, make_circles
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss

from bregmi.learning.detector import Detector
from bregmi.learning.pooling import fit_pool
from bregmi.learning.rows import split
from bregmi.learning.task import Task
from bregmi.sklearn import InformationProjection, KeywordGroups

slow = pytest.mark.slow


def project(m=2, **options):
    return InformationProjection(m, random_state=0, **options)


def accuracy(model, X, y):
    return (model.predict_measured(model.measure(X, 0)) == y).mean()


def error(model, X):
    return ((model.inverse_transform(model.measure(X, 0)) - X) ** 2).mean() / X.var(0).mean()


def peak(centre, width, bands):
    return np.exp(-(((np.linspace(0, 1, bands) - centre) / width) ** 2))


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[::2], y[::2], X[1::2], y[1::2]


@slow
def test_more_measurements_cost_nothing(digits):
    X, y, test, truth = digits
    few, many = (project(m).fit(X[:400], y[:400]) for m in (8, 48))
    assert many.score(test, truth) > few.score(test, truth) - 0.01
    assert error(many, test) < error(few, test) / 4
    assert many.predict_proba(test).max(1).mean() == pytest.approx(
        many.score(test, truth), abs=0.05
    )


@slow
def test_a_rare_class_is_recalled_as_well_as_by_lda():
    rng, y = np.random.default_rng(0), np.arange(20400) % 10 == 0
    X = rng.normal(size=(len(y), 100)) + 1.5 * np.outer(y, np.arange(100) < 4)
    models = InformationProjection(random_state=0), LinearDiscriminantAnalysis()
    ours, lda = (each.fit(X[:400], y[:400]).predict(X[400:]) for each in models)
    assert ours[y[400:]].mean() > min(lda[y[400:]].mean(), 0.6) - 0.02
    assert (ours == y[400:]).mean() > (lda == y[400:]).mean()


@slow
def test_few_noisy_spectra_do_as_well_as_the_baselines():
    rng, y = np.random.default_rng(0), np.arange(4180) % 8
    X = np.outer(0.8 * y, peak(0.4, 0.03, 256)) + rng.normal(size=(len(y), 256))
    X += np.outer(rng.normal(size=len(y)), peak(0.7, 0.2, 256))
    ours, pca = (project(4, method=m).fit(X[:180], y[:180]) for m in ("information", "pca"))
    assert ours.score(X[180:], y[180:]) > pca.score(X[180:], y[180:]) - 0.015 > 0.6


@slow
@pytest.mark.parametrize("kind", ["rounding", "stray"])
def test_a_dead_column_changes_nothing(kind):
    X, y = load_wine(return_X_y=True)
    column = (
        np.where(y == 0, 0.3, 0.1 + 0.2) if kind == "rounding" else 1e-7 * (np.arange(178) == 4)
    )
    plain, model = (project().fit(rows[::2], y[::2]) for rows in (X, np.column_stack([X, column])))
    assert not model.components_[:, -1].any()
    probs = model.predict_proba(np.column_stack([X, np.arange(178)]))
    np.testing.assert_allclose(probs, plain.predict_proba(X), atol=0.02)


@slow
def test_a_rare_strong_line_is_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 50))
    X[::120] += np.outer(rng.uniform(500, 1500, 50), peak(0.5, 0.03, 50))
    pca = PCA(2).fit(X[:3000])
    missed = ((pca.inverse_transform(pca.transform(X[3000:])) - X[3000:]) ** 2).mean()
    assert error(project().fit(X[:3000]), X[3000:]) < 1.05 * missed / X[3000:].var(0).mean() < 0.01


@slow
def test_more_light_never_hurts(digits):
    X, _, test, _ = digits
    models = (project(8, channel="poisson", photons=count) for count in (300, 1e4, 1e6))
    dim, middling, bright = (error(model.fit(X), test) for model in models)
    assert bright < 1.03 * middling < dim < 0.5


@slow
def test_a_labelled_design_reconstructs_as_well_as_least_squares():
    rng, y = np.random.default_rng(0), np.arange(1052) % 2
    shapes = np.stack([peak(centre, 0.1, 200) for centre in np.linspace(0, 1, 9)])
    X = (rng.normal(size=(len(y), 9)) + np.outer(y, np.eye(9)[4])) @ shapes
    X += 0.05 * rng.normal(size=X.shape)
    model = project(4).fit(X[:52], y[:52])
    Y = np.column_stack([model.transform(X), np.ones(len(X))])
    missed = ((Y[52:] @ np.linalg.lstsq(Y[:52], X[:52])[0] - X[52:]) ** 2).mean()
    assert error(model, X[52:]) < 1.02 * missed / X[52:].var(0).mean()


@slow
def test_a_class_on_a_line_and_classes_in_rings():
    rng, y = np.random.default_rng(0), np.arange(2400) % 2
    X = rng.normal(size=(len(y), 2))
    X[y == 1, 1] = X[y == 1, 0]
    assert project().fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.99
    X, y = make_circles(2400, noise=0.02, random_state=0)
    X = np.column_stack([X, rng.normal(size=(len(X), 6))])
    assert project().fit(X[:800], y[:800]).score(X[800:], y[800:]) > 0.97


@pytest.mark.parametrize("model", [project(steps=2), KeywordGroups(2, max_iter=2)])
def test_columns_named_by_numbers_must_keep_their_order(model, tmp_path):
    X, y = load_wine(return_X_y=True)
    frame = pd.DataFrame(X[::2], columns=np.linspace(400, 700, 13))
    model.fit(frame, y[::2]).save(tmp_path / "model")
    for each in model, type(model).load(tmp_path / "model"):
        np.testing.assert_array_equal(each.predict(frame), model.predict(X[::2]))
        for other in frame.iloc[:, ::-1], frame.set_axis(frame.columns + 5, axis=1):
            with pytest.raises(ValueError, match="in the same order"):
                each.predict(other)


def spectra(rows, seed=0):
    """Four classes, which differ in their brightness and, less, in their peaks."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 4
    lines = np.stack(
        [peak(0.3 + 0.02 * k, 0.06, 60) + 0.1 * k * peak(0.8, 0.1, 60) for k in range(4)]
    )
    return (1 + lines[y]) * (1 + 0.05 * y[:, None]) * rng.normal(1, 0.005, (rows, 60)), y


@slow
@pytest.mark.parametrize("kind", ["brightness", "drift", "tolerance"])
@pytest.mark.parametrize("channel", ["poisson", "gaussian"])
def test_a_design_withstands_the_variation_that_it_is_told_of(kind, channel):
    if (kind, channel) == ("tolerance", "gaussian"):
        with pytest.raises(ValueError, match="tolerance applies only"):
            project(tolerance=0.1).fit(*spectra(40))
        return
    (X, y), (test, truth), rng = spectra(400), spectra(2000, 1), np.random.default_rng(2)
    size = {"brightness": 0.2, "drift": 2.0, "tolerance": 0.05}[kind]
    if kind == "brightness":
        test *= rng.lognormal(0, size, (len(test), 1))
    if kind == "drift":
        test = np.stack([scipy.ndimage.shift(x, rng.normal(0, size), mode="nearest") for x in test])
    scores = []
    for told in {}, {kind: size}:
        light = {"photons": 1e5} if channel == "poisson" else {"noise": 1e-3}
        model = project(3, channel=channel, **light, **told).fit(X, y)
        Y = model.measure(test, 0)
        probs = model.predict_proba_measured(
            Y * rng.normal(1, size * (kind == "tolerance"), Y.shape)
        )
        scores.append((probs.argmax(1) == truth).mean())
    assert scores[1] > scores[0] + 0.05
    assert probs.max(1).mean() == pytest.approx(scores[1], abs=0.05)


@slow
def test_read_noise_and_dark_subtracted_rows(digits, tmp_path):
    X, y, test, truth = digits
    rng = np.random.default_rng(0)
    X, test = rng.normal(X, 0.5), rng.normal(np.tile(test, (10, 1)), 0.5)
    truth = np.tile(truth, 10)
    told, plain = (
        project(4, channel="poisson", photons=60, read_noise=s).fit(X, y) for s in (4, 0)
    )
    Y, rates = told.measure(test, 0), told.transform(test)
    assert Y.min() < 0 and ((Y - rates) ** 2).mean() == pytest.approx(rates.mean() + 16, rel=0.08)
    probs = told.predict_proba_measured(Y)
    assert probs.max(1).mean() == pytest.approx(accuracy(told, test, truth), abs=0.05)
    noisy = np.maximum(rng.normal(plain.measure(test, 0), 4), 0)
    assert log_loss(truth, probs) < log_loss(truth, plain.predict_proba_measured(noisy)) - 0.03
    told.save(tmp_path / "camera")
    loaded = InformationProjection.load(tmp_path / "camera")
    np.testing.assert_array_equal(loaded.predict_proba_measured(Y), probs)
    assert np.isfinite(told.predict_proba(rng.normal(0, 0.5, (5, 64)))).all()  # dark frames
    with pytest.raises(ValueError, match="Negative values"):
        told.predict(-test)


@slow
def test_replicates_in_groups_do_not_flatter_the_probabilities():
    rng, groups = np.random.default_rng(0), np.arange(300) // 5
    X = rng.normal(size=(60, 80))[groups] + 0.01 * rng.normal(size=(300, 80))
    unseen = rng.normal(size=(500, 80))
    honest, flattered = (project().fit(X, groups % 2, groups=g) for g in (groups, None))
    assert honest.predict_proba(unseen).max(1).mean() < 0.62
    assert flattered.predict_proba(unseen).max(1).mean() > 0.7


@given(st.integers(0, 2**16), st.integers(4, 60), st.booleans())
def test_folds_split_no_group_and_keep_every_class(seed, rows, has_groups):
    rng = np.random.default_rng(seed)
    classes = np.unique(rng.integers(5, size=rows), return_inverse=True)[1]
    groups = np.arange(rows) // 2 if has_groups else None
    task = Task(seed, np.zeros((rows, 1)), classes, groups, *[None] * 10)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        folds = split(task)
    if any("groups is ignored" in str(each.message) for each in said):
        assert all(set(classes[groups != group]) != set(classes) for group in groups)
        groups = None
    for kept, held in folds:
        assert set(classes[kept]) == set(classes)
        if len(held) < rows:
            assert sorted([*kept, *held]) == list(range(rows))
            assert groups is None or not set(groups[kept]) & set(groups[held])


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 2.0, 50.0])
def test_the_counts_of_training_are_nearly_poisson(rate):
    normals = np.random.default_rng(0).normal(size=100_000)
    counts = np.rint(Detector(True).read_smoothly(np.full(len(normals), rate), [normals, 0]))
    shares = np.bincount(counts.astype(int), minlength=200) / len(counts)
    assert np.abs(shares - poisson.pmf(np.arange(200), rate)).sum() / 2 < 0.04


def test_a_pool_weighs_independent_errors_by_their_precision():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(20_000, 1))
    answers = np.stack([rng.normal(truth, deviation) for deviation in (1, 2)])
    np.testing.assert_allclose(fit_pool(answers, truth, len(truth))[0], [0.8, 0.2], atol=0.015)


def test_a_failed_refit_leaves_the_estimator_as_it_was():
    X, y = load_wine(return_X_y=True)
    frame = pd.DataFrame(X[::2], columns=np.linspace(400, 700, 13))
    model = project(steps=2).fit(frame, y[::2])
    with pytest.raises(ValueError, match="one class"):
        model.fit(frame.iloc[:, ::-1], 0 * y[::2])
    with pytest.raises(ValueError, match="in the same order"):
        model.predict(frame.iloc[:, ::-1])


@slow
def test_a_private_design_is_judged_on_rows_that_it_has_not_seen():
    rng = np.random.default_rng(0)
    model = project(n_mixture=1, steps=100)
    model.fit(rng.normal(size=(60, 80)), np.arange(60) % 2, nuisance=rng.normal(0, 0.1, (60, 80)))
    assert model.predict_proba(rng.normal(size=(500, 80))).max(1).mean() < 0.65


@slow
def test_dark_frames_and_very_bright_rows_at_an_unknown_brightness():
    (X, y), (test, truth), rng = spectra(300), spectra(1000, 1), np.random.default_rng(0)
    X[:6], X[6:8] = rng.normal(1e-5, 0.01, (6, 60)), 100 * X[6:8]
    model = project(3, channel="poisson", photons=1e6, brightness="unknown").fit(X, y)
    assert accuracy(model, test, truth) > 0.95 and np.isfinite(model.predict_proba(X)).all()


@slow
@pytest.mark.parametrize("channel", ["gaussian", "poisson"])
@pytest.mark.parametrize(("rows", "n", "m"), [(2, 1, 1), (5, 200, 8), (30, 3, 3)])
def test_tiny_tables_are_reconstructed_sanely(channel, rows, n, m):
    X = np.random.default_rng(0).normal(100, 10, (rows + 200, n))
    model = project(m, channel=channel, steps=50).fit(X[:rows])
    assert error(model, X[rows:]) < 2.5
