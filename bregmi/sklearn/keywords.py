"""`KeywordGroups`: a few sets of words whose summed counts tell classes apart (Wang, VI-B)."""

import math
import os
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    check_non_negative,
    column_or_1d,
)
from threadpoolctl import threadpool_limits

from bregmi import storage
from bregmi.core.checks import as_count
from bregmi.optimize.groups import WordModel, design_groups
from bregmi.sklearn.files import description, restore_columns
from bregmi.sklearn.group_classifier import GroupClassifier
from bregmi.sklearn.held_out import information_bound, stratified_split
from bregmi.sklearn.inputs import all_or_nothing, group_numbers, validate_rows
from bregmi.sklearn.word_model import class_directions, fit_word_model

__all__ = ["KeywordGroups"]

MAX_GROUPS = MAX_CLASSES = 2048
# Of groups × words and of classes × words, the only dense arrays that grow with the vocabulary.
MAX_ENTRIES = 2**27
_SAVED_AS_THEY_ARE = ("classes", "word_scores", "information", "information_stderr", "n_iter")


class KeywordGroups(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """Groups of words or genes whose summed counts keep the most about a document's class.

    `transform` sums the counts in each group, and `predict` sees only those sums. Sparse counts
    are never made dense.

    Args:
        n_components: m, the number of groups.
        disjoint: whether a word may be in one group at most. Overlapping groups keep more.
        validation_fraction: the share of each class, or of `fit`'s `groups`, that is kept from
            the design, to calibrate probabilities and to measure `information_`.
        max_iter: steps of the design.
        random_state: seeds the start and the choice of held-out rows.

    Attributes:
        components_: (m, n) zeros and ones. A word that the design never saw is in no group.
        information_: nats that the groups hold about the class, at least. It is measured on the
            held-out rows, with two standard errors taken off, and is 0 if there are none.
        information_stderr_: that standard error.
        word_scores_: (m, n) how much each member adds to its group's message; 0 for the rest.
        classes_: the labels, sorted.
    """

    # With scikit-learn's metadata routing, a pipeline passes `groups` on without being asked.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    _columns: np.ndarray | None

    def __init__(
        self,
        n_components: int = 20,
        *,
        disjoint: bool = False,
        validation_fraction: float = 0.1,
        max_iter: int = 150,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.disjoint = disjoint
        self.validation_fraction = validation_fraction
        self.max_iter = max_iter
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Design the groups of words and their classifier from counts (documents, words).

        Args:
            y: each row's class.
            groups: a label for each row, such as its author or donor. Rows that share one are
                held out together or not at all.
        """
        count, steps = self._checked_options()
        X, y = validate_rows(self, X, y)
        X = _as_counts(X)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y must hold at least two classes, but it has only one class")
        as_count("the number of classes", len(classes), high=MAX_CLASSES)
        entries = max(count, len(classes)) * X.shape[1]
        as_count("words × the larger of groups and classes", entries, high=MAX_ENTRIES)

        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        held = _held_out(rng, labels, groups, self.validation_fraction)
        # The dense products are small, and idle BLAS threads spin on the cores that JAX needs.
        with threadpool_limits(1):
            directions = self._fit_words(rng, X[~held], labels[~held], count, steps)
            self.classes_, self.n_iter_ = classes, steps
            self._fit_classifier(X @ self.components_.T, labels, held, directions)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Each document's count in each group, (documents, m)."""
        return self._sums(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log probability of each of `classes_`, from the group counts of full rows."""
        sums = self._sums(X)
        return self._classifier.log_probs(sums)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, from the group counts of full rows."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class, from the group counts of full rows."""
        return self.predict_measured(self._sums(X))

    def predict_proba_measured(self, Y: Any) -> np.ndarray:
        """The probability of each of `classes_`, given group counts (documents, m)."""
        check_is_fitted(self)
        sums = check_array(Y, dtype=np.float64, ensure_non_negative=True, input_name="Y")
        if sums.shape[1] != (count := len(self.components_)):
            raise ValueError(
                f"Y must have a column for each of {count} groups, not {sums.shape[1]}"
            )
        return np.exp(self._classifier.log_probs(sums))

    def predict_measured(self, Y: Any) -> np.ndarray:
        """The most probable class, given group counts (documents, m)."""
        best = self.predict_proba_measured(Y).argmax(1)
        return self.classes_[best]

    def information(self, X: Any, y: Any) -> float:
        """The bound of `information_`, measured on rows that `fit` has not seen."""
        log_probs, y = self.predict_log_proba(X), column_or_1d(y)
        check_consistent_length(log_probs, y)
        if not np.isin(y, self.classes_).all():
            raise ValueError("y must hold only classes that were seen in fit")
        labels = np.searchsorted(self.classes_, y)
        own = log_probs[np.arange(len(labels)), labels]
        return information_bound(own, labels, np.bincount(labels) / len(labels))[0]

    def top_words(self, vocabulary: Any = None, *, count: int = 10) -> list[list[Any]]:
        """Each group's `count` most telling members, best first.

        Words are named by `vocabulary`, else by a DataFrame's columns, else by their index.
        """
        check_is_fitted(self)
        count = as_count("count", count)
        if vocabulary is None:
            vocabulary = getattr(self, "feature_names_in_", range(self.n_features_in_))
        names = np.asarray(vocabulary, object)
        if names.shape != (self.n_features_in_,):
            raise ValueError(f"vocabulary must list the {self.n_features_in_} words in order")
        scores = np.where(self.components_, self.word_scores_, -np.inf)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        return [names[top[scores[i, top] > -np.inf]].tolist() for i, top in enumerate(best)]

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fitted estimator in `bregmi.save`'s format, which holds no pickle."""
        check_is_fitted(self)
        content = description(self, "KeywordGroups") | {
            "components": self.components_.astype(bool),
            "classifier": vars(self._classifier),
        }
        fitted = {name: getattr(self, f"{name}_") for name in _SAVED_AS_THEY_ARE}
        storage.save(path, content | fitted, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        content = storage.load(path, allow_rounding=True)
        refusal = f"{path} holds something other than a KeywordGroups"
        if not isinstance(content, dict) or content.get("estimator") != "KeywordGroups":
            raise ValueError(refusal)
        try:
            estimator = cls(**content["params"])
            for name in _SAVED_AS_THEY_ARE:
                setattr(estimator, f"{name}_", content[name])
            estimator.components_ = content["components"].astype(float)
            estimator._classifier = GroupClassifier.restored(content["classifier"])
            restore_columns(estimator, content, estimator.components_.shape[1])
            estimator._check_shapes()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(refusal) from error
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "information_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _fit_words(
        self,
        rng: np.random.Generator,
        X: sparse.csr_array,
        labels: np.ndarray,
        count: int,
        steps: int,
    ) -> np.ndarray:
        """Choose each group's words. Returns the directions that the classifier may read."""
        words = np.flatnonzero(X.sum(0))
        if not len(words):
            raise ValueError("X must hold some counts, but its training rows are all zero")
        model = fit_word_model(X[:, words], labels, labels.max() + 1)
        members = design_groups(rng, model, count, disjoint=bool(self.disjoint), steps=steps)
        self.components_, self.word_scores_ = np.zeros((2, count, X.shape[1]))
        self.components_[:, words] = members
        self.word_scores_[:, words] = _word_scores(members, model)
        return class_directions(members, model)

    def _fit_classifier(
        self, sums: np.ndarray, labels: np.ndarray, held: np.ndarray, directions: np.ndarray
    ) -> None:
        self._classifier = GroupClassifier(sums[~held], labels[~held], directions)
        log_probs = self._classifier.calibrate(sums[held], labels[held])
        bound = information_bound(log_probs, labels[held], np.bincount(labels) / len(labels))
        self.information_, self.information_stderr_ = bound
        if held.any():  # the bound is about the groups, which have still not seen these rows
            self._classifier.fit(sums, labels)

    def _check_shapes(self) -> None:
        probs = self.predict_proba_measured(np.zeros((1, len(self.components_))))
        if (
            probs.shape[1] != len(self.classes_)
            or self.word_scores_.shape != self.components_.shape
        ):
            raise ValueError("its arrays do not fit together")

    def _checked_options(self) -> tuple[int, int]:
        if not isinstance(self.disjoint, bool | np.bool_):
            raise ValueError(f"disjoint must be True or False, not {self.disjoint!r}")
        fraction = self.validation_fraction
        if not isinstance(fraction, Real) or not 0 <= fraction < 1:
            raise ValueError(f"validation_fraction must be from 0 to below 1, not {fraction!r}")
        count = as_count("n_components", self.n_components, high=MAX_GROUPS)
        return count, as_count("max_iter", self.max_iter)

    def _sums(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return _as_counts(validate_rows(self, X, reset=False)) @ self.components_.T


def _as_counts(X: Any) -> sparse.csr_array:
    """One layout for all input, so that sparse and dense counts give identical results."""
    counts = sparse.csr_array(X, copy=True)
    counts.sum_duplicates()
    counts.eliminate_zeros()
    check_non_negative(counts, "KeywordGroups")
    return counts


def _held_out(
    rng: np.random.Generator, labels: np.ndarray, groups: Any, fraction: float
) -> np.ndarray:
    """A mask of the rows to keep from the design. Every class has some rows outside it."""
    if groups is None:
        return stratified_split(rng, labels, lambda size: int(fraction * size))
    group = group_numbers(groups, len(labels))
    count = group.max() + 1
    held = rng.permutation(count) < math.ceil(fraction * count)
    for label in np.setdiff1d(labels, labels[~held[group]]):
        held[group[np.argmax(labels == label)]] = False
    return held[group]


def _word_scores(groups: np.ndarray, model: WordModel) -> np.ndarray:
    """Each member's class contrast along its group's, in the word's own standard deviations."""
    messages = groups @ model.contrasts
    sizes = np.sqrt(messages**2 @ model.weights)[:, None]
    directions = messages * model.weights / np.where(sizes > 0, sizes, 1)
    return groups * (directions @ model.contrasts.T) / np.sqrt(model.variances)
