"""Tables as spreadsheets save them give the clean result, or a message that names the cause."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from bregmi.cli.arguments import parser
from bregmi.cli.tables import read_table

X = np.random.default_rng(0).normal([0, 1500, 3], [1, 900, 1], (12, 3)).round(2)
LABELS = ["oak", "red pine", "érable"] * 4
ROWS = [["a", "b", "c", "kind"]] + [[*map(str, x), k] for x, k in zip(X, LABELS, strict=True)]


def text_of(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


CLEAN = text_of(ROWS)


def read(folder, content, *flags, label="kind", features=()):
    path = folder / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, parser().parse_args(["design", "-", *flags]), label, features)


def with_cell(line, column, cell):
    rows = [list(row) for row in ROWS]
    rows[line - 1][column] = cell
    return text_of(rows)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    delimiter=st.sampled_from(",;\t|"),
    comma=st.booleans(),
    index=st.sampled_from([None, "", "Unnamed: 0", "id", "count"]),
    title=st.sampled_from([None, ["Trees"], ["Trees", "", "", ""], ["Saved", "today"]]),
    blank=st.sampled_from([None, [], ["", "", "", ""]]),
    pad=st.booleans(),
    margin=st.booleans(),
    mark=st.sampled_from(["", "\ufeff"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_mix_of_habits(
    tmp_path_factory, delimiter, comma, index, title, blank, pad, margin, mark, ending
):
    rows = [[f'"{c.replace(".", ",")}"' if comma else c for c in row] for row in ROWS]
    if delimiter != ",":
        rows = [[c.strip('"') for c in row] for row in rows]
    if pad:
        rows[0] = [f" {name}  " for name in rows[0]]
    if index is not None:
        rows = [[str(i) if i else index, *row] for i, row in enumerate(rows)]
    if blank is not None:
        rows = [blank, *rows[:5], blank, *rows[5:], blank]
    rows = [title] * bool(title) + rows
    rows = [["", *row, ""] for row in rows] if margin else rows
    content = mark + text_of(rows, delimiter).replace("\n", ending)
    table = read(tmp_path_factory.getbasetemp(), content)
    np.testing.assert_array_equal(table.X, X)
    assert table.names == ["a", "b", "c"] and table.labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (text_of(ROWS[:1]), "no rows"),
        (CLEAN.replace("kind", "type"), "no column 'kind'"),
        (CLEAN.replace("b,", "a,", 1), "shares the name"),
        (CLEAN.replace("a,", ",", 1), "has no name"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        (with_cell(3, 1, ""), "line 3, column 'b': the cell is empty"),
        (with_cell(2, 0, "NaN"), "line 2, column 'a'"),
        (with_cell(4, 2, "1e999"), "line 4, column 'c'"),
        (with_cell(9, 2, '"3,5"'), "decimal point"),
        (with_cell(9, 2, "3,5"), "line 9 has 5 of 4 cells"),
        (with_cell(5, 3, ""), "line 5, column 'kind'"),
        (with_cell(5, 3, "OAK"), "both 'OAK' and 'oak'"),
        (with_cell(11, 3, '"oak'), "quotes"),
        (CLEAN + ",".join(f"{total:.2f}" for total in X.sum(0)) + ",Total\n", "line 14.*totals"),
        (CLEAN + "7,9000,8,Total\n", "line 14 is a summary"),
        (CLEAN + "Measured in May\n", "line 14"),
        ("a;b;kind\n1.234;5;x\n7;8;y\n", "--decimal"),
    ],
)
def test_faults_are_named(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_options_settle_what_the_file_cannot(tmp_path):
    content = "a;b;kind\n1.234;5;x\n7;8;y\n"
    assert read(tmp_path, content, "--decimal", "comma").X[0, 0] == 1234
    assert read(tmp_path, content, "--decimal", "point").X[0, 0] == 1.234
    assert read(tmp_path, content.replace("7;", "7,5;")).X[:, 0].tolist() == [1234, 7.5]
    assert read(tmp_path, CLEAN.encode("utf-16"), "--encoding", "utf-16").labels[2] == "érable"
    assert read(tmp_path, CLEAN, "--drop", "B").names == ["a", "c"]
    assert read(tmp_path, text_of(ROWS[1:]), label="4").X.shape == (12, 3)
    counted = text_of([[str(i) if i else "t", *row] for i, row in enumerate(ROWS)])
    assert read(tmp_path, counted, "--keep", "t").names == ["t", "a", "b", "c"]


def test_wavelengths_are_a_header_and_not_a_sample(tmp_path):
    spectra = np.random.default_rng(0).integers(300, 600, (20, 9))
    rows = np.vstack([400 + 5 * np.arange(9), spectra]).astype(str)
    for content in text_of(rows), text_of(rows[1:]), text_of(rows[1:], " "):
        np.testing.assert_array_equal(read(tmp_path, content, label=None).X, spectra)
    with pytest.raises(ValueError, match="--header"):
        read(tmp_path, text_of(rows[:, :4]), label=None)
    assert len(read(tmp_path, text_of(rows[:, :4]), "--header", "no", label=None).X) == 21


def test_known_features_are_picked_by_name(tmp_path):
    table = read(tmp_path, CLEAN, label=None, features=["c", "a"])
    np.testing.assert_array_equal(table.X, X[:, [2, 0]])


def test_npz_files(tmp_path):
    path, options = tmp_path / "table.npz", parser().parse_args(["design", "-"])
    sparse = scipy.sparse.csr_array(X)
    parts = {name: getattr(sparse, name) for name in ("data", "indices", "indptr", "shape")}
    for arrays in {"X": X}, parts:
        np.savez(path, y=np.arange(12.0) % 2, **arrays)
        table = read_table(path, options, "y")
        np.testing.assert_array_equal(table.X, X)
        assert table.labels[:2].tolist() == ["0", "1"]
    with pytest.raises(ValueError, match="no array 'kind'"):
        read_table(path, options, "kind")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="not a sound NPZ"):
        read_table(path, options, "y")
