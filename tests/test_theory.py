"""Wang et al., Theorems 6 to 9 and Corollaries 1 to 3."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import CASES, array, assert_within, over_keys, prior_of, problem
from scipy import stats
from scipy.special import rel_entr, softmax

import bregmi as bm

KEY = jax.random.key(0)
ATOMS, WEIGHTS = np.array([0.5, 1.0, 3.0]), np.array([0.5, 0.2, 0.3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "poisson_atoms_dark_signal",
        "poisson_atoms_no_dark_zero_entries_class",
        "gaussian_gmm_class",
        "gaussian_gmm_gm_input_noise_nuisance",
        "complex_closed_form_signal",
    ],
)
def test_theorems_6_and_7_the_expected_bregman_matrix_is_the_gradient(name):
    channel, prior, target = problem(name)
    expected = array(CASES[name]["grad_phi"])
    mean, stderr = over_keys(
        lambda key: bm.expected_bregman(key, channel, prior, target=target, num_samples=4096)
    )
    assert stderr.max() < 0.01 * np.abs(expected).max()
    assert_within(mean, expected, stderr, 1e-5)


def test_the_expected_bregman_matrix_refuses_to_magnify_rounding():
    channel, prior, _ = problem("gaussian_closed_form_input_noise_1e-6_signal")
    with pytest.raises(ValueError, match="noise_cov must not be so small"):
        bm.expected_bregman(KEY, channel.replace(noise_cov=1e-9), prior, num_samples=256)


def scalar_problem(channel, joint):
    """The library's gradient in the channel, E[X|y], and E D_F(X, E[X|Y]) for the joint mass."""
    prior = bm.Discrete(WEIGHTS, ATOMS[:, None])
    slopes = over_keys(lambda key: jax.grad(bm.mutual_information, 1)(key, channel, prior))
    mean = ATOMS @ joint / joint.sum(0)
    x, estimates = (each.reshape(-1, 1) for each in np.broadcast_arrays(ATOMS[:, None], mean))
    risk = jax.jit(bm.bregman_risk)(
        bm.bregman_generator(channel), x, estimates, weights=joint.ravel()
    )
    return slopes, mean, risk


def test_corollaries_1_and_2_the_scalar_poisson_channel():
    rates = 1.5 * ATOMS + 0.4
    joint = WEIGHTS[:, None] * stats.poisson.pmf(np.arange(30), rates[:, None])
    (slope, stderr), mean, risk = scalar_problem(bm.PoissonChannel([[1.5]], 0.4), joint)
    terms = joint * np.log(rates[:, None] / (1.5 * mean + 0.4))
    assert_within(slope.phi, ATOMS @ terms.sum(1), stderr.phi, 1e-5)
    assert_within(slope.dark_current, terms.sum(), stderr.dark_current, 1e-5)
    assert_allclose(risk, ATOMS @ terms.sum(1), rtol=1e-4)


def test_corollary_3_the_scalar_gaussian_channel():
    grid = np.arange(-5, 10, 0.1)
    joint = WEIGHTS[:, None] * stats.norm.pdf(grid, 1.5 * ATOMS[:, None], 0.8) * 0.1
    (slope, stderr), mean, risk = scalar_problem(bm.GaussianChannel([[1.5]], 0.64), joint)
    expected = 1.5 / 0.64 * (joint * (ATOMS[:, None] - mean) ** 2).sum()
    assert_within(slope.phi, expected, stderr.phi, 1e-5)
    assert_allclose(risk, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["relative_entropy_gaussians", "relative_entropy_mixtures"])
def test_theorem_8_relative_entropy(name):
    p, q = prior_of(CASES[name]["prior"]), prior_of(CASES[name]["prior_q"])
    mean, stderr = over_keys(lambda key: bm.relative_entropy(key, p, q, num_samples=2**14), 16)
    assert stderr < 2e-3 * CASES[name]["mi"]
    assert_within(mean, CASES[name]["mi"], stderr, 2e-5)


def gaussian(mean, cov):
    return bm.GaussianMixture([1.0], [mean], [cov])


@pytest.mark.parametrize(
    ("p", "q", "expected"),
    [
        (([0, 0], np.eye(2)), ([0, 0], np.eye(2)), 0.0),
        (([0, 0], np.eye(2)), ([1e-3, 0], np.eye(2)), 5e-7),
        (([1e4, 0], np.diag([1, 1e-12])), ([1e4 + 1, 1e-6], np.diag([1, 1e-12])), 1.0),
        (([0, 0], np.eye(2)), ([100, 0], np.eye(2)), 5000.0),
        (([0, 0], np.eye(2)), ([0, 0], np.diag([1e6, 1])), np.log(1e3) - 0.5),
        (([0, 0], np.ones((2, 2))), ([1, 1], np.ones((2, 2))), 0.5),
        (([0, 0], np.ones((2, 2))), ([0, 0], np.eye(2)), np.inf),
        (([0, 0], np.eye(2)), ([0, 0], np.diag([1, 0])), np.inf),
    ],
)
def test_relative_entropy_at_any_scale(p, q, expected):
    assert_allclose(bm.relative_entropy(KEY, gaussian(*p), gaussian(*q)), expected, rtol=3e-3)


def test_relative_entropy_of_widely_separated_clusters():
    p = bm.GaussianMixture([0.5, 0.5], [[-1e5], [1e5]], [1.0, 1.0])
    expected = (np.log(4) + 1 / 4 - 1) / 2
    assert_allclose(bm.relative_entropy(KEY, p, p.replace(covs=[4.0, 4.0])), expected, rtol=3e-3)


def test_relative_entropy_of_log_normals():
    p, q = (bm.LogNormalMixture([1.0], [[mean, 0]], [np.eye(2)]) for mean in (0, 2))
    assert_allclose(bm.relative_entropy(KEY, p, q), 2, rtol=3e-3)
    with pytest.raises(ValueError, match="unless both are log-normal"):
        bm.relative_entropy(KEY, p, q.logarithm)


def test_relative_entropy_of_atoms():
    p, q = bm.Discrete(WEIGHTS, ATOMS[:, None]), softmax([0.0, 1.0, -1.0])
    assert_allclose(
        bm.relative_entropy(KEY, p, p.replace(weights=q)), rel_entr(WEIGHTS, q).sum(), rtol=3e-3
    )
    assert bm.relative_entropy(KEY, p, p.replace(weights=[0.5, 0.5, 0.0])) == np.inf
    with pytest.raises(ValueError, match="p has 1 features, but q has 2"):
        bm.relative_entropy(KEY, p, gaussian([0, 0], np.eye(2)))
    with pytest.raises(NotImplementedError):
        jax.grad(lambda w: bm.relative_entropy(KEY, p, p.replace(weights=w)))(q)


def spiral(t):
    return bm.GaussianChannel((1 + 2 * t) * jnp.array([[jnp.cos(t), jnp.sin(t)]]), 1.0)


def test_theorem_9_lengths_on_the_graph_of_information():
    prior, t = gaussian([0, 0], [4.0, 1.0]), np.linspace(0, 1, 2001)
    phi = (1 + 2 * t) * np.array([np.cos(t), np.sin(t)])
    graph = np.vstack([phi, np.log1p([4, 1] @ phi**2) / 2])
    steps = np.linalg.norm(np.diff(graph), axis=0)
    assert_allclose(bm.curve_length(KEY, spiral, prior), steps.sum(), rtol=1e-5)
    metric, move = (
        bm.information_metric(KEY, spiral(t[500:502].mean()), prior),
        np.diff(phi)[:, 500],
    )
    assert_allclose(np.sqrt(move @ metric @ move), steps[500], rtol=1e-5)


def test_the_metric_of_a_complex_matrix():
    channel = bm.GaussianChannel([[1 + 2j]], 1.0)
    slope = 2 * np.array([1, 2]) / 6  # of log(1 + |φ|²)
    metric = bm.information_metric(KEY, channel, gaussian([0], [1.0]))
    assert_allclose(metric, np.eye(2) + np.outer(slope, slope), rtol=1e-5)
