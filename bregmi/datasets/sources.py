"""Each data set's public source, turned into the arrays of a `Dataset`."""

import importlib
import re
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse

POLARITY_URL = "https://www.cs.cornell.edu/people/pabo/movie-review-data/review_polarity.tar.gz"
PBMC_URL = "https://raw.githubusercontent.com/stephenslab/fastTopics/master/data/pbmc_facs.RData"
USPS_TRAINING_ROWS = 7291
# The sizes of Wang's vocabularies, whose words were not published.
NEWSGROUPS_WORDS, POLARITY_WORDS = 8052, 8828
INDIAN_PINES_CLASSES = (
    "Alfalfa Corn-notill Corn-mintill Corn Grass-pasture Grass-trees Grass-pasture-mowed "
    "Hay-windrowed Oats Soybean-notill Soybean-mintill Soybean-clean Wheat Woods "
    "Buildings-Grass-Trees-Drives Stone-Steel-Towers"
)


def usps() -> dict[str, Any]:
    from sklearn.datasets import fetch_openml

    pixels, labels = fetch_openml(data_id=41082, return_X_y=True, as_frame=False)
    # Ranking the labels gives the digit whether the source counts from 0 or from 1.
    names, y = np.unique(labels.astype(int), return_inverse=True)
    return {
        "X": ((pixels - pixels.min()) / np.ptp(pixels)).astype(np.float32),
        "y": y,
        "class_names": np.arange(len(names)).astype(str),
        "split": (np.arange(len(y)) >= USPS_TRAINING_ROWS).astype(np.uint8),
        "image_shape": np.array([16, 16]),
    }


def newsgroups20() -> dict[str, Any]:
    from sklearn.datasets import fetch_20newsgroups

    train, test = (fetch_20newsgroups(subset=part, shuffle=False) for part in ("train", "test"))
    posts = [_subject_and_body(post) for post in (*train.data, *test.data)]
    return _count_words(posts, NEWSGROUPS_WORDS) | {
        "y": np.concatenate([train.target, test.target]),
        "class_names": np.array(train.target_names),
        "split": (np.arange(len(posts)) >= len(train.data)).astype(np.uint8),
    }


def polarity() -> dict[str, Any]:
    reviews = []
    with tarfile.open(_download(POLARITY_URL)) as archive:
        for member in archive:
            found = re.search(r"/(neg|pos)/cv(\d)\d\d_\d+\.txt$", member.name)
            if found and member.isfile() and (stream := archive.extractfile(member)):
                reviews.append((member.name, *found.groups(), stream.read().decode("latin-1")))
    _, labels, folds, texts = zip(*sorted(reviews), strict=True)
    names, y = np.unique(labels, return_inverse=True)
    fold = np.array(folds).astype(np.uint8)
    return _count_words(texts, POLARITY_WORDS) | {"y": y, "class_names": names, "fold": fold}


def indian_pines() -> dict[str, Any]:
    scene = _optional("tensorly.datasets").load_indian_pines()
    ground_truth, wavelengths = scene.ticks
    row, col = np.nonzero(ground_truth)  # 0 marks an unlabelled pixel
    return {
        "X": np.asarray(scene.tensor)[row, col].astype(np.uint16),
        "y": ground_truth[row, col].astype(int) - 1,
        "class_names": np.array(INDIAN_PINES_CLASSES.split()),
        "row": row,
        "col": col,
        "wavelength_nm": np.array(wavelengths),
    }


def pbmc() -> dict[str, Any]:
    cells = _optional("rdata").read_rda(_download(PBMC_URL))["pbmc_facs"]
    counts = cells["counts"]  # the slots of an R dgCMatrix
    X = sparse.csc_array((counts.x.astype(np.int32), counts.i, counts.p), shape=tuple(counts.Dim))
    names, y = np.unique(np.asarray(cells["samples"]["celltype"], str), return_inverse=True)
    fine, y_fine = np.unique(np.asarray(cells["samples"]["subpop"], str), return_inverse=True)
    return {
        "X": X.tocsr(),
        "y": y,
        "class_names": names,
        "y_fine": y_fine,
        "class_names_fine": fine,
        "vocabulary": np.asarray(cells["genes"]["symbol"], str),
        "ensembl": np.asarray(cells["genes"]["ensembl"], str),
    }


SOURCES: dict[str, Callable[[], dict[str, Any]]] = {
    source.__name__: source for source in (usps, newsgroups20, polarity, indian_pines, pbmc)
}


def _subject_and_body(post: str) -> str:
    header, _, body = post.partition("\n\n")
    return "\n".join([*re.findall(r"^Subject:(.*)", header, re.MULTILINE), body])


def _count_words(texts: Sequence[str], size: int) -> dict[str, Any]:
    """Counts of the `size` words that occur in the most texts, in alphabetical order."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(token_pattern=r"\b[a-z]{3,}\b", stop_words="english", dtype=np.int32)
    counts = sparse.csr_array(counter.fit_transform(texts))
    kept = np.sort(np.argsort(-np.bincount(counts.indices), kind="stable")[:size])
    return {"X": counts[:, kept], "vocabulary": counter.get_feature_names_out()[kept].astype(str)}


def _download(url: str) -> Path:
    """The file at `url`, kept beside scikit-learn's downloads. A partial file is never kept."""
    from sklearn.datasets import get_data_home

    path = Path(get_data_home()) / "bregmi" / url.rpartition("/")[2]
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            # Unlike urlopen, urlretrieve raises when a transfer is cut short.
            partial, _ = urllib.request.urlretrieve(url, Path(scratch) / path.name)
            Path(partial).replace(path)
    return path


def _optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ImportError(f"this data set is read by {package}: pip install {package}") from None
