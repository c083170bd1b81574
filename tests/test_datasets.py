"""The loaders, on local files and stand-ins for the public sources."""

import contextlib
import gzip
import hashlib
import http.server
import io
import json
import sys
import tarfile
import threading
import urllib.response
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
    monkeypatch.setattr(sources, "POLARITY_URL", None)
    monkeypatch.setattr(sources, "PBMC_URL", None)
    monkeypatch.setattr(sklearn.datasets._openml, "urlopen", None)
    monkeypatch.setattr(sklearn.datasets, "fetch_20newsgroups", None)


@pytest.fixture
def source(monkeypatch):
    """A loopback server for both downloads. It sends `body`, less its last `missing` bytes."""
    state = SimpleNamespace(body=b"", missing=0, status=200, requests=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(state.status)
            self.send_header("Content-Length", str(len(state.body)))
            self.end_headers()
            self.wfile.write(state.body[: len(state.body) - state.missing])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("POLARITY_URL", "PBMC_URL"):
            monkeypatch.setattr(sources, name, f"http://127.0.0.1:{server.server_port}/{name}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


@pytest.fixture
def polarity(source, monkeypatch):
    files = {"t/pos/cv900_1.txt": b"great film", "t/neg/cv000_2.txt": b"dull film", "README": b"hi"}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    source.body = buffer.getvalue()
    monkeypatch.setattr(sources, "POLARITY_HASH", hashlib.sha256(source.body).hexdigest())


@pytest.fixture
def pbmc(source, monkeypatch):
    """The fields of pbmc_facs, where `celltype` is the finer one. JSON stands in for R's format."""

    def read_rda(path):
        cells = json.loads(path.read_bytes())
        counts = SimpleNamespace(**{slot: np.array(v) for slot, v in cells["counts"].items()})
        return {"pbmc_facs": cells | {"counts": counts}}

    cells = {
        "counts": {"x": [3.0, 1.0], "i": [1, 0], "p": [0, 1, 1, 2], "Dim": [10, 3]},
        "samples": {"celltype": list("jihgfedcba"), "subpop": list("TTTTTTNMCB")},
        "genes": {"symbol": ["a", "b", "c"], "ensembl": ["1", "2", "3"]},
    }
    source.body = json.dumps(cells).encode()
    monkeypatch.setitem(sys.modules, "rdata", SimpleNamespace(read_rda=read_rda))
    monkeypatch.setattr(sources, "PBMC_SHAPE", (10, 3))


def cached(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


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


def stand_in_for_openml(monkeypatch, labels):
    """Answer scikit-learn's own client, so that its parser and checksum are exercised."""
    header = (
        "@relation usps\n@attribute int0 {1,2,3,4,5,6,7,8,9,10}\n@attribute pixel real\n@data\n"
    )
    rows = zip(labels, np.linspace(-1, 1, len(labels)), strict=True)
    arff = (header + "".join(f"{label},{pixel}\n" for label, pixel in rows)).encode()
    description = {"id": "41082", "file_id": "1", "format": "ARFF", "status": "active"}
    description |= {
        "url": "http://127.0.0.1/download/1",
        "md5_checksum": hashlib.md5(arff).hexdigest(),
    }
    plain = {"is_ignore": "false", "is_row_identifier": "false", "number_of_missing_values": "0"}
    features = [
        plain | {"index": "0", "name": "int0", "data_type": "nominal", "is_target": "true"},
        plain | {"index": "1", "name": "pixel", "data_type": "numeric", "is_target": "false"},
    ]
    answer = {
        "data_set_description": description,
        "data_features": {"feature": features},
        "data_qualities": {"quality": []},
    }

    def urlopen(request):
        body = arff if "download" in request.full_url else json.dumps(answer).encode()
        headers = {"Content-Encoding": "gzip"}
        return urllib.response.addinfourl(io.BytesIO(gzip.compress(body)), headers, "")

    monkeypatch.setattr(sklearn.datasets._openml, "urlopen", urlopen)


def test_usps_without_pandas(monkeypatch):
    digits = np.repeat(range(10), [1194, 1005, 731, 658, 652, 556, 664, 645, 542, 644])
    stand_in_for_openml(monkeypatch, [*digits + 1, 10, 1])
    monkeypatch.setitem(sys.modules, "pandas", None)
    data = load("usps")
    assert (data.X.min(), data.X.max(), data.split.sum()) == (0, 1, 2)
    assert list(data.y) == [*digits, 9, 0] and data.class_names[9] == "9"


def test_usps_in_another_order_is_refused(monkeypatch):
    stand_in_for_openml(monkeypatch, np.arange(7300) % 10 + 1)
    with pytest.raises(OSError, match="training class sizes"):
        load("usps")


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


def test_polarity_is_fetched_once(source, polarity):
    load("polarity")
    data = load("polarity")
    assert source.requests == 1
    assert list(data.class_names[data.y]) == ["neg", "pos"] and list(data.fold) == [0, 9]
    assert data.X.toarray().tolist() == [[1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("name", ["polarity", "pbmc"])
@pytest.mark.parametrize(
    "fault", [{"missing": 9}, {"body": b"<html>Please sign in</html>"}, {"status": 503}], ids=str
)
def test_a_bad_download_is_not_kept(source, request, tmp_path, name, fault):
    request.getfixturevalue(name)
    sound = vars(source).copy()
    vars(source).update(fault)
    with pytest.raises(OSError, match="BREGMI_DATA"):
        load(name)
    assert not cached(tmp_path)
    vars(source).update(sound)
    assert load(name).X.nnz


@pytest.mark.parametrize("name", ["polarity", "pbmc"])
def test_a_damaged_cache_is_replaced(source, request, tmp_path, name):
    request.getfixturevalue(name)
    load(name)
    (path,) = cached(tmp_path)
    path.write_bytes(source.body[:20])
    with contextlib.suppress(OSError):  # with no checksum, damage shows only on reading
        load(name)
    assert load(name).X.nnz and source.requests == 2


def test_indian_pines(monkeypatch):
    truth = np.array([[0, 16], [1, 0]])
    scene = SimpleNamespace(tensor=np.arange(8.0).reshape(2, 2, 2), ticks=[truth, [400, 410]])
    module = SimpleNamespace(load_indian_pines=lambda: scene)
    monkeypatch.setitem(sys.modules, "tensorly.datasets", module)
    data = load("indian_pines")
    assert data.X.tolist() == [[2, 3], [4, 5]]
    assert list(data.class_names[data.y]) == ["Stone-Steel-Towers", "Alfalfa"]


def test_pbmc(pbmc, monkeypatch):
    data = load("pbmc")
    assert data.X[:2].toarray().tolist() == [[0, 0, 1], [3, 0, 0]]
    assert "".join(data.class_names[data.y]) == "TTTTTTNMCB"
    assert "".join(data.class_names_fine[data.y_fine]) == "jihgfedcba"
    monkeypatch.setitem(sys.modules, "rdata", None)
    with pytest.raises(ImportError, match="pip install rdata"):
        load("pbmc")


def test_other_cells_than_those_documented_are_not_kept(source, pbmc, tmp_path):
    source.body = source.body.replace(b"[10, 3]", b"[11, 3]")
    with pytest.raises(OSError, match="shape should be"):
        load("pbmc")
    assert not cached(tmp_path)
