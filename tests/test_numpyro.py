"""Priors as latent variables of numpyro's models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import stats

import bregmi as bm

WEIGHTS = np.array([0.25, 0.75])
MEANS = np.array([[1.0, 2.0], [2.0, 1.5]])
FACTORS = np.array([[[1.0, 0.0], [0.5, 0.8]], [[0.6, 0.2], [-0.3, 0.7]]])
COLUMN = FACTORS[..., :1]


def mixture(*laws):
    return bm.Mixture(WEIGHTS, list(laws) if len(laws) > 1 else laws[0])


# Each with the ends of its support.
USABLE = {
    "positive scalars": (lambda: mixture(dist.Gamma(3.0), dist.LogNormal(0, 0.5)), 0, np.inf),
    "batched scalars": (lambda: mixture(dist.Gamma(MEANS[0] + 1)), 0, np.inf),
    "positive vectors": (
        lambda: mixture(dist.Gamma(MEANS[0]), dist.HalfNormal(MEANS[1])),
        0,
        np.inf,
    ),
    "batched intervals": (lambda: mixture(dist.Uniform(MEANS, MEANS + 2)), [1, 1.5], 4),
    "interval and half-line": (lambda: mixture(dist.Beta(2, 2), dist.Gamma(2.0)), 0, np.inf),
    "half-line and line": (lambda: mixture(dist.LogNormal(0, 0.5), dist.Normal()), -np.inf, np.inf),
    "bounded above": (lambda: mixture(dist.TruncatedNormal(MEANS[0], high=2.0)), -np.inf, 2),
    "simplex": (lambda: mixture(dist.Dirichlet(MEANS[0]), dist.Dirichlet(MEANS[1])), 0, 1),
    "factors alone": (
        lambda: bm.GaussianMixture(WEIGHTS, MEANS, bm.LowRank(FACTORS)),
        -np.inf,
        np.inf,
    ),
    "part of a diagonal": (
        lambda: bm.LogNormalMixture(WEIGHTS, MEANS, bm.LowRank(COLUMN / 2, [[0, 0.2], [0.2, 0]])),
        0,
        np.inf,
    ),
    "topics of one word": (lambda: bm.GammaTopics(WEIGHTS, MEANS[:, :1], 4.0, 2.0), 0, np.inf),
}


def explore(key, prior):
    chain = MCMC(
        NUTS(lambda: numpyro.sample("x", bm.to_numpyro(prior))),
        num_warmup=300,
        num_samples=4000,
        progress_bar=False,
    )
    chain.run(key)
    return np.asarray(chain.get_samples()["x"])


@pytest.mark.slow
@pytest.mark.parametrize("name", USABLE)
def test_nuts_draws_from_the_prior(key, name):
    prior = USABLE[name][0]()
    x, own = explore(key, prior), np.asarray(prior.sample(key, 20000)[0])
    size = numpyro.diagnostics.effective_sample_size(x[None])
    assert size.min() > 100
    assert np.all(np.abs(x.mean(0) - own.mean(0)) < 5 * own.std(0) / size**0.5)
    assert_allclose(x.std(0), own.std(0), rtol=0.2)


@pytest.mark.parametrize("name", USABLE)
def test_the_support_ends_where_the_prior_does(name):
    make, low, high = USABLE[name]
    law = bm.to_numpyro(make())
    bijection = dist.biject_to(law.support)
    far = jnp.ones(bijection.inverse_shape(law.shape())) * jnp.array([[-1e6], [1e6]])
    ends = np.asarray(bijection(far))
    ends = np.where(np.abs(ends) < 1e5, ends, np.copysign(np.inf, ends))
    assert_allclose(ends.min(0), np.broadcast_to(low, law.shape()), atol=1e-5)
    assert_allclose(ends.max(0), np.broadcast_to(high, law.shape()), atol=1e-5)


def test_outside_one_component_the_others_give_the_density_and_its_slope():
    law = bm.to_numpyro(mixture(dist.Gamma(2.5), dist.Normal()))
    value, slope = jax.jit(jax.value_and_grad(lambda law, x: law.log_prob(x), 1))(
        law, -MEANS[0, :1]
    )
    assert_allclose([value, slope[0]], [np.log(0.75) + stats.norm.logpdf(-1), 1], rtol=1e-5)


def test_factors_of_full_rank_need_no_diagonal():
    law = bm.to_numpyro(USABLE["factors alone"][0]())
    parts = [stats.multivariate_normal(m, f @ f.T) for m, f in zip(MEANS, FACTORS, strict=True)]
    density = WEIGHTS @ [part.pdf([1, 1]) for part in parts]
    assert_allclose(jax.jit(law.log_prob)(jnp.ones(2)), np.log(density), rtol=1e-5)


@pytest.mark.parametrize("family", [bm.GaussianMixture, bm.LogNormalMixture])
@pytest.mark.parametrize(
    "covs",
    [
        lambda: [1.0, 0.0],
        lambda: [[1.0, 1.0], [0.0, 1.0]],
        lambda: COLUMN @ COLUMN.mT,
        lambda: np.zeros((2, 2, 2)),
        lambda: bm.LowRank(COLUMN),
        lambda: bm.LowRank(COLUMN * [1, 3]),
    ],
)
def test_singular_covariances_are_refused(family, covs):
    prior = family(WEIGHTS, MEANS, covs())
    with pytest.raises(ValueError, match="must not be singular"):
        jax.jit(lambda: bm.to_numpyro(prior))()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: bm.Discrete(WEIGHTS, MEANS), "atoms have no density"),
        (lambda: bm.GammaTopics(WEIGHTS, MEANS, 2.0, 1.0), "rays"),
        (lambda: mixture(dist.Poisson(MEANS[0])), "discrete"),
        (lambda: mixture(dist.Delta(1.0), dist.Normal()), "discrete"),
        (lambda: mixture(dist.Uniform(0, 1), dist.Uniform(2, 3)), "gaps"),
        (lambda: mixture(dist.Dirichlet(MEANS[0]), dist.Normal(MEANS[0])), "different kinds"),
    ],
)
def test_nuts_is_told_why_it_cannot_explore_a_prior(key, make, reason):
    with pytest.raises(ValueError, match=reason):
        explore(key, make())
