"""The commands and their options."""

import argparse
import codecs
from pathlib import Path
from typing import NoReturn

from bregmi import __version__

_READING_DEFAULTS: dict[str, object] = {
    "drop": [],
    "keep": [],
    "decimal": None,
    "header": None,
    "encoding": "utf-8",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="bregmi", description="Design the few measurements that tell the most.")
    top.add_argument("--version", action="version", version=f"bregmi {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="design two sensors for handwritten digits")
    _add_output(demo, "FILE", "the picture (default: bregmi-demo.png, numbered if that is taken)")

    design = commands.add_parser("design", help="design measurements for your own table")
    add = design.add_argument
    add("data", type=Path, metavar="DATA", help="a CSV or NPZ file with one sample to a row")
    add("--label", metavar="COLUMN", help="the classes; without it, design to reconstruct the rows")
    add("-m", type=int, help="measurements (default: 8, or every feature if there are fewer)")
    _add_output(
        design, "PREFIX", "PREFIX.bregmi, PREFIX-phi.csv, PREFIX.png (default: DATA-design)"
    )
    add("--held-out", type=float, default=0.25, metavar="SHARE", help="rows kept for scores (0.25)")
    add("--shape", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="draw the rows as images")
    add("--seed", type=int, default=0, help="for the split and the design (0)")
    add = design.add_argument_group("the instrument").add_argument
    add("--channel", choices=("gaussian", "poisson"), default="gaussian")
    add("--noise", type=float, metavar="VARIANCE", help="Gaussian: of each measurement (none)")
    add("--nuisance", type=Path, metavar="FILE", help="Gaussian: rows of interference to suppress")
    add("--beta", type=float, default=1.0, help="the weight against the nuisance (1)")
    add("--photons", type=float, help="Poisson: mean from a row (default: DATA is in photons)")
    add(
        "--dark-current", type=float, default=0.0, metavar="COUNT", help="Poisson: per detector (0)"
    )
    add("--brightness", choices=("known", "unknown"), default="known", help="Poisson: of a row")
    _add_reading(design)

    apply = commands.add_parser("apply", help="classify or reconstruct with a saved design")
    add = apply.add_argument
    add("design", type=Path, metavar="DESIGN", help="a .bregmi file from bregmi design")
    add("data", type=Path, metavar="DATA", help="full rows, or recorded measurements")
    add("--measured", action="store_true", help="DATA holds measurements (default: by its columns)")
    add("--reconstruct", action="store_true", help="write reconstructed rows instead of classes")
    add("--label", metavar="COLUMN", help="the true classes, to report the accuracy")
    _add_output(apply, "FILE", "the CSV to write (default: standard output)")
    _add_reading(apply)
    return top


def refuse_unused(options: argparse.Namespace) -> None:
    """Raise if an option was given that nothing would read."""
    tables = [path for name in ("data", "nuisance") if (path := getattr(options, name, None))]
    if tables and all(map(is_npz, tables)):
        for name, default in _READING_DEFAULTS.items():
            if getattr(options, name) != default:
                raise ValueError(f"--{name} applies only to CSV files, but {options.data} is NPZ")
    if options.command == "apply" and options.overwrite and not options.output:
        raise ValueError("--overwrite applies only with -o")


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _add_output(command: argparse.ArgumentParser, metavar: str, meaning: str) -> None:
    command.add_argument("-o", "--output", type=Path, metavar=metavar, help=meaning)
    command.add_argument("--overwrite", action="store_true", help="replace existing files")


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading CSV").add_argument
    add("--drop", action="append", metavar="COLUMN", help="leave out; may be repeated")
    add("--keep", action="append", metavar="COLUMN", help="a feature, not an index")
    add("--decimal", choices=("point", "comma"), help="where the numbers do not show it")
    add("--header", choices=("yes", "no"), help="whether the first row names the columns")
    add("--encoding", type=encoding, help="such as cp1252 or utf-16 (utf-8)")
    command.set_defaults(**_READING_DEFAULTS)


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(name) from None
    return codecs.lookup(name).name
