"""How the files in this folder were made, by the release at commit 6d9da4d.

They stand for the files that users have, so they are never written again. `answers.npz` holds
the inputs that each was given after loading, and what that release answered.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
from scipy import sparse

import bregmi as bm
from bregmi.cli import main
from bregmi.sklearn import InformationProjection

HERE = Path(__file__).parent
KEY = jax.random.key(7)
rng = np.random.default_rng(0)
answers = {}


def record(name, **arrays):
    answers.update({f"{name}/{field}": np.asarray(value) for field, value in arrays.items()})


def record_estimator(name, X):
    fitted = InformationProjection.load(HERE / f"{name}.bregmi")
    rows = X[:8]
    measured = fitted.measure(rows, random_state=0)
    record(
        name,
        X=rows.toarray() if sparse.issparse(rows) else rows,
        measured=measured,
        components=fitted.components_,
        transform=fitted.transform(rows),
        inverse_transform=fitted.inverse_transform(measured),
    )
    if fitted.classes_ is not None:
        predicted = fitted.predict_measured(measured).astype(str)
        record(name, proba=fitted.predict_proba_measured(measured), predicted=predicted)


def write_estimators():
    y = np.arange(90) % 3
    X = rng.gamma(8.0, 0.25, size=(3, 6))[y] * rng.gamma(12.0, 1 / 12, size=(90, 6))
    wide = sparse.csr_array(rng.poisson(rng.gamma(0.3, 0.5, size=(2, 520))[y[:40] % 2]) * 1.0)
    frame = pd.DataFrame(X, columns=[f"band {i}" for i in range(6)])
    names = np.array(["oak", "ash", "elm"], object)[y]
    poisson = {"channel": "poisson", "photons": 60, "dark_current": 0.1}
    varieties = {
        "gaussian_classes": ({}, X, y, None),
        "gaussian_noise": ({"noise": 0.2}, X + 1e4, y, None),
        "gaussian_names": ({}, frame, names, None),
        "gaussian_signal": ({"n_mixture": 2}, X, None, None),
        "gaussian_nuisance": ({"noise": 0.1, "n_mixture": 2}, X, y, rng.normal(1, 0.3, (40, 6))),
        "gaussian_sparse": ({"n_mixture": 1}, wide, y[:40] % 2, None),
        "gaussian_pca": ({"method": "pca"}, X, y, None),
        "poisson_classes": (poisson, X, y, None),
        "poisson_bright": (poisson | {"photons": 1e5}, X, y, None),
        "poisson_signal": (poisson, X, None, None),
        "poisson_unknown": (poisson | {"brightness": "unknown"}, X, y, None),
        "poisson_random": (poisson | {"method": "random"}, X, y, None),
    }
    for name, (options, rows, labels, nuisance) in varieties.items():
        fitted = InformationProjection(2, random_state=0, **options)
        fitted.fit(rows, labels, nuisance=nuisance).save(HERE / f"{name}.bregmi")
        record_estimator(name, rows)
    with tempfile.TemporaryDirectory() as folder:
        frame.assign(wood=names).to_csv(f"{folder}/rows.csv", index=False)
        main(["design", f"{folder}/rows.csv", "--label", "wood", "-m", "2", "-o", f"{folder}/out"])
        (HERE / "command_line.bregmi").write_bytes(Path(folder, "out.bregmi").read_bytes())
    record_estimator("command_line", frame)


def problems():
    """(channel, prior) of each kind, on four features."""
    phi, weights = rng.uniform(0.1, 0.5, (2, 4)), [0.2, 0.3, 0.5]
    means, roots = rng.normal(size=(3, 4)), rng.normal(size=(3, 4, 4)) / 3
    covs = roots @ roots.mT + 0.05 * np.eye(4)
    noise = bm.GaussianMixture([0.5, 0.5], rng.normal(size=(2, 4)) / 2, [0.1, 0.3])
    counter = bm.PoissonChannel(phi, 0.1)
    return {
        "atoms": (counter, bm.Discrete(weights, rng.gamma(2.0, 2.0, (3, 4)), [0, 1, 1])),
        "gaussians": (
            bm.GaussianChannel(phi, 0.1, 0.5, noise),
            bm.GaussianMixture(weights, means, covs, [0, 1, 1]),
        ),
        "topics": (counter, bm.GammaTopics(weights, rng.dirichlet(np.ones(4), 3), 3.0, 0.2)),
        "lognormals": (counter, bm.LogNormalMixture(weights, 1 + means / 2, covs)),
    }


def write_designs(cases):
    options = {
        "default": ("atoms", {}),
        "restarts": ("gaussians", {"target": "class", "restarts": 2}),
        "adam": ("atoms", {"optimizer": optax.adam(0.02)}),
    }
    saved = {}
    for name, (case, extra) in options.items():
        paused = bm.design(KEY, *cases[case], steps=100, pause_at=10, **extra)
        finished = bm.design(KEY, *cases[case], steps=100, resume=paused, **extra)
        saved[name] = {"problem": cases[case], "paused": paused}
        record(f"design_{name}", phi=paused.channel.phi, history=paused.history[:])
        record(f"design_{name}", value=paused.estimate.value, final=finished.estimate.value)
    bm.save(HERE / "designs.bregmi", saved)


def write_posteriors(cases):
    y, saved = np.array([[3.0, 5.0], [8.0, 2.0]]), {}
    queries = {name: (name, {}) for name in cases}
    queries["nuisance"] = "gaussians", {"target": "nuisance"}
    for method in ("importance", "prior_draws", "laplace", "wang", "nuts"):
        queries[method] = "lognormals", {"method": method}
    for name, (case, options) in queries.items():
        belief = saved[name] = bm.posterior(KEY, *cases[case], y, **options)
        record(f"posterior_{name}", mean=belief.mean, covariance=belief.covariance)
        record(f"posterior_{name}", probs=belief.class_probs, log_evidence=belief.log_evidence)
    bm.save(HERE / "posteriors.bregmi", saved)


def write_masks(cases):
    channel, prior = cases["atoms"]
    saved = {
        "binary": bm.design_binary(KEY, channel, prior, restarts=1, steps=20),
        "mirrors": bm.design_masks(KEY, prior, num_masks=2, exposure=2.0, restarts=1, steps=20),
    }
    for name, result in saved.items():
        record(f"masks_{name}", masks=result.masks, phi=result.channel.phi)
        record(f"masks_{name}", value=result.estimate.value)
    bm.save(HERE / "masks.bregmi", saved | {"prior": prior})


def write_experiments(cases):
    saved = {}
    for name, own in ("atoms", {"dark_current": 0.5}), ("gaussians", {"noise_cov": 0.3}):
        channel, prior = cases[name]
        experiment = bm.Experiment(channel, prior, capacity=4).update(channel.phi, [2, 3])
        saved[name] = experiment = experiment.update([1, 0, 0, 1], 4, **own)
        now, later = experiment.posterior(KEY), experiment.update(np.eye(2, 4), [1, 2])
        record(f"experiment_{name}", phi=experiment.phi, y=experiment.y, mean=now.mean)
        record(f"experiment_{name}", log_evidence=now.log_evidence)
        record(f"experiment_{name}", later_mean=later.posterior(KEY).mean)
    bm.save(HERE / "experiments.bregmi", saved)


if __name__ == "__main__":
    write_estimators()
    cases = problems()
    for write in (write_designs, write_posteriors, write_masks, write_experiments):
        write(cases)
    np.savez_compressed(HERE / "answers.npz", **answers)
