"""The commands, from files in to files out."""

import csv
import io
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine

import bregmi as bm
from bregmi.cli import main, output

X, CLASSES = load_wine(return_X_y=True)
NAMES = [f"band {i}" for i in range(12)] + ["=1+1"]
LABELS = np.array(["red", "-1", "@rose"])[CLASSES]


def write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([*[header] * bool(header), *rows])


def accuracies(printed):
    return [float(each) for each in re.findall(r"([\d.]+)% +[\d.]+%", printed)]


@pytest.fixture(scope="module")
def designed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    write(folder / "wine.csv", [*NAMES, "kind"], np.column_stack([X, LABELS]))
    command = ["design", str(folder / "wine.csv"), "--label", "kind", "-m", "2"]
    assert main([*command, "-o", str(folder / "wine-design")]) == 0
    return folder


@pytest.fixture
def run(designed, monkeypatch, capsys):
    monkeypatch.chdir(designed)

    def run(command):
        assert main(command.split()) == 0
        return list(csv.reader(io.StringIO(capsys.readouterr().out)))

    return run


def test_design_reports_and_saves(run):
    printed = run("design wine.csv --label kind -m 2 --overwrite")
    designed, _, random = accuracies("\n".join(map("".join, printed)))
    assert designed > max(random + 10, 90)
    phi = np.loadtxt("wine-design-phi.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(phi, bm.load("wine-design.bregmi")["channel"].phi, rtol=1e-6)
    with open("wine-design-phi.csv") as file:
        assert file.readline().endswith(",'=1+1\n")


@pytest.mark.slow
def test_a_nuisance_is_suppressed_and_its_leak_reported(run):
    rng = np.random.default_rng(0)
    write("signal.csv", ["a", "b"], rng.normal(size=(400, 2)) * [1, 3])
    write("glare.csv", ["b", "note", "a"], rng.normal(size=(400, 3)) * [2, 1, 0.01] + 5)
    printed = run("design signal.csv -m 1 --noise 0.01 --nuisance glare.csv --beta 10")
    leaks = [float(line[0].split()[-1]) for line in printed if line and "+/-" in line[0]]
    # PCA measures b alone, and so leaks log(1 + 4 / 9) / 2 nats.
    assert leaks[0] < 0.02 and leaks[1] == pytest.approx(0.184, abs=0.06)
    phi = np.loadtxt("signal-design-phi.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(phi, [1, 0], atol=0.03)
    assert len(run("apply signal-design.bregmi signal.csv")) == 401


def test_rows_in_any_order_and_measurements_agree(run):
    expected = run("apply wine-design.bregmi wine.csv")
    classes = np.array([row[0] for row in expected[1:]])
    assert (classes == np.char.replace(LABELS, "@", "'@")).mean() > 0.95
    write("reversed.csv", NAMES[::-1], X[:, ::-1])
    write("bare.csv", None, X)
    write("recorded.csv", ["y1", "y2"], X @ bm.load("wine-design.bregmi")["phi"].T)
    for name in "reversed.csv", "bare.csv", "recorded.csv", "recorded.csv --measured":
        assert run(f"apply wine-design.bregmi {name}") == expected
    run("apply wine-design.bregmi recorded.csv --reconstruct -o rebuilt.csv")
    rebuilt = np.loadtxt("rebuilt.csv", delimiter=",", skiprows=1)
    assert ((rebuilt - X).var(0) / X.var(0)).mean() < 0.6


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("design wine.csv --label kind", "already exists"),
        ("design wine.csv --label colour -o new", "no column 'colour'"),
        ("design wine.csv -o new", "--label or --drop"),
        ("design wine.csv --label kind -m 14 -o new", "13 features"),
        ("design wine.csv --label 1 --drop kind -o new", "distinct values"),
        ("design wine.csv --label kind --photons 5 -o new", "photons applies only"),
        ("design wine.csv --label kind --channel poisson --beta 2 -o new", "beta applies only"),
        ("design wine.csv --label kind --beta 2 -o new", "only with a nuisance"),
        ("design wine.npz --drop 1", "--drop applies only to CSV"),
        ("apply wine-design.bregmi wine.npz --header no", "--header applies only to CSV"),
        ("apply wine-design.bregmi wine.csv --overwrite", "only with -o"),
        ("apply wine-design.bregmi wine.csv --drop =1+1", "the design needs"),
        ("design wine.csv --label kind --encoding morse", "morse"),
        ("design wine.csv --label kind -o nowhere/new", "folder does not exist"),
        ("design absent.csv", "absent.csv: No such file"),
        ("apply wine.csv wine.csv", "not a file written by"),
        ("apply wine-design.bregmi wine.csv --drop kind --measured", "2 measurements"),
        ("apply wine-design.bregmi wine.csv -o wine.csv --overwrite", "is an input"),
        ("apply wine-design.bregmi renamed.csv", "no column 'band 0'"),
        ("demo -o wine-design.png", "already exists"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(designed, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(designed)
    write("renamed.csv", ["other", *NAMES[1:]], X)
    before = {path: path.read_bytes() for path in designed.iterdir()}
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert message.count("\n") == 1 and cause in message
    assert before == {path: path.read_bytes() for path in designed.iterdir()}


@pytest.mark.slow
def test_demo_wins_and_keeps_an_existing_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bregmi-demo.png").write_text("mine")
    assert main(["demo"]) == 0
    for designed, pca, random in np.reshape(accuracies(capsys.readouterr().out), (2, 3)):
        assert designed > pca + 3 > random + 3
    assert (tmp_path / "bregmi-demo.png").read_text() == "mine"
    assert (tmp_path / "bregmi-demo-2.png").read_bytes().startswith(b"\x89PNG")


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "bregmi", "fly"], capture_output=True, text=True)
    assert done.returncode == 2 and "invalid choice" in done.stderr


@pytest.mark.parametrize("prefix", ["new", "wine-design"])
@pytest.mark.parametrize("written", [0, 1, 2])
def test_an_interrupt_among_the_writes_changes_nothing(designed, monkeypatch, prefix, written):
    calls = []

    def interrupting(*arguments, write=output.atomic_write):
        if len(calls) == written:
            signal.raise_signal(signal.SIGINT)
        calls.append(arguments)
        return write(*arguments)

    monkeypatch.chdir(designed)
    monkeypatch.setattr(output, "atomic_write", interrupting)
    before = {path: path.read_bytes() for path in designed.iterdir()}
    command = f"design wine.csv --label kind -m 1 --held-out 0 --overwrite -o {prefix}"
    assert main(command.split()) == 130
    assert before == {path: path.read_bytes() for path in designed.iterdir()}


MOMENTS = {
    "import": "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'jaxlib' and interrupt())",
    "compilation": "import jax; jax.monitoring.register_scalar_listener(lambda e, *_, **named: "
    "'backend_compile' in e and 'advance' in named['fun_name'] "
    "and threading.Timer(0.05, interrupt).start())",
    "ascent": "import tqdm; tqdm.tqdm.update = interrupt",
}


@pytest.mark.parametrize(
    "moment",
    ["import", *(pytest.param(name, marks=pytest.mark.slow) for name in ("compilation", "ascent"))],
)
def test_an_interrupt_ends_the_program_without_files(tmp_path, moment):
    write(tmp_path / "rows.csv", None, X[:40, :4])
    script = f"""
import os, runpy, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
{MOMENTS[moment]}
runpy.run_module("bregmi", run_name="__main__")
"""
    command = ["design", str(tmp_path / "rows.csv"), "-m", "2", "--channel", "poisson"]
    command += ["-o", str(tmp_path / "out")]
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
