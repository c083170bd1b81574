"""A 2×2 MIMO precoder for QPSK, against the water-filling one that suits Gaussian symbols.

Water-filling keeps each stream on its own eigenmode, where the strong one saturates at two bits.
The designed precoder mixes the streams. Run `python examples/precoder.py`.
"""

import itertools

import jax
import numpy as np
from scipy.optimize import brentq

import bregmi as bm

H = np.array([[1.0 + 0.3j, 0.7 - 0.4j], [0.6 + 0.5j, 0.8 + 0.1j]])
QPSK = np.exp(1j * np.pi * np.array([1, 3, 5, 7]) / 4)
SYMBOLS = bm.Discrete(np.full(16, 1 / 16), list(itertools.product(QPSK, repeat=2)))


def water_filling(noise):
    """The precoder of unit power that is best for Gaussian symbols."""
    _, gains, modes = np.linalg.svd(H)
    floors = noise / gains**2
    level = brentq(lambda level: np.maximum(level - floors, 0).sum() - 1, 0, floors.max() + 1)
    return modes.conj().T * np.sqrt(np.maximum(level - floors, 0))


def link(noise, precoder):
    return bm.GaussianChannel(H @ precoder, noise)


def main(decibels=(-5, 0, 5, 10, 15, 20), restarts=4):
    design_key, test_key = jax.random.split(jax.random.key(0))
    print("SNR (dB)  no precoder  water-filling  designed  (bits, of 4)")
    rows = []
    for snr in decibels:
        noise, plain = 10 ** (-snr / 10), np.eye(2, dtype=complex) / 2**0.5
        # The noise is a leaf of this Partial, so every SNR shares one compilation.
        build = jax.tree_util.Partial(link, noise)
        power = bm.constraints.energy(1.0)
        result = bm.design(
            design_key, build, SYMBOLS, params=plain, constraint=power, restarts=restarts
        )
        precoders = plain, water_filling(noise), result.params
        rows.append(
            [float(bm.estimate(test_key, build(p), SYMBOLS).value) / np.log(2) for p in precoders]
        )
        print("{:8} {:12.2f} {:14.2f} {:9.2f}".format(snr, *rows[-1]))
    return rows


if __name__ == "__main__":
    main()
