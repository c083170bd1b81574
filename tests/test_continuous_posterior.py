"""Posteriors under continuous priors, against grids."""

import jax
import jax.numpy as jnp
import latent_quadrature as grid
import numpy as np
import pytest
from reference import problem

import bregmi as bm


@pytest.mark.slow
@pytest.mark.parametrize("dark", [0.0, 1.5])
def test_topics(key, dark):
    channel, prior, _ = problem("poisson_topics_signal")
    channel = channel.replace(dark_current=dark)
    for y in ([0, 0], [7, 2]):
        result = bm.posterior(key, channel, prior, y)
        mean, covariance, probs, evidence = grid.posterior(channel, *grid.topic_nodes(prior), y)
        np.testing.assert_allclose(result.mean, mean, rtol=1e-3)
        np.testing.assert_allclose(result.class_probs, probs, atol=2e-4)
        np.testing.assert_allclose(result.log_evidence, evidence, atol=1e-3)
    np.testing.assert_allclose(result.covariance, covariance, atol=2e-3 * covariance.max())
    draws = np.asarray(result.sample(key, 4000))
    assert np.all(np.abs(draws.mean(0) - mean) < 5 * np.sqrt(np.diag(covariance) / 4000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [("auto", 0.015), ("prior_draws", 0.015), ("laplace", 0.03), ("nuts", 0.03)],
)
def test_lognormal(key, method, tolerance):
    channel, prior, _ = problem("poisson_lognormal_2d_signal")
    result = bm.posterior(key, channel, prior, [6, 1], method=method)
    mean, _, probs, evidence = grid.posterior(channel, *grid.lognormal_nodes(prior, 24), [6, 1])
    np.testing.assert_allclose(result.mean, mean, rtol=tolerance)
    np.testing.assert_allclose(result.class_probs[1], probs[2], atol=tolerance)
    np.testing.assert_allclose(result.log_evidence, evidence, atol=2 * tolerance)
    if method == "laplace":
        assert result.diagnostics["converged"] and result.diagnostics["positive_definite"]
    elif method == "nuts":
        assert result.diagnostics["divergences"] == 0
    else:
        assert result.diagnostics["ess"] > 5_000  # components share their draws, which count once


def test_laplace_leaves_a_saddle(key):
    """The diagonal holds a saddle at (2.07, 2.07), between two modes."""
    prior = bm.LogNormalMixture([1.0], [[0.0, 0.0]], [1.0])
    result = bm.posterior(key, bm.PoissonChannel([[1.0, 1.0]]), prior, [20], method="laplace")
    assert result.diagnostics["converged"] and result.diagnostics["positive_definite"]
    assert result.mean.max() > 3 * result.mean.min()


@pytest.mark.slow
def test_collapsed_weights_are_annealed(key):
    """Rows that share no feature have the evidence of each alone."""
    rows = 28
    prior = bm.LogNormalMixture([1.0], np.zeros((1, 2 * rows)), [2.0])
    channel = bm.PoissonChannel(5 * np.kron(np.eye(rows), np.ones((1, 2))))
    result = bm.posterior(key, channel, prior, np.full((32, rows), 60))
    pair = bm.LogNormalMixture([1.0], np.zeros((1, 2)), 2 * np.eye(2)[None])
    mean, _, _, evidence = grid.posterior(bm.PoissonChannel([[5.0, 5.0]]), *fine_nodes(pair), [60])
    assert result.diagnostics["annealed"].mean() > 0.9
    # Each repeat is unbiased for p(y), not for its log. The average has an error of 0.13 nats.
    errors = np.asarray(result.log_evidence - rows * evidence)
    assert abs(np.log(np.exp(errors).mean())) < 0.4
    assert np.median(np.abs(errors)) < 0.7
    np.testing.assert_allclose(result.mean.mean(), mean.mean(), rtol=0.01)


def fine_nodes(prior):
    t = np.linspace(-7, 5, 300)
    logs = np.stack(np.meshgrid(t, t), -1).reshape(1, -1, 2)
    return np.exp(logs), jax.nn.log_softmax(-(logs**2).sum(-1) / (2 * prior.covs[0, 0, 0]))


class Fluorescent(bm.Prior):
    """A user's own prior: a spectrum of unknown brightness on a random background."""

    spectra: jax.Array
    background: jax.Array

    dimension = property(lambda self: self.spectra.shape[1])
    latent_dimension = property(lambda self: 2)

    def transform(self, normals):
        scales = jnp.exp(0.5 * normals)
        return scales[:, :1] * self.spectra + scales[:, 1:] * self.background


def fluorescent_nodes(prior):
    logs = bm.LogNormalMixture([1.0], np.zeros((1, 2)), 0.25 * np.eye(2)[None])
    scales, log_prior = grid.lognormal_nodes(logs, 16)
    x = scales[..., :1] * prior.spectra[:, None] + scales[..., 1:] * prior.background
    return x, log_prior + jnp.log(prior.weights)[:, None]


@pytest.mark.slow
def test_own_prior_with_unknown_brightness_and_background(key):
    prior = Fluorescent(
        [0.4, 0.6], spectra=[[3.0, 0.5, 1.0], [0.5, 3.0, 1.0]], background=[1.0, 1.0, 2.0]
    )
    channel = bm.PoissonChannel([[1.0, 0.0, 0.2], [0.0, 1.0, 0.2]])
    assert prior.sample(key, 5)[0].shape == (5, 3)
    mean, _, probs, _ = grid.posterior(channel, *fluorescent_nodes(prior), [5, 2])
    result = bm.posterior(key, channel, prior, [5, 2], method="importance")
    np.testing.assert_allclose(result.mean, mean, rtol=0.02)
    np.testing.assert_allclose(result.class_probs, probs, atol=0.01)

    def estimated(prior):
        options = {"target": "class", "method": "prior_draws", "num_samples": 2**15}
        return bm.mutual_information(key, channel, prior, **options)

    def exact(prior):
        return grid.information(channel, prior, fluorescent_nodes, "class")

    (value, gradient), (truth, slope) = (
        jax.jit(jax.value_and_grad(f))(prior) for f in (estimated, exact)
    )
    np.testing.assert_allclose(value, truth, rtol=0.02)
    np.testing.assert_allclose(gradient.background, slope.background, rtol=0.08)


@pytest.mark.parametrize(
    ("y", "cause"), [([-1, 2], "negative"), ([0.5, 2], "fractional"), ([1, 2, 3], "shape")]
)
@pytest.mark.parametrize("name", ["poisson_topics_signal", "poisson_lognormal_2d_signal"])
def test_bad_counts(key, name, y, cause):
    with pytest.raises(ValueError, match=cause):
        bm.posterior(key, *problem(name)[:2], y)
