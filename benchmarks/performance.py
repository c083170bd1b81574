"""Measure bregmi on this machine, and write the tables and pictures of docs/performance.md."""

import argparse
from pathlib import Path

import against_autodiff
import features
import interfaces
import jax
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def gradients(offline):
    text, speedups = against_autodiff.gradients(offline)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    colours = ["C1" if name.startswith("Poisson") else "C0" for name in speedups]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colours, log=True)
    axes.bar_label(bars, fmt="{:,.0f}×", padding=3)
    axes.set(
        xlabel="Speed-up over autodiff at equal accuracy", xlim=(1, 30 * max(speedups.values()))
    )
    axes.invert_yaxis()
    figure.savefig(DOCS / "images" / "speedup.png", dpi=90)
    return text


def growth(_offline):
    text, (sizes, times) = interfaces.growth()
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, row in times.items():
        axes.loglog(sizes, row, "o-", label=name)
    axes.set(xlabel="Size", ylabel="Seconds for a gradient")
    axes.legend()
    figure.savefig(DOCS / "images" / "growth.png", dpi=90)
    return text


SECTIONS = {
    "gradients": gradients,
    "designs": against_autodiff.designs,
    "interfaces": lambda _offline: interfaces.sweep(),
    "features": lambda _offline: features.sweep(),
    "growth": growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--offline", action="store_true", help="use stand-ins for the data sets")
    arguments, page = parser.parse_args(), DOCS / "performance.md"
    data = ", stand-in data" if arguments.offline else ""
    for name in arguments.only:
        text = SECTIONS[name](arguments.offline)
        text += f"\n\nMeasured on {jax.devices()[0].device_kind}, jax {jax.__version__}{data}."
        print(text, flush=True)
        before, marker, rest = page.read_text("utf-8").partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}{marker}{text}\n{rest[rest.index('<!-- end -->') :]}", "utf-8")


if __name__ == "__main__":
    main()
