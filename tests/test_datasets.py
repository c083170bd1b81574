"""The loaders, on local files and stand-ins for the public sources."""

import io
import sys
import tarfile
import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.datasets
from scipy import sparse

from bregmi.datasets import load, sources

LABELS = {"y": np.array([0, 1]), "class_names": np.array(["a", "b"])}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.delenv("BREGMI_DATA", raising=False)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "POLARITY_URL", (tmp_path / "reviews.tar.gz").as_uri())
    monkeypatch.setattr(sources, "PBMC_URL", (tmp_path / "cells.RData").as_uri())
    monkeypatch.setattr(sklearn.datasets, "fetch_openml", None)
    monkeypatch.setattr(sklearn.datasets, "fetch_20newsgroups", None)


def test_folder(tmp_path, monkeypatch):
    counts = sparse.csr_array([[0, 2, 0], [1, 0, 0]])
    parts = {part: getattr(counts, part) for part in ("data", "indices", "indptr", "shape")}
    np.savez(tmp_path / "pbmc.npz", **parts, **LABELS, vocabulary=["x", "y", "z"], y_fine=[1, 0])
    np.savez(tmp_path / "usps.npz", X=np.eye(2), split=[0, 1], **LABELS)
    digits = load("usps", folder=tmp_path)
    assert digits.vocabulary is None and list(digits.split) == [0, 1]
    monkeypatch.setenv("BREGMI_DATA", str(tmp_path))
    cells = load("pbmc")
    assert (counts != cells.X).nnz == 0 and cells.split is None and list(cells.y_fine) == [1, 0]
    with pytest.raises(FileNotFoundError, match="polarity"):
        load("polarity")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"X": np.eye(2)}, "no array 'y'"),
        ({"X": np.eye(3), **LABELS}, "one label"),
        ({"X": np.array([None, None]), **LABELS}, "pickle"),
        ({"data": [1], "indices": [9], "indptr": [0, 1, 1], "shape": [2, 3], **LABELS}, "indices"),
    ],
)
def test_foreign_files(tmp_path, fields, cause):
    np.savez(tmp_path / "usps.npz", **fields)
    with pytest.raises(ValueError, match=cause):
        load("usps", folder=tmp_path)


def test_damaged_file_and_unknown_name(tmp_path):
    (tmp_path / "usps.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ValueError, match="not a data set"):
        load("usps", folder=tmp_path)
    with pytest.raises(ValueError, match="one of"):
        load("mnist")


def test_usps(monkeypatch):
    labels = (np.arange(7300) % 10 + 1).astype(str).astype(object)
    pixels = np.linspace(-1, 1, 7300 * 2).reshape(-1, 2)
    monkeypatch.setattr(sklearn.datasets, "fetch_openml", lambda **_: (pixels, labels))
    data = load("usps")
    assert (data.X.min(), data.X.max(), data.split.sum()) == (0, 1, 9)
    assert list(data.y[:10]) == list(range(10)) and data.class_names[9] == "9"


def test_newsgroups(monkeypatch):
    posts = {
        "train": "From: header\nSubject: Orbit\n\nThe moon, moon of 1969. Rare!",
        "test": "From: header\nSubject: moon\n\nAn orbit",
    }

    def fetch(subset, shuffle):
        return SimpleNamespace(data=[posts[subset]], target=[0], target_names=["space"])

    monkeypatch.setattr(sklearn.datasets, "fetch_20newsgroups", fetch)
    monkeypatch.setattr(sources, "NEWSGROUPS_WORDS", 2)
    data = load("newsgroups20")
    assert list(data.vocabulary) == ["moon", "orbit"] and list(data.split) == [0, 1]
    assert data.X.toarray().tolist() == [[2, 1], [1, 1]]


def test_polarity_is_fetched_once(tmp_path):
    files = {"t/pos/cv900_1.txt": b"great film", "t/neg/cv000_2.txt": b"dull film", "README": b"hi"}
    with tarfile.open(tmp_path / "reviews.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    load("polarity")
    (tmp_path / "reviews.tar.gz").unlink()
    data = load("polarity")
    assert list(data.class_names[data.y]) == ["neg", "pos"] and list(data.fold) == [0, 9]
    assert data.X.toarray().tolist() == [[1, 1, 0], [0, 1, 1]]


def test_a_broken_download_is_not_kept(tmp_path, monkeypatch):
    def cut_short(url, path):
        path.write_bytes(b"half")
        raise urllib.error.ContentTooShortError("cut short", b"")

    monkeypatch.setattr(sources.urllib.request, "urlretrieve", cut_short)
    with pytest.raises(OSError, match="BREGMI_DATA"):
        load("polarity")
    assert not list((tmp_path / "cache" / "bregmi").iterdir())


def test_indian_pines(monkeypatch):
    truth = np.array([[0, 16], [1, 0]])
    scene = SimpleNamespace(tensor=np.arange(8.0).reshape(2, 2, 2), ticks=[truth, [400, 410]])
    module = SimpleNamespace(load_indian_pines=lambda: scene)
    monkeypatch.setitem(sys.modules, "tensorly.datasets", module)
    data = load("indian_pines")
    assert data.X.tolist() == [[2, 3], [4, 5]]
    assert list(data.class_names[data.y]) == ["Stone-Steel-Towers", "Alfalfa"]


def test_pbmc(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rdata", None)
    with pytest.raises(ImportError, match="pip install rdata"):
        load("pbmc")
    cells = {
        "counts": SimpleNamespace(x=np.array([3.0, 1.0]), i=[1, 0], p=[0, 1, 1, 2], Dim=[2, 3]),
        "samples": {"celltype": ["T", "B"], "subpop": ["T4", "B"]},
        "genes": {"symbol": ["a", "b", "c"], "ensembl": ["1", "2", "3"]},
    }
    (tmp_path / "cells.RData").touch()
    module = SimpleNamespace(read_rda=lambda path: {"pbmc_facs": cells})
    monkeypatch.setitem(sys.modules, "rdata", module)
    data = load("pbmc")
    assert data.X.toarray().tolist() == [[0, 0, 1], [3, 0, 0]] and list(data.y_fine) == [1, 0]
