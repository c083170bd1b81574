"""A design beside principal and random measurements, on rows that none of them has seen."""

from typing import NamedTuple

import jax
import numpy as np
from sklearn.base import clone

from bregmi.inference import estimate
from bregmi.sklearn.held_out import class_information, stratified_split
from bregmi.sklearn.projection import InformationProjection

_METHODS = {"designed": "information", "PCA": "pca", "random": "random"}
_MEASURED_ROWS = 1200  # a small test set is measured several times, to average out the noise
_DOUBT = 0.01  # mixed into the probabilities, so that one confident mistake cannot be infinite


class Outcome(NamedTuple):
    """A fitted sensor, its first measurement of each test row, and its scores."""

    sensor: InformationProjection
    measured: np.ndarray
    nats: float
    stderr: float
    accuracy: float | None
    error: float
    leak: float | None


def split(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of held-out rows: about `share` of each class, but never all of it."""
    rng = np.random.default_rng(seed)
    return stratified_split(rng, labels, lambda size: min(round(share * size), size - 1))


def compare(
    template: InformationProjection,
    X: np.ndarray,
    labels: np.ndarray | None,
    held: np.ndarray,
    nuisance: np.ndarray | None = None,
) -> dict[str, Outcome]:
    """Fit each method to the rows that are not `held`, and score it with noise on the others."""
    rng = np.random.default_rng(template.random_state)
    tested = np.tile(np.flatnonzero(held), max(_MEASURED_ROWS // held.sum(), 1))
    truth = seen = X[tested]
    if nuisance is not None:
        unseen = split(np.zeros(len(nuisance)), held.mean(), template.random_state)
        seen = truth + rng.choice(nuisance[unseen] if unseen.any() else nuisance, len(truth))
        nuisance = nuisance[~unseen]
    outcomes = {}
    for name, method in _METHODS.items():
        sensor = clone(template).set_params(method=method)
        if method != "information":
            sensor.set_params(beta=1.0)  # a baseline weighs nothing against the nuisance
        sensor.fit(X[~held], None if labels is None else labels[~held], nuisance=nuisance)
        measured = sensor.measure(seen, template.random_state)
        missed = ((sensor.inverse_transform(measured) - truth) ** 2).sum()
        error = missed / (((truth - X[~held].mean(0)) ** 2).sum() or 1.0)
        if labels is None:
            (nats, stderr), accuracy = _model_information(sensor, "signal"), None
        else:
            nats, stderr, accuracy = _class_scores(sensor, measured, labels[tested], held.sum())
        leak = None if nuisance is None else _model_information(sensor, "nuisance")[0]
        outcomes[name] = Outcome(
            sensor, measured[: held.sum()], nats, stderr, accuracy, error, leak
        )
    return outcomes


def _model_information(sensor: InformationProjection, target: str) -> tuple[float, float]:
    problem = jax.random.key(0), sensor.channel_, sensor.prior_
    result = estimate(*problem, target=target, num_samples=4096)
    return float(result.value), float(result.stderr)


def _class_scores(
    sensor: InformationProjection, measured: np.ndarray, labels: np.ndarray, rows: int
) -> tuple[float, float, float]:
    """The bound H(C) + E log q(C|Y) on I(C;Y), its standard error, and the accuracy."""
    assert sensor.classes_ is not None
    probs, classes = sensor.predict_proba_measured(measured), sensor.classes_.searchsorted(labels)
    weights = np.bincount(classes) / len(classes)
    own = (1 - _DOUBT) * probs[np.arange(len(classes)), classes] + _DOUBT * weights[classes]
    nats, stderr = class_information(np.log(own).reshape(-1, rows).mean(0), classes[:rows], weights)
    return max(nats, 0), stderr, (probs.argmax(1) == classes).mean()


def report(outcomes: dict[str, Outcome]) -> str:
    heading = f"{'':10}{'nats':>15}{'accuracy':>11}{'reconstruction error':>23}"
    lines = [heading + ("" if outcomes["designed"].leak is None else f"{'nuisance nats':>16}")]
    for name, each in outcomes.items():
        nats = f"{each.nats:.2f} +/- {each.stderr:.2f}"
        accuracy = "-" if each.accuracy is None else f"{each.accuracy:.1%}"
        leak = "" if each.leak is None else f"{each.leak:>16.2f}"
        lines.append(f"  {name:8}{nats:>15}{accuracy:>11}{each.error:>23.1%}{leak}")
    return "\n".join(lines)


def legend(labels: np.ndarray | None) -> str:
    nats = "I(signal; measurements) under the fitted prior"
    if labels is not None:
        shares = np.unique(labels, return_counts=True)[1] / len(labels)
        most = -shares @ np.log(shares)
        nats = f"a held-out lower bound on I(class; measurements), which is at most {most:.2f}"
    return f"nats: {nats}.\nreconstruction error: squared, as a share of the rows' variance."
