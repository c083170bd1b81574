"""Posteriors against Bayes' rule written out in NumPy, and simulation against its law."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_within, problem
from scipy import special, stats

import bregmi as bm
from bregmi.core.sampling import poisson_quantile


def bayes(channel, source, other, y):
    """Coutts et al., eq 14 to 22, in the printed information form."""
    phi, inv = np.asarray(channel.phi, complex), np.linalg.inv
    circular = np.iscomplexobj(channel.phi)
    weights, means, covs, labels = [], [], [], []
    for w, chi, omega, c in zip(
        source.weights, source.means, source.covs, source.labels, strict=True
    ):
        for s, mu, gamma in zip(other.weights, other.means, other.covs, strict=True):
            sigma = phi @ np.asarray(gamma) @ phi.conj().T + np.asarray(channel.noise_cov)
            clean = y - phi @ np.asarray(mu) - np.asarray(channel.noise_mean)
            total, d = sigma + phi @ np.asarray(omega) @ phi.conj().T, clean - phi @ np.asarray(chi)
            exponent = (d.conj() @ inv(total) @ d).real
            volume = np.linalg.det((1 if circular else 2) * np.pi * total).real
            weights.append(float(w * s) * (np.exp(-exponent) / volume) ** (1 if circular else 0.5))
            covs.append(inv(phi.conj().T @ inv(sigma) @ phi + inv(omega)))
            means.append(covs[-1] @ (phi.conj().T @ inv(sigma) @ clean + inv(omega) @ chi))
            labels.append(int(c))
    probs, means = np.array(weights) / sum(weights), np.array(means)
    centred = means - probs @ means
    cov = np.tensordot(probs, covs, 1) + (centred.T * probs) @ centred.conj()
    return probs @ means, cov, np.bincount(labels, probs), np.log(sum(weights))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["signal", "nuisance"])
@pytest.mark.parametrize(
    "name", ["gaussian_gmm_gm_input_noise_class", "complex_gmm_gm_input_noise_class"]
)
def test_gaussian_mixtures(key, name, target):
    channel, prior, _ = problem(name)
    y = np.asarray(bm.simulate(key, channel, prior, num_samples=6).y).reshape(2, 3, -1)
    result = bm.posterior(key, channel, prior, y, target=target)
    sources = (prior, channel.input_noise)[:: 1 if target == "signal" else -1]
    mean, cov, probs, evidence = bayes(channel, *sources, y[1, 2])
    found = result.mean, result.covariance, result.class_probs, result.log_evidence
    for actual, expected in zip(found, (mean, cov, probs, evidence), strict=True):
        np.testing.assert_allclose(actual[1, 2], expected, atol=2e-5)
    draws = np.asarray(result.sample(key, 20000))[:, 1, 2] - mean
    assert_within(draws.mean(0), 0, draws.std(0) / 20000**0.5)
    products = draws[:, :, None] * draws[:, None].conj()
    assert_within(products.mean(0), cov, products.std(0) / 20000**0.5)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_poisson_atoms(key, scale):
    atoms = np.array([[1, 2], [1.001, 2], [1, 2.002], [0, 2]])
    prior = bm.Discrete([0.1, 0.2, 0.3, 0.4], atoms, [0, 0, 1, 1])
    channel, y = bm.PoissonChannel(scale * np.eye(2)), np.ceil([scale, 2 * scale])
    joint = np.array(prior.weights) * stats.poisson.pmf(
        y, np.array(channel.rates(prior.atoms), float)
    ).prod(1)
    result, probs = bm.posterior(key, channel, prior, y), joint / joint.sum()
    np.testing.assert_allclose(result.log_evidence, np.log(joint.sum()), atol=1e-4)
    np.testing.assert_allclose(result.mean, probs @ atoms, rtol=1e-5)
    np.testing.assert_allclose(result.class_probs, probs.reshape(2, 2).sum(1), atol=1e-4)


def test_impossible_counts_have_no_evidence(key):
    result = bm.posterior(
        key, bm.PoissonChannel([[1], [0]]), bm.Discrete([0.5, 0.5], [[0], [1]]), [2, 1]
    )
    assert result.log_evidence == -np.inf
    np.testing.assert_allclose(result.class_probs, [0, 1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["isotropic", "diagonal", "low_rank"])
def test_covariance_forms_equal_their_dense_matrices(key, form):
    rng = np.random.default_rng(0)
    factors, diagonal = rng.normal(size=(3, 4, 2)), rng.uniform(size=(3, 4))
    covs, dense = {
        "isotropic": (diagonal[:, 0], diagonal[:, :1, None] * np.eye(4)),
        "diagonal": (diagonal, diagonal[..., None] * np.eye(4)),
        "low_rank": (
            bm.LowRank(factors, diagonal),
            factors @ factors.mT + diagonal[..., None] * np.eye(4),
        ),
    }[form]
    channel, means = bm.GaussianChannel(rng.normal(size=(2, 4)), [0.5, 1]), rng.normal(size=(3, 4))
    results = []
    for prior in (bm.GaussianMixture([0.2, 0.3, 0.5], means, each) for each in (covs, dense)):
        belief = bm.posterior(key, channel, prior, [0.3, -1])
        results.append((belief.mean, belief.covariance, bm.mutual_information(key, channel, prior)))
        x, labels = map(np.asarray, prior.sample(key, 30000))
        products = np.einsum("di,dj->dij", *[x[labels == 2] - means[2]] * 2)
        assert_within(products.mean(0), dense[2], products.std(0) / len(products) ** 0.5)
    for structured, full in zip(*results, strict=True):
        np.testing.assert_allclose(structured, full, atol=1e-4)


@given(st.floats(-4, 6))
def test_poisson_quantiles_match_scipy(exponent):
    rate, u = np.float32(10**exponent), np.float32((np.arange(20000) + 0.5) / 20000)
    counts = np.asarray(poisson_quantile(u, rate), float)
    slack = 3e-5 + 1e-7 * rate**0.5
    assert np.all(stats.poisson.cdf(counts, float(rate)) >= u - slack)
    assert np.all(stats.poisson.cdf(counts - 1, float(rate)) <= u + slack)


@pytest.mark.parametrize("rate", [0.3, 1e7, 1e12])
def test_counts_have_their_mean_and_variance(key, rate):
    y = np.asarray(bm.PoissonChannel([[rate]]).sample(key, np.ones((100000, 1))), float)
    z = (y - np.float32(rate)) / rate**0.5
    assert_within(
        [z.mean(), (z**2).mean()], [0, 1], np.array([z.std(), (z**2).std()]) / 100000**0.5
    )


def test_counts_refuse_a_pathwise_derivative(key):
    with pytest.raises(NotImplementedError, match="pathwise"):
        jax.grad(lambda phi: bm.PoissonChannel(phi).sample(key, [1.0]).sum())(np.ones((1, 1)))


def test_fit_recovers_a_mixture_in_any_units(key):
    truth = bm.GaussianMixture(
        [0.3, 0.7], [[-3, 0], [3, 1]], [[[1, 0.8], [0.8, 1]], [[0.5, 0], [0, 2]]]
    )
    X = np.asarray(truth.sample(key, 20000)[0], float)
    for unit, offset in [(np.ones(2), 0), (np.array([1e-6, 1e4]), 100)]:
        fitted = bm.GaussianMixture.fit(key, (X + offset) * unit, components=2)
        order = np.argsort(fitted.weights)
        np.testing.assert_allclose(fitted.weights[order], truth.weights, atol=0.015)
        np.testing.assert_allclose(fitted.means[order] / unit - offset, truth.means, atol=0.06)
        np.testing.assert_allclose(fitted.covs[order] / np.outer(unit, unit), truth.covs, atol=0.1)


@pytest.mark.parametrize("brightness", [0.01, 30, 1e6])
def test_many_atoms_match_the_pmf(key, brightness):
    rng = np.random.default_rng(0)
    rates = brightness * rng.gamma(4, size=(1024, 4)) * (rng.random((1024, 4)) > 0.05)
    rates = np.repeat(rates[::2], 2, 0) + brightness**0.5 * np.tile([0, 1], 512)[:, None]
    prior, channel = bm.Discrete.fit(key, rates), bm.PoissonChannel(np.eye(4))
    y = rng.poisson(rates[:20])
    logs = stats.poisson.logpmf(y[:, None], np.asarray(prior.atoms, float)).sum(-1)
    belief = bm.posterior(key, channel, prior, y)
    np.testing.assert_allclose(belief.class_probs, special.softmax(logs, 1), atol=2e-4)
    exact = special.logsumexp(logs, 1) - np.log(1024)
    np.testing.assert_allclose(belief.log_evidence, exact, atol=5e-4)

    def evidence(gain):
        return bm.posterior(key, channel.replace(phi=gain * np.eye(4)), prior, y).log_evidence.sum()

    slope = (y - np.asarray(belief.mean)).sum()
    np.testing.assert_allclose(jax.grad(evidence)(1.0), slope, rtol=2e-3, atol=brightness * 1e-4)


def test_many_draws_from_wide_components_have_their_covariances(key):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(4, 12, 12)) / 12**0.5
    prior = bm.GaussianMixture([0.6, 0, 0.1, 0.3], rng.normal(size=(4, 12)), roots @ roots.mT)
    x, labels = map(np.asarray, prior.sample(key, 20000))
    for k in (0, 2, 3):
        cov, rows = np.asarray(prior.covs[k]), x[labels == k]
        error = np.sqrt((np.outer(np.diag(cov), np.diag(cov)) + cov**2) / len(rows))
        assert_within(np.cov(rows.T), cov, error)
