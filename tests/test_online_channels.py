"""Experiments on channels whose rounds cannot be joined into one of the same kind."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bregmi as bm

KEY = jax.random.key(0)
ATOMS = np.array([[1.0, 4], [3, 1], [2, 2]])
PRIOR = bm.Discrete([0.5, 0.3, 0.2], ATOMS)
ROWS = np.array([[1, 0], [0.5, 1], [0, 2], [1, 1], [0.2, 0.1]])


def assert_bayes(experiment, log_likelihoods):
    belief, log_joint = experiment.posterior(KEY), np.log(PRIOR.weights) + log_likelihoods.sum(1)
    np.testing.assert_allclose(belief.class_probs, special.softmax(log_joint), atol=2e-3)
    np.testing.assert_allclose(belief.log_evidence, special.logsumexp(log_joint), atol=5e-3)


def camera_logs(y, rates, sigma, gain=1.0, well=np.inf):
    counts = np.arange(80)[:, None, None]
    terms = stats.poisson.pmf(counts, rates) * stats.norm.pdf(
        y, gain * np.minimum(counts, well), gain * sigma
    )
    return np.log(terms.sum(0))


@pytest.mark.slow
def test_camera_rounds_keep_their_own_sizes_and_settings():
    y = np.array([2.5, 7.1, 6.0, -0.4, 1.2])
    camera = bm.CameraChannel(ROWS[:2], 0.1, read_noise=[0.5, 1.5], gain=2)
    experiment = bm.Experiment(camera, PRIOR, capacity=3).update(ROWS[:2], y[:2])
    experiment = experiment.update(ROWS[2], y[2], read_noise=0.8, full_well=3)
    experiment = experiment.update(ROWS[3:], y[3:], gain=1)
    sigma, gain = np.array([0.5, 1.5, 0.8, 0.5, 1.5]), np.array([2, 2, 2, 1, 1])
    well = np.array([np.inf, np.inf, 3, np.inf, np.inf])
    assert_bayes(experiment, camera_logs(y, ATOMS @ ROWS.T + 0.1, sigma, gain, well))
    np.testing.assert_allclose(experiment.phi, ROWS)
    np.testing.assert_allclose(experiment.y, y)


@pytest.mark.slow
def test_a_likelihood_keeps_its_settings_for_each_row_and_compiles_once(caplog):
    def gated(gates):
        return lambda means: dist.Binomial(jnp.array(gates), -jnp.expm1(-means / 10))

    experiment = bm.Experiment(bm.LikelihoodChannel(ROWS[:2], gated([10, 20])), PRIOR)
    options = {"constraint": bm.constraints.box(0.01, 1), "steps": 5}
    assert experiment.posterior(KEY).log_evidence == pytest.approx(0, abs=1e-6)
    experiment.propose(KEY, **options)
    experiment = experiment.update(ROWS[:2], [2, 5])
    with jax.log_compiles():
        experiment.propose(KEY, **options)
        experiment = experiment.update(ROWS[2:4], [9, 3], likelihood=gated([30, 10]))
        chances = -np.expm1(-ATOMS @ ROWS[:4].T / 10)
        assert_bayes(experiment, stats.binom.logpmf([2, 5, 9, 3], [10, 20, 30, 10], chances))
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    with pytest.raises(ValueError, match="do not suit a round of 1 rows"):
        experiment.update(ROWS[0], 1)


@pytest.mark.slow
def test_a_simulated_camera_finds_each_line():
    lines = bm.Discrete(np.full(4, 0.25), 20 * np.eye(4))
    camera = bm.CameraChannel(np.ones((1, 4)), 0.01, read_noise=1, gain=3, offset=100)
    options = {"rounds": 3, "steps": 40, "constraint": bm.constraints.box(0, 1)}
    run = bm.simulate_online(KEY, camera, lines, lines.atoms, **options)
    np.testing.assert_array_equal(run.class_probs[:, -1].argmax(-1), np.arange(4))


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [None, 1.0], ids=["poisson", "camera"])
def test_a_gaussian_mixture_under_photon_noise(sigma):
    prior = bm.GaussianMixture([0.5, 0.5], [[1, 4], [4, 4]], [[2, 0.1], [2, 0.1]])
    channel = bm.PoissonChannel([[1, 1]], 0.2)
    if sigma:
        channel = bm.CameraChannel([[1, 1]], 0.2, read_noise=sigma)
    experiment = bm.Experiment(channel, prior, capacity=2).update([1, 0], 2)
    x = np.linspace(-8, 14, 2001)[:, None]
    rates = np.maximum(x, 0) + 0.2
    logs = camera_logs(2, rates, sigma) if sigma else stats.poisson.logpmf(2, rates)
    joint = (stats.norm.pdf(x, [1, 4], 2**0.5) * np.exp(logs)).sum(0) * 0.011 / 2
    belief = experiment.posterior(KEY)
    assert abs(belief.log_evidence - np.log(joint.sum())) < 0.03
    assert abs(belief.class_probs[1] - joint[1] / joint.sum()) < 0.02
    if not sigma:  # some draws are negative, and only the first feature tells the classes apart
        assert experiment.propose(KEY, target="class", steps=60)[0, 0] > 1.35


def test_a_subclass_keeps_its_own_rates():
    class Saturating(bm.PoissonChannel):
        def rates(self, x):
            return 5 * jnp.tanh(super().rates(x) / 5)

    experiment = bm.Experiment(Saturating(ROWS[:1], 0.1), PRIOR).update(ROWS[0], 2)
    rates = 5 * np.tanh((ATOMS @ ROWS[:1].T + 0.1) / 5)
    assert_bayes(experiment, stats.poisson.logpmf(2, rates))
