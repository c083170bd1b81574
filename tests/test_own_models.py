"""A channel and a prior from outside the package, against quadrature and enumeration."""

import jax
import numpy as np
import pytest
from flickering_lamps import FlickeringLamps
from gated_diode import GatedDiode
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bregmi as bm

KEY = jax.random.key(0)
WEIGHTS, SPECTRA = np.array([0.6, 0.4]), np.array([[8.0, 1], [2, 3]])
PHI, GATES, DARK = np.array([[0.6, 0.8]]), 12, 0.2
PRIOR = FlickeringLamps(WEIGHTS, spectra=SPECTRA)
CHANNEL = GatedDiode(PHI, gates=GATES, dark_counts=DARK)
SIGNALS = SPECTRA[:, None] * (0.5 + (np.arange(400)[:, None] + 0.5) / 400)  # (class, node, n)
MASSES = np.repeat(WEIGHTS[:, None] / 400, 400, 1)


def likelihood(row, y, gates=GATES):
    return stats.binom.pmf(y, gates, -np.expm1(-(SIGNALS @ row + DARK) / gates))


def class_information(row, masses=MASSES):
    joint = np.stack([(masses * likelihood(row, y)).sum(1) for y in range(GATES + 1)])
    return special.rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum()


def most_information(masses=MASSES):
    rows = [np.array([np.cos(a), np.sin(a)]) for a in np.linspace(0, np.pi / 2, 91)]
    return max(class_information(row, masses) for row in rows)


def assert_posterior(belief, joint):
    assert_allclose(belief.log_evidence, np.log(joint.sum()), atol=0.02)
    assert_allclose(belief.class_probs, joint.sum(1) / joint.sum(), atol=0.02)
    assert_allclose(belief.mean, np.tensordot(joint, SIGNALS, 2) / joint.sum(), rtol=0.03)


@pytest.mark.slow
def test_information_and_its_gradient():
    def information(phi):
        channel = CHANNEL.replace(phi=phi)
        return bm.mutual_information(KEY, channel, PRIOR, target="class", num_samples=16384)

    value, gradient = jax.value_and_grad(information)(CHANNEL.phi)
    expected = optimize.approx_fprime(PHI[0], class_information, 1e-6)
    assert value == pytest.approx(class_information(PHI[0]), rel=0.02)
    assert np.linalg.norm(gradient[0] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.slow
def test_posterior():
    assert_posterior(bm.posterior(KEY, CHANNEL, PRIOR, [3]), MASSES * likelihood(PHI[0], 3))


def test_simulate():
    y = np.asarray(bm.simulate(KEY, CHANNEL, PRIOR, num_samples=20_000).y, int)
    expected = [(MASSES * likelihood(PHI[0], count)).sum() for count in range(GATES + 1)]
    assert_allclose(np.bincount(y[:, 0], minlength=GATES + 1) / len(y), expected, atol=0.01)


@pytest.mark.slow
def test_design():
    result = bm.design(KEY, CHANNEL, PRIOR, target="class", steps=60, num_samples=256)
    reached = class_information(np.asarray(result.channel.phi[0]))
    assert result.status == "finished" and reached > 0.99 * most_information()
    assert result.estimate.value == pytest.approx(reached, rel=0.04)


@pytest.mark.slow
def test_an_experiment_that_is_saved_between_rounds(tmp_path):
    experiment = bm.Experiment(CHANNEL, PRIOR, capacity=2).update([0, 1], 2)
    bm.save(tmp_path / "file", experiment)
    experiment = bm.load(tmp_path / "file").update([1, 1], 4, gates=6)
    joint = MASSES * likelihood([0, 1], 2) * likelihood([1, 1], 4, 6)
    assert_posterior(experiment.posterior(KEY), joint)
    row = np.asarray(experiment.propose(KEY, target="class", steps=60))[0]
    masses = joint / joint.sum()
    assert class_information(row, masses) > 0.98 * most_information(masses)
