"""Each interface on small and large problems, and how time and memory grow."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import problems
from problems import KEY
from timing import first_and_later, table

import bregmi as bm

# Channel, prior, target, m, n, components.
SWEEP = [
    ("Gaussian", "GaussianMixture", "signal", 2, 16, 1),
    ("Gaussian", "GaussianMixture", "class", 8, 256, 30),
    ("noisy", "GaussianMixture", "nuisance", 8, 256, 15),
    ("Gaussian", "GaussianMixture", "signal", 8, 64, 1000),
    ("Gaussian", "GaussianMixture", "signal", 128, 256, 10),
    ("Gaussian", "GaussianMixture", "class", 16, 20000, 10),
    ("Gaussian", "Discrete", "class", 32, 256, 1000),
    ("Poisson", "Discrete", "signal", 2, 16, 4),
    ("Poisson", "Discrete", "class", 128, 2000, 1000),
    ("Poisson", "LogNormalMixture", "signal", 8, 100, 3),
    ("Poisson", "GammaTopics", "class", 16, 20000, 20),
]


def information(channel, prior, target="signal", num_samples=512):
    return bm.mutual_information(KEY, channel, prior, target=target, num_samples=num_samples)


def gradient(channel, prior, *options):
    return jax.grad(lambda phi: information(channel.replace(phi=phi), prior, *options))(channel.phi)


def calls(channel, prior, target):
    """Each interface as a call without arguments, and how often to repeat it."""
    draws = bm.simulate(KEY, channel, prior, num_samples=500)
    jitted = jax.jit(gradient, static_argnums=2)
    X, y = np.asarray(draws.x), np.asarray(draws.labels)
    X = np.random.default_rng(0).poisson(X) if isinstance(prior, bm.GammaTopics) else X
    return {
        "Value, eager": (lambda: information(channel, prior, target), 10),
        "Gradient, jit": (lambda: jitted(channel, prior, target), 10),
        "Gradient, eager": (lambda: gradient(channel, prior, target), 5),
        "Posterior of 500": (lambda: bm.posterior(KEY, channel, prior, draws.y), 3),
        "Fit to 500": (lambda: type(prior).fit(KEY, X, y), 1),
        "Design, 20 steps": (lambda: bm.design(KEY, channel, prior, target=target, steps=20), 1),
    }


def sweep():
    rows = []
    for channel, prior, target, m, n, count in SWEEP:
        jax.clear_caches()
        interfaces = calls(*problems.synthetic(channel, prior, m, n, count), target)
        times = [first_and_later(*call) for call in interfaces.values()]
        cells = [f"{first:.1f} / {1e3 * later:,.{int(later < 0.01)}f}" for first, later in times]
        rows.append([channel, prior, target, f"{m}, {n:,}, {count:,}", *cells])
        print(rows[-1], flush=True)
    return table(["Channel", "Prior", "Target", "m, n, K", *interfaces], rows)


def peak_memory(channel):
    """The peak resident gigabytes of a new process that takes one large gradient."""
    script = f"""
import interfaces, problems
problem = problems.synthetic({channel!r}, "Discrete", 8, 200, 20000)
interfaces.gradient(*problem, "signal", 20000).block_until_ready()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    command = [sys.executable, "-c", script]
    output = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True)
    return int(output.stdout) * 1024 / 1e9


def growth():
    """The table, and the times by name for the picture."""
    jitted = jax.jit(gradient, static_argnums=(2, 3))

    def later(draws, *problem):
        channel, prior = problems.synthetic(*problem)
        return first_and_later(lambda: jitted(channel, prior, "signal", draws), 7)[1]

    sizes = (200, 2000, 20000)
    times = {
        "draws (2,000 atoms)": [later(s, "Poisson", "Discrete", 8, 200, 2000) for s in sizes],
        "atoms (2,000 draws)": [later(2000, "Poisson", "Discrete", 8, 200, s) for s in sizes],
        "n (120 low-rank Gaussians)": [
            later(512, "Gaussian", "GaussianMixture", 8, s, 120) for s in sizes
        ],
    }
    rows = [
        [name, *(f"{1e3 * t:,.1f}" for t in row), f"{row[2] / row[1]:.1f}×"]
        for name, row in times.items()
    ]
    peaks = " and ".join(f"{peak_memory(c):.2f} GB ({c})" for c in ("Poisson", "Gaussian"))
    note = f"With 20,000 atoms and 20,000 draws, the whole process peaks at {peaks}."
    header = ["Gradient, ms, against", *(f"{size:,}" for size in sizes), "Last step"]
    return f"{table(header, rows)}\n\n{note}", (sizes, times)
