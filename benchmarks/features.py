"""The features built on the core, each on a small and a large problem."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import problems
from problems import KEY
from scipy import sparse
from timing import first_and_later, table

import bregmi as bm
from bregmi.sklearn import InformationProjection, KeywordGroups

# m, n, components, and rows of data.
SIZES = {"Small": (2, 16, 6, 300), "Large": (8, 256, 200, 10000)}


def calls(m, n, count, rows, folder):
    counter, atoms = problems.synthetic("Poisson", "Discrete", m, n, count)
    channel, mixture = problems.synthetic("Gaussian", "GaussianMixture", m, n, min(count, 20))
    X, y = map(np.asarray, mixture.sample(KEY, rows))
    batch = bm.Discrete.fit(KEY, X[:1000], y[:1000])
    words = sparse.random_array((rows, 40 * n), density=0.01, format="csr", rng=0).ceil()
    experiment = bm.Experiment(counter, atoms)
    near = mixture.map(np.eye(n // 8, n))
    shifted = near.replace(means=near.means + 0.1)
    csv, saved = Path(folder, "rows.csv"), Path(folder, "rows-design.bregmi")
    header = ",".join(["class", *(f"x{i}" for i in range(n))])
    np.savetxt(csv, np.column_stack([y, X]), "%.5g", ",", header=header, comments="")
    projection = InformationProjection(m, random_state=0)

    @jax.jit
    @jax.grad
    def leave_one_out(phi):
        options = {"target": "class", "method": "leave_one_out", "num_samples": 512}
        return bm.mutual_information(KEY, channel.replace(phi=phi), batch, **options)

    def online_round():
        phi = experiment.propose(KEY, target="class")
        return experiment.update(phi, np.ones(m)).posterior(KEY).mean

    def command(*arguments):
        line = [sys.executable, "-m", "bregmi", *map(str, arguments), "--overwrite"]
        return lambda: subprocess.run(line, cwd=folder, capture_output=True, check=True).returncode

    return {
        "Leave-one-out gradient": lambda: leave_one_out(channel.phi),
        "Online round": online_round,
        "`design_binary`": lambda: bm.design_binary(KEY, counter, atoms),
        "`design_masks`": lambda: bm.design_masks(KEY, atoms, num_masks=m, exposure=50 * m / n),
        "`mmse_matrix`": lambda: bm.mmse_matrix(KEY, channel, mixture),
        "`relative_entropy`, on n / 8 features": lambda: bm.relative_entropy(KEY, near, shifted),
        "`InformationProjection.fit`": lambda: projection.fit(X, y).components_,
        "`InformationProjection.predict`": lambda: projection.predict(X),
        "`KeywordGroups.fit`": lambda: KeywordGroups(m, random_state=0).fit(words, y).components_,
        "`bregmi design`": command("design", csv, "--label", "class", "-m", m),
        "`bregmi apply`": command("apply", saved, csv, "-o", "applied.csv"),
    }


def sweep():
    cells = {}
    for size in SIZES.values():
        jax.clear_caches()
        with tempfile.TemporaryDirectory() as folder:
            for name, call in calls(*size, folder).items():
                first, later = first_and_later(call, 1)
                cells.setdefault(name, []).append(f"{first:.1f} / {1e3 * later:,.0f}")
                print(name, cells[name], flush=True)
    return table(["Feature", *SIZES], [[name, *row] for name, row in cells.items()])
