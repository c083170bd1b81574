"""What a fitted Gaussian mixture costs under photon noise, beside the Gaussian channel.

`python benchmarks/gaussian_photons.py usps 16` prints milliseconds for 512 draws of a gradient and
for 256 posteriors, and their ratio to a Gaussian channel with as much noise. Dense filters see
every feature; each band sees a run of them, so its light is often clipped.
"""

import argparse
import functools

import jax
import numpy as np
from timing import first_and_later, table

import bregmi as bm
from bregmi import datasets

KEY, DARK, ROWS = jax.random.key(0), 0.1, 5000
COMPONENTS = {"usps": 3, "indian_pines": 2}  # for each class, so about 30 in all


@functools.partial(jax.jit, static_argnums=2)
def gradient(channel, prior, target):
    information = functools.partial(bm.mutual_information, KEY, target=target, num_samples=512)
    return jax.grad(information)(channel, prior).phi


@jax.jit
def reconstruction(channel, prior, y):
    return bm.posterior(KEY, channel, prior, y).mean


def milliseconds(channel, prior, y):
    calls = [functools.partial(gradient, channel, prior, target) for target in ("signal", "class")]
    calls.append(functools.partial(reconstruction, channel, prior, y))
    return [1e3 * first_and_later(call, repeats=3)[1] for call in calls]


def main(name, m):
    data, rng = datasets.load(name), np.random.default_rng(0)
    rows = rng.permutation(len(data.X))[:ROWS]
    X, n = data.X[rows].astype(np.float32), data.X.shape[1]
    prior = bm.GaussianMixture.fit(KEY, X, data.y[rows], components=COMPONENTS[name])
    filters = {"dense": rng.random((m, n)), "bands": np.arange(n) * m // n == np.arange(m)[:, None]}
    lines = []
    for kind, shape in filters.items():
        for counts in (3, 100, 1e4, 1e6):
            phi = (shape * counts / (shape @ X.mean(0)).sum()).astype(np.float32)
            channels = bm.PoissonChannel(phi, DARK), bm.GaussianChannel(phi, counts / m + DARK)
            y = bm.simulate(KEY, channels[0], prior, num_samples=256).y
            times = zip(*(milliseconds(channel, prior, y) for channel in channels), strict=True)
            lines.append([kind, f"{counts:g}", *(f"{a:.1f} ({a / b:.1f}×)" for a, b in times)])
    print(table(["Filters", "Counts", "I(X;Y)", "I(C;Y)", "posterior"], lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=COMPONENTS)
    parser.add_argument("m", type=int)
    main(**vars(parser.parse_args()))
