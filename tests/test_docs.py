"""The manual's examples and the notebooks run, offline, in an empty folder."""

import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import bregmi as bm
from bregmi.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What a page's examples must have shown when they end. A page that asserts for itself needs none.
CLAIMS = {
    "README.md": [
        "gradient.shape == (3, 32) and np.abs(gradient).max() > 0.01",
        "result.history[0] + 0.3 < result.estimate.value < np.log(8) + 0.01",
        "result.channel.phi.min() >= 0 and result.channel.phi.sum(0).max() < 1.0001",
    ],
    "binary.md": [
        "np.isin(result.masks, (0, 1)).all() and np.isclose(result.times.sum(), 2)",
        "0.7 < result.estimate.value < np.log(4)",
        "bm.estimate(key, channel, prior).value > 0.7",
    ],
    "files.md": [
        "(finished.channel.phi == bm.design(key, start, prior, steps=60).channel.phi).all()",
        "bm.load('filters.bregmi')['design'].status == 'finished'",
    ],
    "keywords.md": [
        "model.score(counts[1500:], labels[1500:]) > 0.9 and sums.shape == (500, 3)",
        "1 < model.information_ < np.log(4)",
    ],
    "layer.md": [
        "information(params, key, X, y) > 0.6",
        "information(params, key, X, rng.permutation(y)) < 0.05",
        "abs(result.params['centre'] - 0.62) < 0.02",
    ],
    "online.md": [
        "belief.class_probs[2] > 0.999",
        "accuracy[0] < accuracy[-1] and accuracy[-1] > 0.9",
    ],
    "performance.md": [
        "abs(bm.estimate(jax.random.key(0), channel, prior, mesh=mesh).value - 0.2118) < 0.01"
    ],
    "photon-counting.md": [
        "result.history[0] + 0.3 < result.estimate.value < np.log(4) + 0.01",
    ],
    "plots.md": ["plots.history(result).axes[0].lines and len(result.history) == 50"],
    "priors.md": ["bm.posterior(key, channel, topics, [5, 1]).class_probs[0] > 0.99"],
    "privacy.md": [
        "bm.mutual_information(key, result.channel, signal, target='nuisance')"
        " < bm.mutual_information(key, start, signal, target='nuisance') / 2",
    ],
    "sklearn.md": [
        "(classes == y_test).mean() > 0.8 and images.shape == X_test.shape",
        "(sensor.classes_[result.class_probs.argmax(1)] == classes[:5]).all()",
        "(filters.predict_measured(counts) == y_test).mean() > 0.7",
        "pipeline.score(wines + glare, kinds) > 0.95",
    ],
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out)
    claims = CLAIMS.get(page.name, [])
    assert claims or "\nassert " in "".join(examples(page))
    assert [claim for claim in claims if not eval(claim, namespace | {"np": np})] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_ci_runs_the_commands_that_open_the_readme():
    block = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
    script = (ROOT / ".ci" / "run").read_text("utf-8")
    for command in block.splitlines():
        assert command.startswith("python3 -m venv .venv && ") and f" {command}\n" in script


def test_the_version_is_printed_and_in_the_changelog(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bregmi {bm.__version__}\n"
    assert f"\n## {bm.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in bm.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_draw(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
