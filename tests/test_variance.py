"""Variance reduction must leave the mean alone, and add no noise where there was little."""

import jax
import numpy as np
import pytest
from reference import assert_within, over_keys

import bregmi as bm
from bregmi.estimators import mixtures


def mixture(between, within, rank):
    rng, labels = np.random.default_rng(0), np.arange(24) % 4
    factors = rng.normal(size=(24, 40, rank)) / rank**0.5
    means = between * rng.normal(size=(4, 40))[labels] + within * rng.normal(size=(24, 40))
    prior = bm.GaussianMixture(rng.dirichlet(np.full(24, 5)), means, factors @ factors.mT, labels)
    return bm.GaussianChannel(rng.normal(size=(6, 40)) / 40**0.5, 0.2), prior


@jax.jit
def class_gradients(channel, prior):
    def information(phi, key):
        model = channel.replace(phi=phi)
        return bm.mutual_information(key, model, prior, target="class", num_samples=512)

    keys = jax.random.split(jax.random.key(0), 64)
    return jax.lax.map(lambda key: jax.grad(information)(channel.phi, key), keys)


def log_posterior_loss(phi, channel, prior, key):
    """−H(C | Y) by pathwise draws from every component, which shares no code with the rule."""
    means = prior.means @ phi.T
    covs = phi @ prior.covs @ phi.T + channel.noise_matrix
    roots = jax.lax.map(jax.numpy.linalg.cholesky, covs)
    y = means[:, None] + jax.random.normal(key, (24, 128, 6)) @ roots.mT
    logs = jax.lax.map(lambda c: jax.scipy.stats.multivariate_normal.logpdf(y, *c), (means, covs))
    probs = jax.nn.softmax(logs + jax.numpy.log(prior.weights)[:, None, None], 0)
    own = (probs * (prior.labels[:, None] == prior.labels)[..., None]).sum(0)
    return prior.weights @ jax.numpy.log(own).mean(1)


@pytest.mark.slow
def test_class_controls_have_mean_zero():
    channel, prior = mixture(0.7, 0.4, 20)
    ours = np.asarray(class_gradients(channel, prior))
    exact, error = over_keys(lambda k: jax.grad(log_posterior_loss)(channel.phi, channel, prior, k))
    assert_within(ours.mean(0), exact, np.hypot(error, ours.std(0) / 8))


def hard_mixtures():
    """An empty class, an unused one, far clusters, singular covariances and a faint signal."""
    channel, prior = mixture(0.5, 0.5, 20)
    weights = prior.weights * (prior.labels != 1)
    yield channel, prior.replace(weights=weights / weights.sum())
    yield channel, prior.replace(labels=np.where(prior.labels == 1, 0, prior.labels))
    yield channel, prior.replace(means=prior.means + 1e3 * (np.arange(24) < 12)[:, None])
    yield mixture(0.3, 0.3, 1)
    yield channel.replace(noise_cov=1e9), prior


def test_class_controls_only_take_noise_away(monkeypatch):
    shapes = [(0.5, 0.5, 20), (1, 0.2, 200), (0.1, 0.1, 200), (0.3, 0.1, 200), (0, 0.3, 4)]
    problems = [*(mixture(*shape) for shape in shapes), *hard_mixtures()]

    def moments():
        gradients = np.array([class_gradients(*problem) for problem in problems], float)
        jax.clear_caches()
        return gradients.mean(1), gradients.var(1)

    means, variances = moments()
    monkeypatch.setattr(mixtures, "gaussian_control", lambda *_: None)
    plain_means, plain_variances = moments()
    for case in zip(means, plain_means, np.sqrt((variances + plain_variances) / 64), strict=True):
        assert_within(*case)
    ratios = variances.sum((1, 2)) / plain_variances.sum((1, 2))
    assert ratios.max() < 1.01 and ratios[: len(shapes)].mean() < 0.8, ratios


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 70])
def test_tiles_serve_uneven_and_empty_classes(classes):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.geometric(3 / (classes + 3), 600) - 1, classes - 1)
    labels[labels == 1] = 0
    weights, rates = rng.dirichlet(np.ones(600)), rng.gamma(2, 1, 600) + 6 * labels / classes

    def exact(rates):
        joint = weights[:, None] * jax.scipy.stats.poisson.pmf(np.arange(60), rates[:, None])
        joint = jax.ops.segment_sum(joint, labels, classes) + 1e-15
        return (joint * jax.numpy.log(joint / joint.sum(0) / joint.sum(1)[:, None])).sum()

    def estimated(rates, key):
        prior = bm.Discrete(weights, rates[:, None], labels)
        return bm.mutual_information(key, bm.PoissonChannel([[1.0]]), prior, target="class")

    rates = rates.astype("f4")
    means, errors = over_keys(lambda key: jax.value_and_grad(estimated)(rates, key))
    for mean, truth, error in zip(means, jax.value_and_grad(exact)(rates), errors, strict=True):
        assert_within(mean, truth, error + 1e-7, 1e-3)
