"""Each data set's public source, turned into the arrays of a `Dataset`."""

import importlib
import re
import tarfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse

POLARITY_URL = "https://www.cs.cornell.edu/people/pabo/movie-review-data/review_polarity.tar.gz"
POLARITY_HASH = "sha256:fc0dccc2671af5db3c5d8f81f77a1ebfec953ecdd422334062df61ede36b2179"
# Pinned by its commit. We know of no checksum for it, so its content is checked instead.
PBMC_URL = "https://raw.githubusercontent.com/stephenslab/fastTopics/8406f5f/data/pbmc_facs.RData"
PBMC_SHAPE, PBMC_CLASSES, PBMC_FINE_CLASSES = (3774, 16791), 5, 10
USPS_TRAINING_CLASS_SIZES = [1194, 1005, 731, 658, 652, 556, 664, 645, 542, 644]
# The sizes of Wang's vocabularies, whose words were not published.
NEWSGROUPS_WORDS, POLARITY_WORDS = 8052, 8828
INDIAN_PINES_CLASSES = (
    "Alfalfa Corn-notill Corn-mintill Corn Grass-pasture Grass-trees Grass-pasture-mowed "
    "Hay-windrowed Oats Soybean-notill Soybean-mintill Soybean-clean Wheat Woods "
    "Buildings-Grass-Trees-Drives Stone-Steel-Towers"
)


def usps() -> dict[str, Any]:
    from sklearn.datasets import fetch_openml

    # scikit-learn checks OpenML's checksum. Its default parser would need pandas.
    pixels, labels = fetch_openml(
        data_id=41082, return_X_y=True, as_frame=False, parser="liac-arff"
    )
    # Ranking the labels gives the digit whether the source counts from 0 or from 1.
    names, y = np.unique(labels.astype(int), return_inverse=True)
    training = sum(USPS_TRAINING_CLASS_SIZES)
    _expect("training class sizes", np.bincount(y[:training]).tolist(), USPS_TRAINING_CLASS_SIZES)
    return {
        "X": ((pixels - pixels.min()) / np.ptp(pixels)).astype(np.float32),
        "y": y,
        "class_names": np.arange(len(names)).astype(str),
        "split": (np.arange(len(y)) >= training).astype(np.uint8),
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
    return _fetch(POLARITY_URL, POLARITY_HASH, _read_polarity)


def _read_polarity(path: Path) -> dict[str, Any]:
    reviews = []
    with tarfile.open(path) as archive:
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
    rdata = _optional("rdata")
    with warnings.catch_warnings():
        # rdata gives the bare slots of R's classes, which is all that is needed.
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        return _fetch(PBMC_URL, None, lambda path: _pbmc_fields(rdata.read_rda(path)["pbmc_facs"]))


def _pbmc_fields(cells: dict[str, Any]) -> dict[str, Any]:
    counts = cells["counts"]  # the slots of an R dgCMatrix
    X = sparse.csc_array((counts.x.astype(np.int32), counts.i, counts.p), shape=tuple(counts.Dim))
    names, y = np.unique(np.asarray(cells["samples"]["subpop"], str), return_inverse=True)
    fine, y_fine = np.unique(np.asarray(cells["samples"]["celltype"], str), return_inverse=True)
    _expect("shape", X.shape, PBMC_SHAPE)
    _expect("numbers of classes", (len(names), len(fine)), (PBMC_CLASSES, PBMC_FINE_CLASSES))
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


def _expect(name: str, found: Any, documented: Any) -> None:
    if found != documented:
        raise ValueError(f"its {name} should be {documented}, not {found}")


def _fetch(
    url: str, known_hash: str | None, read: Callable[[Path], dict[str, Any]]
) -> dict[str, Any]:
    """`read` of the file at `url`, which is kept beside scikit-learn's downloads if it is sound."""
    import pooch
    from sklearn.datasets import get_data_home

    path = Path(pooch.retrieve(url, known_hash, path=Path(get_data_home()) / "bregmi"))
    try:
        return read(path)
    except MemoryError:
        raise
    except Exception as error:  # parsers raise all sorts on a foreign file
        path.unlink()
        raise ValueError(f"{url} did not give the expected file: {error!r}") from error


def _optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ImportError(f"this data set is read by {package}: pip install {package}") from None
