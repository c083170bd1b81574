"""Cameras, numpyro likelihoods and functions for Φ, against sums over every measurement."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bregmi as bm
from bregmi.noise import CameraNoise

KEY = jax.random.key(0)
WEIGHTS, LABELS = np.array([0.2, 0.3, 0.1, 0.4]), np.array([0, 1, 1, 0])
ATOMS = np.array([[1.0, 0.2, 2.0], [0.1, 2.5, 0.3], [2.0, 1.0, 0.0], [0.5, 0.5, 3.0]])
PHI = np.array([[1.8, 0.2, 0.6], [0.1, 1.4, 0.9]])
PRIOR = bm.Discrete(WEIGHTS, ATOMS, LABELS)
COUNTS, LINE = np.arange(150.0), np.arange(-9, 25, 0.08)
TAILS = 3 + 2 * np.sinh(np.linspace(-8, 8, 500))
POSITIVE = np.geomspace(1e-4, 200, 400)


def camera_density(y, rates, read_noise, full_well):
    counts = np.arange(int(rates.max() + 12 * rates.max() ** 0.5 + 40))
    held = np.minimum(counts, full_well or np.inf)
    return stats.poisson.pmf(counts, rates[..., None]) @ stats.norm.pdf(
        y, held[:, None], read_noise
    )


def camera(full_well):
    return (
        lambda phi, s: bm.CameraChannel(
            phi, 0.1, read_noise=s, gain=2, offset=9, full_well=full_well
        ),
        lambda y, means, s: camera_density(y, means + 0.1, s, full_well),
        LINE,
    )


def likelihood(law, density, grid):
    return (
        lambda phi, s: bm.LikelihoodChannel(phi, lambda means: law(means, s)),
        lambda y, means, s: density(y, means[..., None], s),
        grid,
    )


# A channel of Φ and one setting; the density of one row; and the grid that it is summed on.
CASES = {
    "camera": (*camera(None), 1.2),
    "quiet camera": (*camera(None), 0.3),
    "full well": (*camera(4), 0.8),
    "diode": (
        *likelihood(
            lambda means, s: dist.Binomial(6, -jnp.expm1(-s * means)),
            lambda y, means, s: stats.binom.pmf(y, 6, -np.expm1(-s * means)),
            COUNTS,
        ),
        0.3,
    ),
    "overdispersed": (
        *likelihood(
            lambda means, s: dist.NegativeBinomial2(means, s),
            lambda y, means, s: stats.nbinom.pmf(y, s, s / (s + means)),
            COUNTS,
        ),
        3.0,
    ),
    "heavy tails": (
        *likelihood(
            lambda means, s: dist.StudentT(s, means, jnp.sqrt(0.5 + means / 4)),
            lambda y, means, s: stats.t.pdf(y, s, means, np.sqrt(0.5 + means / 4)),
            TAILS,
        ),
        2.5,
    ),
    "speckle": (
        *likelihood(
            lambda means, s: dist.Gamma(s, s / means),
            lambda y, means, s: stats.gamma.pdf(y, s, scale=means / s),
            POSITIVE,
        ),
        4.0,
    ),
    "no closed form": (
        *likelihood(
            lambda means, s: dist.ZeroInflatedPoisson(s, means),
            lambda y, means, s: (1 - s) * stats.poisson.pmf(y, means) + s * (y == 0),
            COUNTS,
        ),
        0.2,
    ),
    "curved": (
        lambda phi, s: bm.PoissonChannel(lambda x: (phi @ x) ** s, 0.1),
        lambda y, means, s: stats.poisson.pmf(y, means[..., None] ** s + 0.1),
        COUNTS,
        1.3,
    ),
    "curved Gaussian": (
        lambda phi, s: bm.GaussianChannel(lambda x: s * jnp.sin(phi @ x), 1.0),
        lambda y, means, s: stats.norm.pdf(y, s * np.sin(means[..., None])),
        LINE,
        2.0,
    ),
}


def summed(case, phi, setting, target, weights=WEIGHTS, atoms=ATOMS, labels=LABELS):
    _, density, grid, _ = CASES[case]
    rows = density(grid, atoms @ phi.T, setting) * np.gradient(grid)
    joint = weights[:, None] * rows[:, 0]
    if len(phi) == 2:
        joint = (joint[..., None] * rows[:, 1, None]).reshape(len(atoms), -1)
    if target == "class":
        joint = np.stack([joint[labels == label].sum(0) for label in range(2)])
    joint /= joint.sum()
    return special.rel_entr(joint, joint.sum(1, keepdims=True) * joint.sum(0) + 1e-300).sum()


def value_and_slopes(information, phi, setting):
    steps = 1e-4 * np.eye(phi.size).reshape(-1, *phi.shape)
    by_phi = [information(phi + h, setting) - information(phi - h, setting) for h in steps]
    by_setting = information(phi, setting + 1e-4) - information(phi, setting - 1e-4)
    return information(phi, setting), np.reshape(by_phi, phi.shape) / 2e-4, by_setting / 2e-4


def check(case, prior, phi, target, truth, num_samples):
    make, *_, setting = CASES[case]

    def information(phi, setting):
        options = {"target": target, "num_samples": num_samples}
        return bm.mutual_information(KEY, make(phi, setting), prior, **options)

    value, slopes = jax.jit(jax.value_and_grad(information, (0, 1)))(phi, setting)
    exact, by_phi, by_setting = value_and_slopes(truth, phi, setting)
    assert_allclose(value, exact, rtol=0.02)
    assert np.linalg.norm(slopes[0] - by_phi) < 0.05 * np.linalg.norm(by_phi)
    assert_allclose(slopes[1], by_setting, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["signal", "class"])
@pytest.mark.parametrize("case", CASES)
def test_atoms(case, target):
    check(case, PRIOR, PHI, target, functools.partial(summed, case, target=target), 2**16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "target"),
    [("full well", "signal"), ("diode", "class"), ("heavy tails", "signal"), ("curved", "class")],
)
def test_a_continuous_prior(case, target):
    prior = bm.LogNormalMixture([0.4, 0.6], [[0.0], [1.0]], [0.25, 0.09])
    z, w = np.polynomial.hermite_e.hermegauss(40)
    atoms, weights = np.exp(np.r_[0.5 * z, 1 + 0.3 * z])[:, None], np.r_[0.4 * w, 0.6 * w]
    nodes = {"weights": weights, "atoms": np.minimum(atoms, 20), "labels": np.arange(80) // 40}
    truth = functools.partial(summed, case, target=target, **nodes)
    check(case, prior, np.array([[1.1]]), target, truth, 2**13)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_posteriors_and_draws(case):
    make, density, _, setting = CASES[case]
    channel = make(PHI, setting)
    draws = bm.simulate(KEY, channel, PRIOR, num_samples=2048)
    belief = bm.posterior(KEY, channel, PRIOR, draws.y)
    gain, offset = getattr(channel, "gain", 1.0), getattr(channel, "offset", 0.0)
    y = np.asarray((draws.y[0] - offset) / gain, float)
    joint = WEIGHTS * np.diagonal(density(y, ATOMS @ PHI.T, setting), 0, 1, 2).prod(1)
    assert_allclose(belief.log_evidence[0], np.log(joint.sum() / gain**2), atol=5e-3)
    assert_allclose(belief.mean[0], joint @ ATOMS / joint.sum(), atol=5e-3)
    # Draws from another law would not carry the information that this one has.
    shares = np.bincount(LABELS, WEIGHTS)[draws.labels]
    gains = np.log(np.asarray(belief.class_probs)[np.arange(2048), draws.labels] / shares)
    assert abs(gains.mean() - summed(case, PHI, setting, "class")) < 4 * gains.std() / 2048**0.5


@pytest.mark.parametrize("full_well", [None, 1.0, 12.0, 3000.0])
def test_the_cameras_density(full_well):
    """From a thousandth of an electron to a full well, and from little read noise to much."""
    rng = np.random.default_rng(0)
    density = jax.jit(lambda s, y, rates: CameraNoise(s, full_well).log_likelihood(y, rates))
    for read_noise in [0.15, 0.5, 1.0, 1.7, 3.0, 8.0, 40.0]:
        for rate in [1e-3, 0.3, 2.0, 5.0, 11.0, 40.0, 2900.0]:
            y = rng.normal(np.minimum(rng.poisson(rate, 64), full_well or np.inf), read_noise)
            exact = np.log(camera_density(y, np.array(rate), read_noise, full_well))
            errors = density(read_noise, y[:, None], np.full(1, rate)) - exact
            assert np.abs(errors).mean() < 0.01, (read_noise, rate, np.abs(errors).mean())


@pytest.mark.slow
def test_a_camera_without_read_noise_counts_photons():
    camera, counter = bm.CameraChannel(PHI, 0.1, read_noise=0), bm.PoissonChannel(PHI, 0.1)
    found, exact = (bm.estimate(KEY, each, PRIOR) for each in (camera, counter))
    assert abs(found.value - exact.value) < 4 * np.hypot(found.stderr, exact.stderr)
    found, exact = (bm.posterior(KEY, each, PRIOR, [3, 0]) for each in (camera, counter))
    assert_allclose(found.log_evidence, exact.log_evidence, atol=2e-3)
    assert np.all(camera.sample(KEY, ATOMS) % 1 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e3, 1e6])
@pytest.mark.parametrize("kind", ["camera", "diode", "overdispersed"])
def test_bright_light_is_a_gaussian_channel(kind, rate):
    make, excess = {
        "camera": (lambda phi: bm.CameraChannel(phi, read_noise=rate**0.5), 2),
        "diode": (
            lambda p: bm.LikelihoodChannel(p, lambda m: dist.Binomial(int(4 * rate), m / 4 / rate)),
            0.75,
        ),
        "overdispersed": (
            lambda p: bm.LikelihoodChannel(p, lambda m: dist.NegativeBinomial2(m, rate)),
            2,
        ),
    }[kind]

    def information(gap, channel, centre):
        prior = bm.Discrete([0.5, 0.5], centre + jnp.array([[-1], [1]]) * gap * rate**0.5)
        return bm.mutual_information(KEY, channel, prior, num_samples=8192)

    run = jax.value_and_grad(information)
    exact = run(1.0, bm.GaussianChannel([[1.0]], excess * rate), 0)
    assert_allclose(run(1.0, make([[1.0]]), rate), exact, rtol=0.03)


@pytest.mark.slow
def test_a_subclass_is_obeyed_by_every_verb():
    class Dimmed(bm.PoissonChannel):
        def rates(self, x):
            return super().rates(x) / 2

    topics = bm.GammaTopics([1.0], [[1.0, 2.0, 1.0]], 3.0, 3.0)
    pair = Dimmed(PHI, 0.2), bm.PoissonChannel(PHI / 2, 0.1)
    assert_allclose(*(bm.mutual_information(KEY, each, PRIOR) for each in pair), rtol=1e-4)
    assert_allclose(*(bm.simulate(KEY, each, PRIOR).y for each in pair))
    assert_allclose(*(bm.posterior(KEY, each, topics, [1, 2]).mean for each in pair), rtol=0.02)


def test_inline_functions_do_not_compile_again(caplog):
    def information(phi):
        channel = bm.LikelihoodChannel(lambda x: jax.nn.relu(phi @ x), lambda m: dist.Poisson(m))
        return bm.mutual_information(KEY, channel, PRIOR, num_samples=64)

    first = information(jnp.asarray(PHI))
    brighter = jnp.asarray(2 * PHI)
    with jax.log_compiles():
        assert float(information(brighter)) > float(first)
    assert "Compiling" not in caplog.text


def test_a_support_that_moves_gives_no_plausible_slope():
    def information(phi):
        channel = bm.LikelihoodChannel(phi, lambda means: dist.Uniform(means - 2, means + 2))
        return bm.mutual_information(KEY, channel, bm.Discrete([0.5, 0.5], [[0.0], [1.0]]))

    value, slope = jax.value_and_grad(information)(jnp.ones((1, 1)))
    assert_allclose(value, np.log(2) / 4, rtol=0.1)
    assert np.isnan(slope).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: bm.CameraChannel(PHI, read_noise=-1), "read_noise must not be negative"),
        (lambda: bm.CameraChannel(PHI, read_noise=1, gain=0), "gain must be positive"),
        (lambda: bm.CameraChannel(PHI, read_noise=1, full_well=2.5), "whole number"),
        (lambda: bm.CameraChannel(-PHI, read_noise=1), "must not be negative"),
        (lambda: bm.CameraChannel(lambda x: x, read_noise=[1, 2]), "read_noise must have shape"),
        (lambda: bm.LikelihoodChannel(PHI, dist.Normal()), "function of the means"),
        (lambda: bm.LikelihoodChannel(PHI, lambda means: means), "numpyro distribution"),
        (lambda: bm.LikelihoodChannel(PHI, lambda m: dist.Normal(m.sum())), "2 measurements"),
        (lambda: bm.LikelihoodChannel(PHI, dist.Dirichlet), "independent entries"),
        (lambda: bm.LikelihoodChannel(PHI, lambda means: dist.Bernoulli(means)), "in range"),
        (lambda: bm.PoissonChannel(lambda x: -x), "not negative"),
        (lambda: bm.PoissonChannel(lambda x: x.sum()), "real vector"),
        (lambda: bm.PoissonChannel(lambda x: np.eye(2) @ x), "function of 3 features"),
    ],
)
def test_bad_channels(make, cause):
    with pytest.raises(ValueError, match=cause):
        bm.mutual_information(KEY, make(), PRIOR, num_samples=8)
