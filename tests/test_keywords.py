import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from scipy.special import xlogy
from scipy.stats import binom, nbinom
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from bregmi.optimize.groups import WordModel, surrogate
from bregmi.sklearn import KeywordGroups
from bregmi.sklearn.held_out import information_bound

both_kinds = pytest.mark.parametrize("disjoint", [False, True])


def corpus(documents, classes=8, words=400, length=25, seed=0):
    """Class c favours words 10c to 10c + 9."""
    rng = np.random.default_rng(seed)
    profiles = 1 + 11.0 * (np.arange(words) // 10 == np.arange(classes)[:, None])
    y = np.arange(documents) % classes
    rates = rng.gamma(4, length / 4, (documents, 1)) * profiles[y] / profiles[0].sum()
    return sparse.csr_array(rng.poisson(rates)), y


@pytest.mark.slow
@parametrize_with_checks([KeywordGroups(4, max_iter=30, disjoint=each) for each in (False, True)])
def test_estimator_checks(estimator, check):
    check(estimator)


def random_model(rng, words=6, classes=3):
    weights = rng.dirichlet(np.ones(classes))
    contrasts = rng.normal(size=(words, classes))
    return WordModel(weights, contrasts, rng.uniform(0.5, 2, words), rng.uniform(size=words))


@given(st.integers(0, 10**6), st.floats(0, 1), st.booleans())
def test_gradient_matches_finite_differences(seed, rounding, disjoint):
    rng = np.random.default_rng(seed)
    model, probs, way = random_model(rng), rng.uniform(0.1, 0.3, (3, 6)), rng.normal(size=(3, 6))
    up, down = (surrogate(probs + h * way, model, rounding, disjoint)[0] for h in (1e-7, -1e-7))
    slope = np.vdot(surrogate(probs, model, rounding, disjoint)[1], way)
    assert slope == pytest.approx((up - down) / 2e-7, rel=1e-4, abs=1e-7)


def test_design_gives_no_credit_for_a_repeated_group():
    rng = np.random.default_rng(0)
    model, groups = random_model(rng), np.array([[1.0, 1, 0, 0, 1, 0], [0, 1, 1, 0, 0, 0]])
    once, twice = (surrogate(g, model, 1, False)[0] for g in (groups, np.tile(groups, (2, 1))))
    assert twice == pytest.approx(once, rel=1e-4)


@both_kinds
def test_a_group_for_each_class_nears_all_words(disjoint):
    (X, y), test = corpus(2400), corpus(2000, seed=1)
    model = KeywordGroups(8, disjoint=disjoint, random_state=0).fit(X, y)
    assert set(np.unique(model.components_)) == {0, 1}
    assert (model.components_.sum(0).max() == 1) == disjoint
    assert model.score(*test) > MultinomialNB().fit(X, y).score(*test) - 0.02
    assert all(0 <= word < 80 for top in model.top_words(count=5) for word in top)


def test_overlap_helps_where_groups_are_fewer_than_classes():
    (X, y), test = corpus(2400), corpus(2000, seed=1)
    models = (KeywordGroups(3, disjoint=each, random_state=0) for each in (False, True))
    overlapping, disjoint = (model.fit(X, y).score(*test) for model in models)
    assert overlapping > disjoint + 0.05


def test_repeated_words_are_not_fresh_evidence():
    """Eight groups of two words can hold no more than the two counts do."""
    rng, totals = np.random.default_rng(0), np.arange(80)[:, None]
    joint = np.stack(
        [nbinom.pmf(totals, 2, 0.5) * binom.pmf(totals.T, totals, p) / 2 for p in (0.8, 0.2)]
    )
    exact = np.log(2) + xlogy(joint, joint).sum() - xlogy(joint.sum(0), joint.sum(0)).sum()
    y = np.arange(40_000) % 2
    X = rng.poisson(rng.gamma(2, 1, (len(y), 1)) * np.array([[0.8, 0.2], [0.2, 0.8]])[y])
    model = KeywordGroups(8, random_state=0).fit(X, y)
    assert exact - 6 * model.information_stderr_ < model.information_ < exact < 0.26
    assert model.predict_proba([[1, 0]])[0, 0] == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_mean_nothing_give_no_information(seed):
    X, y = corpus(600, classes=2, words=3000, length=100, seed=seed)
    y = np.random.default_rng(seed).permutation(y)
    model = KeywordGroups(5, random_state=seed).fit(X, y)
    assert model.score(X, y) > 0.8  # the groups do overfit
    assert model.information_ == 0
    assert model.predict_proba(corpus(200, 2, 3000, 100, seed=9)[0]).max(1).mean() < 0.65


def test_information_agrees_with_fresh_rows():
    model = KeywordGroups(4, random_state=0).fit(*corpus(2400))
    fresh = model.information(*corpus(8000, seed=1))
    assert fresh - 5 * model.information_stderr_ < model.information_ < fresh < np.log(8)


def test_bound_credits_only_classes_that_were_held_out():
    labels, weights = np.arange(100) % 2, np.array([0.25, 0.25, 0.5])
    assert information_bound(np.zeros(100), labels, weights) == pytest.approx((np.log(2) / 2, 0))


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csr_matrix, sparse.coo_array])
def test_sparse_counts_equal_dense(layout):
    counts, y = corpus(200, classes=4, words=6000, length=300)
    dense = counts.toarray()
    dense[3], dense[:, 7] = 0, 0
    unseen = dense.copy()
    unseen[:, 7] = 5
    expected = KeywordGroups(5, max_iter=30, random_state=0).fit(dense, y)
    model = KeywordGroups(5, max_iter=30, random_state=0).fit(layout(dense), y)
    np.testing.assert_array_equal(model.components_, expected.components_)
    np.testing.assert_array_equal(model.transform(layout(unseen)), dense @ model.components_.T)
    probs = model.predict_proba(layout(unseen))
    assert np.isfinite(probs).all() and model.information_ == expected.information_
    np.testing.assert_array_equal(probs, expected.predict_proba(dense))


def test_counts_are_never_dense():
    X = sparse.random_array((20_000, 20_000), density=5e-4, format="csr", rng=0).ceil()
    tracemalloc.start()
    KeywordGroups(4, max_iter=3).fit(X, np.arange(20_000) % 3).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # dense, the counts would take 400 MB at one byte each


@given(
    arrays(np.int64, (12, 5), elements=st.sampled_from([0, 0, 1, 3, 10**12])).filter(np.any),
    st.integers(2, 12),
    st.integers(1, 7),
    st.booleans(),
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The number of unique classes")
def test_any_small_table_fits(X, classes, m, disjoint):
    before = X.copy()
    model = KeywordGroups(m, disjoint=disjoint, max_iter=20, random_state=0)
    probs = model.fit(X, np.arange(12) % classes).predict_proba(X)
    np.testing.assert_allclose(probs.sum(1), 1)
    np.testing.assert_array_equal(X, before)
    assert not model.components_[:, ~X.any(0)].any() and np.isfinite(model.word_scores_).all()


def test_pipeline_from_text_in_a_grid_search():
    topics = {"sport": ["goal", "match", "team"], "space": ["orbit", "moon", "rocket"]}
    pairs = [(k, pair) for k, words in topics.items() for pair in itertools.permutations(words, 2)]
    labels, texts = zip(*[(k, f"the {a} and {b}") for k, (a, b) in pairs], strict=True)
    pipeline = make_pipeline(CountVectorizer(), KeywordGroups(random_state=0))
    search = GridSearchCV(pipeline, {"keywordgroups__n_components": [2, 3]}, cv=2)
    restored = pickle.loads(pickle.dumps(search.fit(texts, labels)))
    assert list(restored.predict(["moon rocket", "team goal"])) == ["space", "sport"]


def test_data_frames_name_words_and_groups():
    X, y = corpus(300, classes=3, words=40)
    frame = pd.DataFrame(X.toarray(), columns=[f"w{j}" for j in range(40)])
    labels = pd.Series(np.array(["a", "b", "c"])[y])
    model = KeywordGroups(3, random_state=0).set_output(transform="pandas").fit(frame, labels)
    sums = model.transform(frame)
    assert list(sums) == ["keywordgroups0", "keywordgroups1", "keywordgroups2"]
    np.testing.assert_array_equal(model.predict_measured(sums), model.predict(frame))
    assert model.information(frame, labels) > 0.5
    for group, words in zip(model.components_, model.top_words(count=40), strict=True):
        assert sorted(words) == sorted(frame.columns[group == 1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_components": 0}, "n_components"),
        ({"n_components": 2.5}, "n_components"),
        ({"n_components": 10**6}, "n_components"),
        ({"disjoint": "no"}, "disjoint"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"max_iter": 0}, "max_iter"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        KeywordGroups(**options).fit(*corpus(40))


def test_bad_input():
    X, y = corpus(40)
    model = KeywordGroups(2, max_iter=3).fit(X, y)
    for call, cause in [
        (lambda: model.transform(-X), "Negative"),
        (lambda: model.predict_measured(np.ones((1, 3))), "2 groups"),
        (lambda: model.top_words(["a"]), "400 words"),
        (lambda: model.information(X, y + 1), "seen in fit"),
        (lambda: KeywordGroups().fit(0 * X, y), "all zero"),
        (lambda: KeywordGroups().fit(X, 0 * y), "two classes"),
        (lambda: KeywordGroups().fit(sparse.eye_array(40, 10**8), y), "words ×"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
