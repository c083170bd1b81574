"""`variational_information` against sums over every measurement, and against closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm, poisson

import bregmi as bm

ATOMS, LABELS = np.array([[1.0, 0.2], [0.3, 2.0], [1.5, 1.5]]), np.array([0, 1, 1])
START = {"phi": jnp.array([[1.5, 0.4]]), "own": jnp.array(0.7), "w": jnp.array([0.5, 0.3, 0.2])}
COUNTS, LINE = jnp.arange(40.0), jnp.linspace(-12, 40, 2601)


def assert_unbiased(key, function, params, expected, slack=1e-4):
    """The value and every slope are within five standard errors, and those are small."""
    flat = jax.vmap(lambda key: ravel_pytree(jax.value_and_grad(function, 1)(key, params))[0])
    draws, expected = (
        np.asarray(jax.jit(flat)(jax.random.split(key, 32))),
        ravel_pytree(expected)[0],
    )
    errors = draws.std(0, ddof=1) / 32**0.5
    np.testing.assert_array_less(np.abs(draws.mean(0) - expected), 5 * errors + slack)
    assert errors.max() < 0.02 * np.abs(expected).max()


def camera_density(y, means, own):
    electrons = jnp.minimum(COUNTS, 4)
    readings = norm.logpdf(y[..., None], 2 * own * electrons, 2 * own * own)
    return logsumexp(poisson.logpmf(COUNTS, means[..., None]) + readings, -1)


def from_numpyro(law, grid):
    return (
        lambda phi, own: bm.LikelihoodChannel(phi, lambda means: law(means, own)),
        lambda y, means, own: law(means, own).log_prob(y),
        grid,
    )


# The channel from Φ and one parameter of its own, its log-density, and the points to sum over.
CHANNELS = {
    "gaussian": (bm.GaussianChannel, lambda y, mu, own: norm.logpdf(y, mu, own**0.5), LINE),
    "poisson": (bm.PoissonChannel, lambda y, mu, own: poisson.logpmf(y, mu + own), COUNTS),
    "camera": (
        lambda phi, own: bm.CameraChannel(phi, read_noise=own, gain=2 * own, full_well=4),
        camera_density,
        LINE,
    ),
    "binomial": from_numpyro(lambda mu, own: dist.Binomial(3, logits=own * mu - 1), COUNTS[:4]),
    "negative binomial": from_numpyro(lambda mu, a: dist.NegativeBinomial2(mu, 4 * a), COUNTS),
    "logistic": from_numpyro(dist.Logistic, LINE),
    "score": from_numpyro(lambda mu, own: dist.Geometric(1 / (1 + own * mu)), COUNTS),
}


def joint(name, params, y):
    """log p(class, y), (..., 2)."""
    logs = CHANNELS[name][1](y, ATOMS @ params["phi"][0], params["own"])
    logs += jnp.log(params["w"] / params["w"].sum())
    return jnp.stack([logs[..., 0], logsumexp(logs[..., 1:], -1)], -1)


def summed(name, params, decoder):
    grid = CHANNELS[name][2]
    mass = jnp.exp(joint(name, params, grid[:, None])) * (grid[1] - grid[0])
    logs = jax.nn.log_softmax(jax.vmap(decoder)(grid[:, None]))
    return (mass * (logs - jnp.log(mass.sum(0)))).sum()


def sampled(key, name, params, decoder):
    channel = CHANNELS[name][0](params["phi"], params["own"])
    prior = bm.Discrete(params["w"], ATOMS, LABELS)
    return bm.variational_information(key, channel, prior, decoder, num_samples=2**15)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANNELS)
def test_the_posterior_gives_the_information_and_its_gradient(key, name):
    def information(params):
        return summed(name, params, lambda y: joint(name, params, y))

    def bound(key, params):
        return sampled(key, name, params, lambda y: joint(name, START, y))

    assert_unbiased(key, bound, START, jax.jit(jax.value_and_grad(information))(START))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_a_network_gives_less_and_has_its_gradient(key, name):
    arrays, rest = eqx.partition(eqx.nn.MLP(1, 2, 3, 1, jnp.tanh, key=key), eqx.is_array)
    start = START, arrays

    def exact(params):
        return summed(name, params[0], eqx.combine(params[1], rest))

    def bound(key, params):
        return sampled(key, name, params[0], eqx.combine(params[1], rest))

    expected = jax.jit(jax.value_and_grad(exact))(start)
    assert_unbiased(key, bound, start, expected)
    assert expected[0] < jax.jit(lambda: summed(name, START, lambda y: joint(name, START, y)))()


def test_each_row_of_counts_has_its_own_slope(key):
    grid = jnp.stack(jnp.meshgrid(COUNTS, COUNTS), -1).reshape(-1, 2)
    prior, phi = bm.Discrete([0.5, 0.3, 0.2], ATOMS, LABELS), jnp.array([[1.5, 0.1], [0.2, 1.0]])

    def logs(phi, y):
        return poisson.logpmf(y[..., None, :], ATOMS @ phi.T).sum(-1) + jnp.log(prior.weights)

    def information(phi):
        both = logs(phi, grid)
        return (jnp.exp(both) * (jax.nn.log_softmax(both) - jnp.log(prior.weights))).sum()

    def bound(key, moved):
        channel = bm.PoissonChannel(moved)
        return bm.variational_information(
            key, channel, prior, lambda y: logs(phi, y), target="signal"
        )

    assert_unbiased(key, bound, phi, jax.jit(jax.value_and_grad(information))(phi))


@pytest.mark.slow
def test_a_gaussian_signal_under_a_mixture_of_input_noise(key):
    start = {"phi": 1.5, "variance": 2.0, "w": jnp.array([0.3, 0.7]), "gain": 0.4}
    spreads, offsets = np.array([0.2, 1.0]), np.array([1.0, -0.5])

    def exact(p):
        nuisance = p["w"] @ (spreads + offsets**2) / p["w"].sum()
        through = p["gain"] * p["phi"]
        error = (1 - through) ** 2 * p["variance"] + through**2 * nuisance + p["gain"] ** 2 * 0.5
        return (1 + jnp.log(p["variance"]) - error) / 2

    def bound(key, p):
        noise = bm.GaussianMixture(p["w"], offsets[:, None], spreads)
        channel = bm.GaussianChannel(jnp.full((1, 1), p["phi"]), 0.5, input_noise=noise)
        prior = bm.GaussianMixture([1], [[0]], jnp.full(1, p["variance"]))
        return bm.variational_information(
            key,
            channel,
            prior,
            lambda y: dist.Normal(p["gain"] * y),
            target="signal",
            num_samples=2**14,
        )

    assert_unbiased(key, bound, start, jax.value_and_grad(exact)(start))


PRIORS = {
    "gaussians": lambda a: bm.GaussianMixture([0.4, 0.6], a * ATOMS[:2], [0.5, 0.2]),
    "lognormals": lambda a: bm.LogNormalMixture([0.4, 0.6], a * ATOMS[:2] / 2, [0.1, 0.2]),
    "topics": lambda a: bm.GammaTopics([0.4, 0.6], ATOMS[:2], 3 * a, 2.0),
    "numpyro": lambda a: bm.Mixture([0.4, 0.6], dist.Exponential(a / ATOMS[:2])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS)
def test_continuous_priors_agree_with_their_own_draws(key, name):
    def decoder(y):
        return jnp.array([1.0, 0.0]) * (y[0] - 2) / 3

    @jax.jit
    def direct(a):
        x = PRIORS[name](a).sample_each(key, 100_000)
        mass = poisson.pmf(COUNTS, jnp.maximum(x @ START["phi"].T, 0) + 0.5).mean(1)
        logs = jax.nn.log_softmax(jax.vmap(decoder)(COUNTS[:, None])).T
        weights = np.array([0.4, 0.6])
        return weights @ ((mass * logs).sum(1) - np.log(weights))

    def bound(key, a):
        channel = bm.PoissonChannel(START["phi"], 0.5)
        return bm.variational_information(key, channel, PRIORS[name](a), decoder, num_samples=8192)

    assert_unbiased(key, bound, 1.0, jax.value_and_grad(direct)(1.0), slack=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("listed", [False, True])
def test_the_entropy_of_a_mixture_is_sampled(key, listed):
    def bound(top):
        tops = jnp.array([[1.0], [top]])
        laws = [dist.Uniform(0, each) for each in tops] if listed else dist.Uniform(0, tops)
        prior, channel = bm.Mixture([0.5, 0.5], laws), bm.GaussianChannel(np.eye(1), 1.0)
        return bm.variational_information(
            key, channel, prior, lambda y: dist.Uniform(-1, 3), target="signal", num_samples=2**14
        )

    value, slope = jax.jit(jax.value_and_grad(bound))(2.0)
    densities = np.array([0.75, 0.25])
    # One draw has a deviation of at most 0.5.
    assert abs(value + densities @ np.log(densities) + np.log(4)) < 5 * 0.5 / 2**7
    assert np.isnan(slope)


def test_complex_signals_are_circular(key):
    prior = bm.GaussianMixture([0.5, 0.5], [[0], [0]], [1.0, 4.0])
    channel = bm.GaussianChannel([[1j]], 1.0)

    def decoder(y):
        variances = np.array([2.0, 5.0])
        return -(jnp.abs(y) ** 2) / variances - np.log(variances)

    power = np.linspace(0, 80, 80001)[:, None]
    mass = np.exp(-power / [2, 5]) / [2, 5] / 2
    exact = (mass * np.log(2 * mass / mass.sum(1, keepdims=True))).sum() * 1e-3
    found = bm.variational_information(key, channel, prior, decoder, num_samples=2**16)
    assert abs(found - exact) < 5 * 0.42 / 2**8  # 0.42 is the deviation of one draw


def test_an_empty_class_may_be_impossible(key):
    prior = bm.Discrete([0.5, 0.5, 0.0], ATOMS)

    def bound(phi):
        def decoder(y):
            return jnp.array([y[0] - 1, 0, -jnp.inf])

        return bm.variational_information(key, bm.PoissonChannel(phi), prior, decoder)

    assert np.isfinite(ravel_pytree(jax.value_and_grad(bound)(START["phi"]))[0]).all()


@pytest.mark.parametrize(
    ("message", "prior", "decoder", "target"),
    [
        ("2 real logits", PRIORS["gaussians"](1.0), lambda y: y, "class"),
        ("function of y", PRIORS["gaussians"](1.0), np.ones(2), "class"),
        ("target", PRIORS["gaussians"](1.0), lambda y: y, "nuisance"),
        ("2 features", PRIORS["gaussians"](1.0), dist.Normal, "signal"),
        ("entropy", PRIORS["topics"](1.0), dist.Normal, "signal"),
        ("entropy", bm.GaussianMixture([1], [[0, 0]], [[1, 0]]), dist.Normal, "signal"),
        ("entropy", bm.Mixture([1], [dist.Dirichlet(np.ones(2))]), dist.Normal, "signal"),
        ("not negative", bm.Discrete([0.5, 0.5], -ATOMS[:2]), lambda y: jnp.zeros(2), "class"),
    ],
)
def test_refusals(key, message, prior, decoder, target):
    with pytest.raises(ValueError, match=message):
        bm.variational_information(
            key, bm.PoissonChannel(START["phi"]), prior, decoder, target=target
        )


def test_a_second_derivative_is_refused(key):
    def bound(own):
        return sampled(key, "poisson", START | {"own": own}, lambda y: jnp.append(y, 0))

    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.eval_shape(jax.grad(jax.grad(bound)), 1.0)
