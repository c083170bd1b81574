import itertools
import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from scipy.special import xlogy
from scipy.stats import binom, nbinom
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import bregmi as bm
from bregmi.optimize.groups import WordModel, surrogate
from bregmi.sklearn import InformationProjection, KeywordGroups, keywords
from bregmi.sklearn.held_out import information_bound
from bregmi.sklearn.word_model import fit_word_model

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


@both_kinds
def test_gradient_matches_finite_differences(disjoint):
    """The surrogate stops gradients in two places, which must leave its slope as it is."""
    rng = np.random.default_rng(0)
    value_and_grad = jax.jit(jax.value_and_grad(surrogate), static_argnums=3)
    with jax.enable_x64(True):
        for rounding in 0.0, 0.4, 1.0:
            probs, way = rng.uniform(0.1, 0.3, (3, 6)), rng.normal(size=(3, 6))
            rest = random_model(rng), rounding, disjoint
            up, down = (value_and_grad(probs + h * way, *rest)[0] for h in (1e-7, -1e-7))
            slope = np.vdot(value_and_grad(probs, *rest)[1], way)
            assert slope == pytest.approx(float(up - down) / 2e-7, rel=1e-4, abs=1e-7)


def test_design_gives_no_credit_for_a_repeated_group():
    rng = np.random.default_rng(0)
    model, groups = random_model(rng), np.array([[1.0, 1, 0, 0, 1, 0], [0, 1, 1, 0, 0, 0]])
    once, twice = (
        jax.jit(surrogate, static_argnums=3)(g, model, 1, False)
        for g in (groups, np.tile(groups, (2, 1)))
    )
    assert float(twice) == pytest.approx(float(once), rel=1e-3)


@both_kinds
def test_many_more_groups_than_words(disjoint):
    """Their covariance is singular but for the jitter, and a failed factor would empty them."""
    X, y = corpus(300, classes=2, words=20)
    assert KeywordGroups(200, disjoint=disjoint, random_state=0).fit(X, y).score(X, y) > 0.95


def test_other_vocabularies_and_steps_compile_nothing(caplog):
    KeywordGroups(2, random_state=0).fit(*corpus(200))
    with jax.log_compiles():
        KeywordGroups(2, max_iter=7, random_state=1).fit(*corpus(150, words=450, seed=1))
    assert not caplog.records


def test_rare_words_are_trusted_only_where_they_tend_to_tell():
    rng, y = np.random.default_rng(0), np.arange(1000) % 4
    own = np.arange(1000) % 4 == y[:, None]

    def discount(rates):
        counts = rng.poisson(rates, own.shape)
        counts = sparse.csr_array(counts[:, counts.any(0)], dtype=float)
        poisson = counts.mean(0) / counts.data.mean() ** 2
        return np.median(fit_word_model(counts, y, 4).variances / poisson)

    assert discount(0.02 * own) < 2 and discount(0.005) > 5


def test_short_documents_near_all_words():
    """Naive Bayes is the true model here."""
    rng = np.random.default_rng(0)
    profiles = rng.gamma(0.7, size=(4, 2000)) / np.arange(20, 2020)
    y = np.arange(6000) % 4
    lengths = 1 + rng.poisson(rng.gamma(2, 4, len(y)))
    X = sparse.csr_array(rng.multinomial(lengths, (profiles / profiles.sum(1)[:, None])[y]))
    train, test = (X[:2000], y[:2000]), (X[2000:], y[2000:])
    score = KeywordGroups(20, random_state=0).fit(*train).score(*test)
    assert score > MultinomialNB().fit(*train).score(*test) - 0.03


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


@pytest.mark.slow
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


def test_copies_in_one_group_give_no_information():
    X, _ = corpus(60, classes=2, words=500, length=100)
    groups = np.repeat(np.arange(60), 10)
    X, y = X[groups], np.random.default_rng(0).permutation(np.arange(60) % 2)[groups]
    model = KeywordGroups(5, random_state=0)
    assert model.fit(X, y).information_ > 0.3
    assert model.fit(X, y, groups=groups.astype(str)).information_ == 0


@given(arrays(np.int64, (2, 20), elements=st.integers(0, 5)), st.sampled_from([0, 0.1, 0.5, 0.99]))
def test_groups_stay_whole_and_every_class_is_designed_for(table, fraction):
    labels, groups = table
    held = keywords._held_out(np.random.default_rng(0), labels, groups, fraction)
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels) and (fraction or not held.any())


def test_groups_are_routed_through_a_search():
    X, y = corpus(200)
    groups = np.arange(200) // 10
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(KeywordGroups(2, random_state=0), {}, cv=GroupKFold(2))
        found = search.fit(X, y, groups=groups).best_estimator_
    expected = KeywordGroups(2, random_state=0).fit(X, y, groups)
    np.testing.assert_array_equal(found.components_, expected.components_)


@pytest.mark.parametrize("named", [False, True])
def test_a_loaded_estimator_gives_the_same_answers(tmp_path, named):
    (X, y), path = corpus(200), tmp_path / "words.bregmi"
    if named:
        X = pd.DataFrame(X.toarray(), columns=[f"w{j}" for j in range(400)])
        y = pd.Series(y).map("class {}".format)
    model = KeywordGroups(2, random_state=0 if named else np.random.RandomState(0)).fit(X, y)
    model.save(path)
    loaded = KeywordGroups.load(path)
    assert bm.load(path)["estimator"] == "KeywordGroups" and set(vars(loaded)) == set(vars(model))
    assert loaded.get_params() == model.get_params() | {"random_state": 0 if named else None}
    for method in "transform", "predict", "predict_proba":
        np.testing.assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    assert loaded.top_words() == model.top_words() and loaded.information_ == model.information_
    assert list(loaded.get_feature_names_out()) == ["keywordgroups0", "keywordgroups1"]
    with pytest.raises(FileExistsError):
        loaded.save(path)
    loaded.save(path, overwrite=True)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "words.bregmi"
    with pytest.raises(NotFittedError):
        KeywordGroups().save(path)
    KeywordGroups(2, max_iter=3).fit(*corpus(200)).save(path)
    with pytest.raises(ValueError, match="InformationProjection"):
        InformationProjection.load(path)
    good = bm.load(path)
    changes = {"estimator": "InformationProjection"}, {"classes": np.arange(3)}, {"classifier": {}}
    for content in np.ones(3), {}, *(good | change for change in changes):
        bm.save(path, content, overwrite=True)
        with pytest.raises(ValueError, match="something other than a KeywordGroups"):
            KeywordGroups.load(path)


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
        (lambda: KeywordGroups().fit(X, y, y[1:]), "groups must have shape"),
        (lambda: KeywordGroups().fit(X, y, y * np.nan), "groups contains NaN"),
        (lambda: KeywordGroups().fit(0 * X, y), "all zero"),
        (lambda: KeywordGroups().fit(X, 0 * y), "two classes"),
        (lambda: KeywordGroups().fit(sparse.eye_array(40, 10**8), y), "words ×"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
