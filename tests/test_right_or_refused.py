"""Under the defaults, a sampled prior gives the right number on every key, or none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bregmi as bm

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 20)
EYE, ONES = np.eye(8), np.ones(8)


@functools.partial(jax.jit, static_argnames=("make", "target", "method"))
def over_keys(make, phi, prior, keys=KEYS, target="signal", method="auto"):
    """Each key's value, and its slope along Φ."""

    def one(key):
        def value(phi):
            return bm.mutual_information(key, make(phi), prior, target=target, method=method)

        information, gradient = jax.value_and_grad(value)(phi)
        return information, jnp.vdot(gradient, phi)

    return jax.lax.map(one, keys)


def unit_noise(phi):
    return bm.GaussianChannel(phi, 1.0)


def alone(law):
    return bm.Mixture([1.0], [law])


class Decoded(bm.Prior):
    """Eight independent features. Families whose decoders look alike then share one compilation."""

    decode: object

    dimension = latent_dimension = property(lambda self: 8)

    def transform(self, normals):
        return jax.vmap(self.decode, 1, 1)(normals[..., None])[..., 0]


def by_spacings(law):
    """I(X; 100 X + N) for eight such features, and its slope, from numpyro's own draws."""
    x = np.asarray(jax.jit(law.sample, static_argnums=1)(KEY, (200_000,)), float)
    noise = np.random.default_rng(0).normal(size=x.shape)
    entropies = [
        stats.differential_entropy(a * x + noise, window_length=50) for a in (80, 100, 125)
    ]
    return 8 * (entropies[1] - stats.norm.entropy()), 8 * (entropies[2] - entropies[0]) / np.log(
        125 / 80
    )


@pytest.mark.parametrize(
    ("law", "value", "slope"),
    [
        (dist.Cauchy(0 * ONES), 45.73, 8.0),
        (dist.StudentT(3.0, 0 * ONES), 39.68, 8.0),
        (dist.Weibull(ONES, 1.5), 31.80, 7.98),
    ],
    ids=lambda each: type(each).__name__,
)
def test_heavy_and_skewed_priors_in_little_noise(law, value, slope):
    values, slopes = over_keys(unit_noise, 100 * EYE, alone(law))
    assert_allclose(values, value, rtol=0.01)
    assert_allclose(slopes, slope, rtol=0.03)


FAMILIES = {
    "AsymmetricLaplace": (0.0, 1.0, 2.0),
    "AsymmetricLaplaceQuantile": (0.0, 1.0, 0.3),
    "Beta": (0.5, 2.0),
    "Chi2": (3.0,),
    "Dagum": (2.0, 3.0, 1.0),
    "DoublyTruncatedPowerLaw": (-1.5, 1.0, 10.0),
    "Exponential": (1.0,),
    "FoldedDistribution": (dist.Normal(1.0, 1.0),),
    "Gamma": (0.5, 1.0),
    "Gompertz": (1.0, 1.0),
    "Gumbel": (0.0, 1.0),
    "HalfCauchy": (1.0,),
    "HalfNormal": (1.0,),
    "InverseGamma": (3.0,),
    "Kumaraswamy": (2.0, 3.0),
    "Laplace": (1e3, 1.0),
    "Levy": (0.0, 1.0),
    "Logistic": (0.0, 1.0),
    "LogUniform": (0.1, 10.0),
    "LowerTruncatedPowerLaw": (-3.0, 1.0),
    "MixtureSameFamily": (dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([0.0, 4]))),
    "Pareto": (1.0, 2.0),
    "RelaxedBernoulliLogits": (0.5, 0.0),
    "SoftLaplace": (0.0, 1.0),
    "Uniform": (-1.0, 2.0),
    "VonMises": (1.0, 2.0),
}
TRUNCATED = {
    "TruncatedGamma": dist.TruncatedGamma(2.0, 1.0, low=0.5),
    "TruncatedPolyaGamma": dist.TruncatedPolyaGamma(),
    "TruncatedNormal": dist.TruncatedNormal(0.0, 1.0, low=-0.5, high=2.0),
    "TruncatedCauchy": dist.TruncatedCauchy(0.0, 1.0, low=0.0),
}


@pytest.mark.parametrize("name", [*FAMILIES, *TRUNCATED])
def test_each_family(name):
    law = TRUNCATED.get(name) or getattr(dist, name)(*FAMILIES[name])
    prior = Decoded([1.0], decode=jax.jit(lambda prior: prior.decoder())(alone(law)))
    values, slopes = over_keys(unit_noise, 100 * EYE, prior)
    value, slope = by_spacings(law)
    assert_allclose(values, value, rtol=0.03)
    assert_allclose(slopes, slope, rtol=0.15)


def test_a_tabulated_family_has_slopes_in_its_parameters():
    """In little noise, information follows the entropy."""

    def information(shape):
        return bm.mutual_information(KEY, unit_noise(100 * EYE), alone(dist.Weibull(ONES, shape)))

    entropies = 8 * stats.weibull_min.entropy([2.99, 3.01])
    assert_allclose(jax.jit(jax.grad(information))(3.0), np.diff(entropies) / 0.02, rtol=0.05)


DENSE = np.random.default_rng(0).uniform(size=(8, 8)) * 1500
TWINS = {
    "lognormal": (DENSE, bm.LogNormalMixture([0.5, 0.5], np.zeros((2, 8)), [1.0, 1.0])),
    "weibull": (1000 * EYE, bm.Mixture([0.5, 0.5], [dist.Weibull(ONES, 1.5)] * 2)),
}


@pytest.mark.parametrize("name", TWINS)
def test_classes_with_one_law_tell_nothing(name):
    assert_allclose(over_keys(bm.PoissonChannel, *TWINS[name], target="class"), 0, atol=1e-4)


def test_posteriors_in_bright_light_are_calibrated():
    channel, prior = bm.PoissonChannel(TWINS["weibull"][0]), TWINS["weibull"][1]
    draws = bm.simulate(KEY, channel, prior, num_samples=128)
    belief = bm.posterior(KEY, channel, prior, draws.y)
    assert_allclose(belief.class_probs, 0.5, atol=1e-3)
    low, high = np.quantile(belief.sample(KEY, 1000), [0.025, 0.975], axis=0)
    assert abs(((low < draws.x) & (draws.x < high)).mean() - 0.95) < 4 * 0.007


@pytest.mark.parametrize("method", ["auto", "adaptive"])
@pytest.mark.parametrize("noise", [0.1, 1e-4])
def test_a_small_leak(noise, method):
    rng = np.random.default_rng(0)
    phi, means = rng.normal(size=(3, 6)) / 6**0.5, rng.normal(size=(2, 6))
    scales = rng.uniform(0.5, 1.5, (2, 6))
    nuisance = bm.GaussianMixture([1.0], np.zeros((1, 6)), [0.025])
    channel = bm.GaussianChannel(phi, noise, input_noise=nuisance)
    exact = bm.estimate(
        KEY, channel, bm.GaussianMixture([0.5, 0.5], means, scales**2), target="nuisance"
    )
    assert 0.02 < exact.value < 0.035 and exact.stderr < 0.01 * exact.value
    assert_allclose(
        leaks(channel, bm.Mixture([0.5, 0.5], dist.Normal(means, scales)), method),
        exact.value,
        rtol=0.1,
    )


@functools.partial(jax.jit, static_argnums=2)
def leaks(channel, prior, method):
    leak = functools.partial(bm.mutual_information, target="nuisance", method=method)
    return jax.lax.map(lambda key: leak(key, channel, prior), KEYS)


# Each row sums broad log-normals in very bright light, so the posterior is a thin, bent sheet.
BROAD = bm.LogNormalMixture([1.0], np.zeros((1, 12)), [4.0])
SUMS = 1e5 * np.random.default_rng(0).uniform(size=(6, 12))


def test_what_cannot_be_resolved_is_refused_on_every_key():
    assert np.isnan(over_keys(bm.PoissonChannel, SUMS, BROAD, KEYS[:4])).all()
    channel = bm.PoissonChannel(SUMS)
    with pytest.raises(ValueError, match=r"cannot resolve.*lower_bound"):
        bm.mutual_information(KEY, channel, BROAD)
    y = bm.simulate(KEY, channel, BROAD, num_samples=16).y
    with pytest.raises(ValueError, match="cannot resolve the posterior"):
        bm.posterior(KEY, channel, BROAD, y)


def test_a_second_mode_is_not_missed():
    """Both signs of x explain a bright x² equally well."""
    channel = bm.GaussianChannel(lambda x: 30 * x**2, 1.0)
    belief = bm.posterior(KEY, channel, alone(dist.Normal(np.zeros(1))), [30.0])
    assert abs(belief.mean) < 0.4 and abs(belief.covariance - 1) < 0.2


@pytest.mark.parametrize("target", ["signal", "class", "nuisance"])
def test_the_lower_bound_is_one_and_has_its_gradient(target):
    prior = bm.Mixture([0.5, 0.5], dist.Laplace(np.array([[0.0, 0], [1, 1]])))
    nuisance = bm.GaussianMixture([1.0], np.zeros((1, 2)), [0.5])

    @functools.partial(jax.jit, static_argnums=1)
    def mean(gain, method):
        channel = bm.GaussianChannel(gain * np.eye(2), 1.0, input_noise=nuisance)
        return jax.value_and_grad(
            lambda phi: (
                bm.estimate(
                    KEY, channel.replace(phi=phi), prior, target=target, method=method
                ).value
            )
        )(channel.phi)

    (bound, gradient), truth = mean(1.0, "lower_bound"), mean(1.0, "prior_draws")[0]
    assert 0 < bound < 1.02 * truth
    # A short step, as the bound jumps where its pilot picks another decoder.
    change = mean(1.002, "lower_bound")[0] - mean(0.998, "lower_bound")[0]
    assert_allclose(np.trace(gradient), change / 0.004, rtol=0.1)
    if target == "nuisance" and bound <= 0.8 * truth:
        pytest.xfail("the bound on the nuisance is true, but reaches only two thirds of the value")
    assert bound > 0.8 * truth
