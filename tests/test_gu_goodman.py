"""The reconstructed Gu-Goodman approximation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import CASES, array, problem
from scipy.stats import multivariate_normal

import bregmi as bm

KEY = jax.random.key(0)


def approximation(channel, prior, target="signal", method="gu_goodman"):
    def information(phi):
        return bm.mutual_information(
            KEY, channel.replace(phi=phi), prior, target=target, method=method
        )

    return information


def entropy(channel, components, zero_mean):
    """−log p(E Y) and its gradient, written out, for (weight, mean, covariance) of Z."""
    phi, total = np.asarray(channel.phi, float), sum(w for w, _, _ in components)
    centre = sum(w * mean for w, mean, _ in components) / total
    density, slope = 0, 0
    for weight, mean, cov in components:
        d = 0 * mean if zero_mean else mean - centre
        output = phi @ cov @ phi.T + channel.noise_matrix
        u = np.linalg.solve(output, phi @ d)
        share = weight / total * multivariate_normal.pdf(phi @ d, cov=output)
        density += share
        slope += share * (np.linalg.solve(output, phi @ cov) + np.outer(u, d - cov @ phi.T @ u))
    return np.r_[-np.log(density), np.ravel(slope / density)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "zero_mean"), [("signal", False), ("class", False), ("nuisance", True)]
)
def test_value_and_gradient_are_the_written_out_formulas(target, zero_mean):
    channel, prior, _ = problem("gaussian_gmm_gm_input_noise_class")
    x, n = (
        list(zip(s.weights, s.means, s.covs, strict=True)) for s in (prior, channel.input_noise)
    )

    def measured(signals):
        sums = [[a[0] * b[0], a[1] + b[1], a[2] + b[2]] for a in signals for b in n]
        return entropy(channel, sums, zero_mean)

    if target == "class":
        groups = [
            [x[k] for k in np.flatnonzero(prior.labels == c)] for c in range(prior.num_classes)
        ]
        rest = sum(w * measured(g) for w, g in zip(prior.class_weights, groups, strict=True))
    else:
        rest = entropy(channel, n if target == "signal" else x, zero_mean)
    method = "gu_goodman_zero_mean" if zero_mean else "gu_goodman"
    value, slope = jax.value_and_grad(approximation(channel, prior, target, method))(channel.phi)
    assert_allclose(np.r_[value, slope.ravel()], measured(x) - rest, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["gaussian_closed_form_input_noise_1e-6_signal", "complex_closed_form_signal"]
)
def test_it_is_exact_for_single_gaussians(name):
    channel, prior, _ = problem(name)
    value, slope = jax.value_and_grad(approximation(channel, prior))(channel.phi)
    assert_allclose(value, CASES[name]["mi"], rtol=1e-5)
    assert_allclose(slope, array(CASES[name]["grad_phi"]), atol=2e-5)


def test_its_estimate_admits_that_it_fails_for_separated_means():
    channel, bpsk = bm.GaussianChannel([[4.0]], 1.0), bm.Discrete([0.5, 0.5, 0.0], [[1], [-1], [0]])
    result = bm.estimate(KEY, channel, bpsk, method="gu_goodman")
    assert_allclose([result.value, result.lower, result.upper], [8, 0, np.log(2)], atol=1e-5)
    assert not result.resolved


def test_second_derivatives_are_right():
    prior = bm.GaussianMixture([1.0], [[0.0, 0.0]], [[[2.0, 0.5], [0.5, 1.0]]])
    channel = bm.GaussianChannel([[1.0, -0.4]], 0.5)
    exact = jax.hessian(lambda phi: jnp.log1p((phi @ prior.covs[0] @ phi.T).sum() / 0.5) / 2)
    actual = jax.jit(jax.hessian(approximation(channel, prior)))
    assert_allclose(actual(channel.phi), jax.jit(exact)(channel.phi), atol=1e-5)
