"""Timing shared by the benchmarks."""

import time

import jax
import numpy as np


def seconds(function, *args, **kwargs):
    """The wall time of one call, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - began, result


def first_and_later(function, repeats=10):
    """The time of the first call, which compiles, and the median of later ones."""
    first = seconds(function)[0]
    return first, float(np.median([seconds(function)[0] for _ in range(repeats)]))


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
