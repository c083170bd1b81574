"""How the files `learned_*.bregmi` were made. Like the others here, they are never written again.

They hold the decoders and estimators that the first release lacked. `learned_answers.npz` has the
measurements that each was given after loading, and its answers.
"""

from pathlib import Path

import numpy as np

from bregmi.sklearn import InformationProjection, InformationRegressor, KeywordGroups

HERE = Path(__file__).parent
CLASSES = {
    "camera": InformationProjection,
    "rows": InformationProjection,
    "values": InformationRegressor,
    "keywords": KeywordGroups,
}


def answers_of(name, Y):
    model = CLASSES[name].load(HERE / f"learned_{name}.bregmi")
    answers = {} if name == "keywords" else {"rows": model.inverse_transform(Y)}
    if name == "values":
        return answers | {"values": np.array(model.predict_measured(Y, return_std=True))}
    return answers if name == "rows" else answers | {"probs": model.predict_proba_measured(Y)}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.gamma(4.0, 2.0, (150, 5))
    values = np.column_stack([np.sin(X[:, 0] / 3) * X[:, 1], X[:, 2] / X.sum(1)])
    labels = np.where(abs(X[:, 0] - X[:, 1]) < 3, "near", "far")
    light = {"channel": "poisson", "photons": 2000, "read_noise": 1.5, "brightness": "unknown"}
    fits = {"camera": (light, labels), "rows": ({"n_mixture": 2}, None), "values": ({}, values)}
    saved = {}
    for name, cls in CLASSES.items():
        options, y = fits.get(name, ({}, labels))
        model = cls(3, random_state=0, **options).fit(X, y)
        model.save(HERE / f"learned_{name}.bregmi")
        Y = saved[f"{name}/Y"] = model.transform(X[:8])
        saved |= {f"{name}/{field}": answer for field, answer in answers_of(name, Y).items()}
    np.savez_compressed(HERE / "learned_answers.npz", **saved)
