"""Fitting, checking and converting continuous priors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import bregmi as bm
from bregmi.priors.gamma import log_gamma_at, quantile_table

SCORES = np.linspace(-3, 3, 13, dtype=np.float32)
log_quantiles = jax.jit(lambda shape: log_gamma_at(quantile_table(shape), SCORES))


@given(st.floats(-1.5, 5))
def test_gamma_quantiles(power):
    shape = 10.0**power
    levels = stats.gamma.cdf(np.exp(np.asarray(log_quantiles(np.float32(shape)), float)), shape)
    np.testing.assert_allclose(levels, stats.norm.cdf(SCORES), atol=5e-4)


@pytest.mark.slow
def test_normal_forms_draw_from_their_distributions(key):
    two = jnp.array([1.0, 3.0])
    laws = [
        dist.LogNormal(0.0, 0.5).expand([2]),
        dist.Gamma(two, 2).to_event(1),
        dist.Beta(two, 2.0),
        dist.Dirichlet(two),
        dist.StudentT(5.0, two),
        dist.Exponential(two),
        dist.Uniform(0, two),
        dist.LowRankMultivariateNormal(two, jnp.ones((2, 1)), two),
    ]
    prior = bm.Mixture(np.full(8, 1 / 8), laws)
    normals = np.random.default_rng(0).normal(size=(4000, 8, prior.latent_dimension))
    draws = np.asarray(jax.jit(jax.vmap(prior.transform))(normals), float)
    expected = jax.jit(lambda: [(law.mean, law.variance) for law in laws])()
    for x, (mean, variance) in zip(draws.swapaxes(0, 1), expected, strict=True):
        assert np.all(np.abs(x.mean(0) - mean) < 5 * np.sqrt(variance / 4000))
        np.testing.assert_allclose(x.var(0), variance, rtol=0.25)


CORRELATION = np.array([[1, 0.6, 0.2], [0.6, 1, 0], [0.2, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "law",
    [
        dist.CAR(np.ones(3), 0.7, 2.0, 1 - np.eye(3)),
        dist.CirculantNormal(np.zeros(4), np.array([2, 0.5, 0, 0.5])),
        dist.GaussianCopula(dist.Exponential(np.ones(3)), CORRELATION),
        dist.GaussianRandomWalk(2.0, 3),
        dist.MultivariateStudentT(3.0, np.ones(3), np.linalg.cholesky(CORRELATION)),
        dist.ProjectedNormal(np.ones(3)),
        dist.ZeroSumNormal(1.0, (3,)),
    ],
    ids=lambda law: type(law).__name__,
)
def test_vector_forms_match_their_samplers(key, law):
    prior = bm.Mixture([1.0], [law])
    pair = jax.jit(lambda: [prior.reparameterized_draws(key, 4000)[0], law.sample(key, (4000,))])()
    for direction in np.random.default_rng(0).normal(size=(3, prior.dimension)):
        assert stats.ks_2samp(*(np.asarray(x) @ direction for x in pair)).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda w, x: bm.Discrete(w, x),
        lambda w, x: bm.GaussianMixture(w, x, [0.5, 1.0]),
        lambda w, x: bm.LogNormalMixture(w, np.log(x) - 0.05, np.stack([0.1 * np.eye(2)] * 2)),
        lambda w, x: bm.GammaTopics(w, x, 4.0, 4.0),
        lambda w, x: bm.Mixture(w, dist.Exponential(1 / x)),
        lambda w, x: bm.Mixture(w, [dist.Normal(x[0]), dist.Exponential(1 / x[1])]),
    ],
)
def test_conversion_to_numpyro(key, make):
    weights, means = np.array([0.25, 0.75]), np.array([[1.0, 2.0], [4.0, 0.5]])
    prior = make(weights, means)

    @jax.jit
    def draw(key):
        law = bm.to_numpyro(prior)
        x = law.sample(key, (2000,))
        return x, law.log_prob(x), prior.sample(key, 2000)[0]

    x, log_probs, own = map(np.asarray, draw(key))
    assert x.shape == own.shape == (2000, 2) and np.isfinite(log_probs).all()
    for each in (x, own):
        assert np.all(np.abs(each.mean(0) - weights @ means) < 5 * each.std(0) / 2000**0.5)


class NeverDense(sparse.csr_array):
    def toarray(self, *args, **kwargs):
        raise AssertionError("the counts were densified")


def test_topics_are_recovered_from_sparse_counts(key):
    rng = np.random.default_rng(0)
    profiles, topic = rng.dirichlet(np.full(300, 0.1), 3), rng.integers(3, size=900)
    counts = rng.poisson(rng.gamma(3.0, 20.0, (900, 1)) * profiles[topic])
    counts[0], counts[:, 0] = 0, 0
    for labels, components in ((topic, 1), (None, 3)):
        prior = bm.GammaTopics.fit(key, NeverDense(counts), labels, components=components)
        distances = np.abs(np.asarray(prior.profiles)[:, None] - profiles).sum(-1)
        assert distances.min(0).max() < 0.1
        np.testing.assert_allclose([prior.shape, prior.rate], [3.0, 0.05], rtol=0.2)
    for same in (counts, sparse.csr_matrix(counts)):
        np.testing.assert_array_equal(
            bm.GammaTopics.fit(key, same, components=3).profiles, prior.profiles
        )


def test_lognormal_fit(key):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    X = np.exp(labels[:, None] + 0.3 * rng.normal(size=(2000, 3)))
    prior = bm.LogNormalMixture.fit(key, X, labels, components=1)
    np.testing.assert_allclose(prior.means, [[0] * 3, [1] * 3], atol=0.05)
    X[0, 0], X[:, 2] = 0, 0
    assert np.isfinite(bm.LogNormalMixture.fit(key, X, components=1).covs).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda k: bm.GammaTopics([1.0], [[-1.0]], 1, 1), "profiles must not be negative"),
        (lambda k: bm.GammaTopics([1.0], [[1.0]], 0, 1), "shape must be above 0"),
        (lambda k: bm.GammaTopics.fit(k, sparse.csr_array([[-1.0]])), "not be negative"),
        (lambda k: bm.GammaTopics.fit(k, [[0, 0]]), "at least one count"),
        (lambda k: bm.LogNormalMixture([1.0], [[1000.0]], [1.0]), "those of log X"),
        (lambda k: bm.LogNormalMixture.fit(k, [[-1.0]]), "not be negative"),
        (lambda k: bm.Mixture([1.0], [stats.norm()]), "numpyro distributions"),
        (lambda k: bm.Mixture([0.5, 0.5], [dist.Normal()]), "one for each weight"),
        (lambda k: bm.Mixture([0.5, 0.5], [dist.Normal(), dist.Normal(np.zeros(2))]), "one length"),
    ],
)
def test_bad_priors(key, make, cause):
    with pytest.raises(ValueError, match=cause):
        make(key)
