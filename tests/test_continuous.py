"""Information under continuous priors: values, gradients in every parameter, and bounds."""

import functools

import jax
import jax.numpy as jnp
import latent_quadrature as grid
import numpy as np
import numpyro.distributions as dist
import pytest
from reference import CASES, assert_within, names, problem

import bregmi as bm


def floats(tree):
    return [np.asarray(x) for x in jax.tree.leaves(tree) if x.dtype in (np.float32, np.float64)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def value_and_gradient(key, model, target, method):
    def value(model):
        return bm.mutual_information(key, *model, target=target, method=method, num_samples=1024)

    return jax.value_and_grad(value, allow_int=True)(model)


def averaged(model, target, method="auto", count=48):
    """Means and standard errors of the value, then the gradient in each array."""
    runs = [
        floats(value_and_gradient(jax.random.key(i), model, target, method)) for i in range(count)
    ]
    stacks = [np.stack(each) for each in zip(*runs, strict=True)]
    return [(each.mean(0), each.std(0, ddof=1) / count**0.5) for each in stacks]


@pytest.mark.slow
@pytest.mark.parametrize("name", names("lognormal_mixture", "gamma_topics"))
def test_reference_cases(name):
    channel, prior, target = problem(name)
    expected = [CASES[name][field] for field in ("mi", "grad_phi", "grad_dark_current")]
    for (mean, stderr), exact in zip(averaged((channel, prior), target), expected, strict=False):
        assert_within(mean, exact, stderr, rounding=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", names("lognormal_mixture", "gamma_topics"))
def test_intervals_cover_95_percent(name):
    channel, prior, target = problem(name)

    def covers(key):
        result = bm.estimate(key, channel, prior, target=target, num_samples=1024)
        return jnp.abs(result.value - CASES[name]["mi"]) <= 1.96 * result.stderr

    keys = jax.random.split(jax.random.key(1), (48 if "topics" in name else 12, 25))
    covered = jax.jit(lambda keys: jax.lax.map(jax.vmap(covers), keys))(keys)
    assert 0.91 <= covered.mean() <= 0.99  # 300 trials have a standard error of 0.013


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("poisson_topics_signal", "auto"),
        ("poisson_topics_dark_class", "auto"),
        ("poisson_lognormal_2d_signal", "auto"),
        ("poisson_lognormal_2d_class", "auto"),
        ("poisson_lognormal_2d_signal", "importance"),
    ],
)
def test_gradient_in_every_parameter(name, method):
    channel, prior, target = problem(name)
    channel = channel.replace(dark_current=[0.4, 0.7])
    nodes = grid.topic_nodes if "topics" in name else grid.lognormal_nodes
    if "topics" in name:
        prior = prior.replace(rate=1.0)

    def exact(model):
        return grid.information(*model, nodes, target)

    expected = floats(jax.jit(jax.value_and_grad(exact, allow_int=True))((channel, prior)))
    results = averaged((channel, prior), target, method)
    for (mean, stderr), wanted in zip(results, expected, strict=True):
        assert np.abs(wanted).max() > 0
        assert_within(mean, wanted, stderr, rounding=3e-3)


@pytest.mark.slow
def test_topics_keep_small_information(key):
    """A nearly closed channel carries E[r log r] − r̄ log r̄."""
    from scipy.special import digamma

    prior = bm.GammaTopics([1.0], [[1.0]], 3.0, 1.0)
    result = bm.estimate(key, bm.PoissonChannel([[1e-6]]), prior)
    np.testing.assert_allclose(result.value, 3e-6 * (digamma(4) - np.log(3)), rtol=0.02)


@pytest.mark.slow
def test_bright_light_passes_the_ceiling_of_prior_draws(key):
    """At small log-variance and many counts, log-counts are a Gaussian channel."""
    rng = np.random.default_rng(0)
    phi = 2e4 * np.kron(np.eye(6), np.ones((1, 3))) * rng.uniform(0.5, 1, 18)
    prior = bm.LogNormalMixture([1.0], np.zeros((1, 18)), [0.02])
    result = bm.estimate(key, bm.PoissonChannel(phi), prior, num_samples=1024)
    limit = np.log1p(0.02 * (phi**2).sum(1) / phi.sum(1)).sum() / 2
    assert limit > 2 * np.log(2048)
    assert result.resolved
    np.testing.assert_allclose(result.value, limit, rtol=0.01)


@pytest.mark.slow
def test_the_default_anneals_where_a_proposal_misses(key):
    """Rows of independent sums have a sum of one-row informations, which atoms can resolve."""
    rows, width, gain = 8, 4, 10.0
    prior = bm.LogNormalMixture([1.0], np.zeros((1, rows * width)), [2.0])
    sums = np.sort(np.exp(2**0.5 * np.random.default_rng(0).normal(size=(400_000, width))).sum(1))
    atoms = bm.Discrete(np.full(2000, 1 / 2000), sums[100::200, None])

    def one_row(gain):
        return bm.mutual_information(key, bm.PoissonChannel(gain * jnp.eye(1)), atoms)

    def value(gain):
        channel = bm.PoissonChannel(gain * np.kron(np.eye(rows), np.ones((1, width))))
        result = bm.estimate(key, channel, prior, num_samples=4096)
        return result.value, result

    exact, slope = rows * np.array(jax.jit(jax.value_and_grad(one_row))(gain))
    (_, result), found = jax.jit(jax.value_and_grad(value, has_aux=True))(gain)
    assert result.lower - 3 * result.stderr < exact < result.upper + 3 * result.stderr
    assert_within(result.value, exact, result.stderr)
    np.testing.assert_allclose(found, slope, rtol=0.1)


def test_numpyro_normals_match_the_gaussian_rule(key):
    means, scales = jnp.array([[0.0, 1, 0], [1, 0, 0]]), jnp.array([[1.0, 2, 1], [2, 1, 0.5]])
    phi = jnp.array([[1.0, 0.5, 0], [0, 1, -1]])

    def value(scales, noise, exact):
        laws = [
            dist.Normal(means[0], scales[0]),
            dist.MultivariateNormal(means[1], scale_tril=jnp.diag(scales[1])),
        ]
        prior = (
            bm.GaussianMixture([0.3, 0.7], means, scales**2)
            if exact
            else bm.Mixture([0.3, 0.7], laws)
        )
        return bm.mutual_information(key, bm.GaussianChannel(phi, noise), prior, num_samples=2000)

    run = jax.jit(jax.value_and_grad(value, (0, 1)), static_argnums=2)
    for noise in (2.0, 1e-4):
        for got, wanted in zip(
            *(floats(run(scales, noise, e)) for e in (False, True)), strict=True
        ):
            assert (
                np.abs(got - wanted).max() < (0.15 if wanted.ndim else 0.05) * np.abs(wanted).max()
            )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["signal", "class", "nuisance"])
def test_input_noise_matches_the_gaussian_rule(key, target):
    channel, gaussians, _ = problem("gaussian_gmm_gm_input_noise_signal")
    laws = dist.MultivariateNormal(gaussians.means, gaussians.covs)
    mixture = bm.Mixture(gaussians.weights, laws, gaussians.labels)
    results = (
        averaged((channel, prior), target, method, 12)[:2]
        for prior, method in [(mixture, "prior_draws"), (gaussians, "auto")]
    )
    for (mean, stderr), (exact, error) in zip(*results, strict=True):
        assert_within(mean, exact, np.hypot(stderr, error), rounding=0.01)
        assert stderr.max() < 0.05 * np.abs(exact).max()
    if target != "class":
        y = bm.simulate(key, channel, gaussians, num_samples=2).y
        found, exact = (
            bm.posterior(key, channel, p, y, target=target) for p in (mixture, gaussians)
        )
        np.testing.assert_allclose(found.mean, exact.mean, atol=0.05)
        np.testing.assert_allclose(found.class_probs, exact.class_probs, atol=0.02)
        np.testing.assert_allclose(found.log_evidence, exact.log_evidence, atol=0.03)


@pytest.mark.slow
def test_a_sampler_alone_gives_bounds_and_refuses_its_gradient(key):
    def run(rate, gain):
        prior = bm.Mixture([1.0], [dist.Poisson(jnp.full(8, rate))])
        return bm.estimate(key, bm.GaussianChannel(gain * jnp.eye(8), 1.0), prior, num_samples=1024)

    weak, strong = run(9.0, 0.05), run(9.0, 10.0)
    assert weak.method == "prior_draws"
    assert_within(weak.value, 4 * np.log1p(9 * 0.05**2), weak.stderr, rounding=0.01)
    assert not strong.resolved and "not resolved" in str(strong)
    assert strong.lower < 8 * 2.508 < strong.upper  # the entropy of eight such counts
    with pytest.raises(NotImplementedError, match="not differentiable"):
        jax.grad(lambda rate: run(rate, 1.0).value)(9.0)


@pytest.mark.slow
def test_the_papers_gradient_is_biased(key):
    channel, prior, _ = problem("poisson_lognormal_1d_signal")
    case = CASES["poisson_lognormal_1d_signal"]

    def value(channel, prior):
        return bm.mutual_information(key, channel, prior, method="wang", num_samples=4096)

    result, gradient = jax.value_and_grad(value)(channel, prior)
    np.testing.assert_allclose(result, case["mi"], rtol=0.05)
    assert 0.1 < np.abs(gradient.phi / np.array(case["grad_phi"]) - 1).max() < 2
    with pytest.raises(NotImplementedError, match="only in the channel"):
        jax.grad(lambda means: value(channel, prior.replace(means=means)))(prior.means)


def test_unsupported_problems_are_named(key):
    prior = bm.LogNormalMixture([1.0], [[0.0]], [1.0])
    with pytest.raises(ValueError, match="complex"):
        bm.estimate(key, bm.GaussianChannel([[1j]], 1.0), prior)
    with pytest.raises(ValueError, match="does not serve"):
        bm.posterior(
            key,
            bm.PoissonChannel([[1.0]]),
            bm.Mixture([1.0], [dist.Poisson(1.0)]),
            [1],
            method="nuts",
        )
