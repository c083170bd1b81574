"""Each kind of hard input for each continuous prior, in float32, against SciPy in one dimension.

Every problem has integer input, an empty component, empty classes and a row of zeros.
"""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from reference import assert_within
from scipy import special, stats

import bregmi as bm

KEY = jax.random.key(0)
WEIGHTS, LABELS = np.array([0.4, 0, 0.6]), [0, 1, 3]
LAWS = {
    "lognormal": [stats.lognorm(0.5), stats.lognorm(1, scale=np.e**2), stats.lognorm(0.3, 0, np.e)],
    "topics": [stats.gamma(4, scale=1 / 4), stats.gamma(1, scale=8), stats.gamma(6, scale=1 / 2)],
    "mixture": [stats.gamma(5, scale=1 / 4), stats.gamma(1), stats.gamma(9, scale=1 / 3)],
}
X = np.geomspace(1e-3, 25, 3000)
PROBLEMS = [
    ("lognormal", "poisson", "signal"),
    ("topics", "poisson", "signal"),
    ("topics", "poisson", "class"),
    ("mixture", "poisson", "class"),
    ("topics", "gaussian", "signal"),
    ("lognormal", "gaussian", "class"),
]


def prior_of(kind, unit=1):
    if kind == "lognormal":
        means = np.array([[0], [2], [1]]) + np.log(unit)
        return bm.LogNormalMixture(WEIGHTS, means, [0.25, 1, 0.09], LABELS)
    if kind == "topics":
        return bm.GammaTopics(
            WEIGHTS, unit * np.array([[1], [8], [3]]), [4, 1, 6], [4, 1, 6], LABELS
        )
    return bm.Mixture(WEIGHTS, dist.Gamma(np.array([5, 1, 9]), np.array([4, 1, 3]) / unit), LABELS)


def channel_of(name, gain, noise):
    """`noise` is the dark current or the variance."""
    return (bm.PoissonChannel if name == "poisson" else bm.GaussianChannel)([[gain], [0]], noise)


def masses(kind):
    """Of the two components in use, on the grid X."""
    joint = np.array([WEIGHTS[k] * LAWS[kind][k].pdf(X) * X for k in (0, 2)])
    return joint / joint.sum()


def likelihoods(name, gain, noise, y):
    if name == "poisson":
        return stats.poisson.pmf(y, gain * X[:, None] + noise)
    return stats.norm.pdf(y, gain * X[:, None], noise**0.5)


def shared(joint):
    """The information in a table of probabilities."""
    joint = joint / joint.sum()
    return special.rel_entr(joint, joint.sum(1, keepdims=True) * joint.sum(0) + 1e-300).sum()


def exact(kind, name, target, gain, noise):
    joint, is_poisson = masses(kind), name == "poisson"
    p, scale = joint.sum(0), gain if is_poisson and noise == 0 else gain / noise**0.5
    if scale > 1e3:  # the output is the signal, in units of its local noise
        spread = np.sqrt(X / gain) if is_poisson else 1 / scale
        density = p / (X * np.log(X[1] / X[0])) + 1e-300
        return shared(joint) if target == "class" else -p @ np.log(density * spread * 4.1327314)
    if scale < 1e-3:  # only the means matter
        q, x = (p, X) if target == "signal" else (joint.sum(1), joint @ X / joint.sum(1))
        if is_poisson and noise == 0:
            return gain * q @ (x * np.log(x / (q @ x)))
        return scale**2 * q @ (x - q @ x) ** 2 / 2
    y = np.arange(120) if is_poisson else np.arange(-8, 60, 0.25)
    table = likelihoods(name, gain, noise, y)
    return shared(joint @ table if target == "class" else p[:, None] * table)


@functools.partial(jax.jit, static_argnums=2)
def estimates(channel, prior, target):
    """Twelve values, bounds and gradients in Φ."""

    def value(phi, key):
        options = {"target": target, "num_samples": 1024}
        return bm.mutual_information(key, channel.replace(phi=phi), prior, **options)

    run = functools.partial(jax.value_and_grad(value), channel.phi)
    return jax.lax.map(run, jax.random.split(KEY, 12))


def check(draws, expected, tolerance):
    draws = np.asarray(draws, float)
    stderr = draws.std(0, ddof=1) / len(draws) ** 0.5
    assert_within(draws.mean(0), expected, stderr, rounding=tolerance)
    assert np.all(stderr <= 0.05 * np.abs(expected).max())


CASES = {  # gain and noise for each channel, and the signal's unit
    "plain": ((2, 0), (2, 1), 1),
    "small units": ((2, 0.5), (2, 0.5), 1e-9),
    "large units": ((2, 0.5), (2, 0.5), 1e9),
    "almost closed": ((1e-9, 0), (1e-8, 1), 1),
    "faint in noise": ((1e-5, 100), (1, 1e10), 1),
    "bright": ((1e6, 0), (1, 1e-8), 1),
    "very bright": ((1e12 / 3, 0), (1e5, 1), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("kind", "name", "target"), PROBLEMS)
def test_value_and_gradient(kind, name, target, case):
    (gain, noise), unit = CASES[case][name == "gaussian"], CASES[case][2]
    values, slopes = estimates(channel_of(name, gain / unit, noise), prior_of(kind, unit), target)
    truth = functools.partial(exact, kind, name, target, noise=noise)
    check(values, truth(gain), 0.005)
    assert np.isfinite(slopes).all()
    slopes, slope = (
        slopes[:, 0, 0] * gain / unit,
        (truth(gain * 1.01) - truth(gain / 1.01)) / 0.0199,
    )
    if abs(slope) > 1e-3 * truth(gain):
        check(slopes, slope, 0.02)
    else:  # a class that is as clear as it will get
        assert np.abs(slopes.mean()) < 0.02


PAIRS = [("lognormal", "poisson"), ("topics", "poisson"), ("mixture", "gaussian")]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_posterior(kind, name, case):
    (gain, noise), unit = CASES[case][name == "gaussian"], CASES[case][2]
    y = np.round(1.75 * gain + noise * (name == "poisson"))
    y = np.float32(y if name == "poisson" else 1.75 * gain).astype(float)
    channel, idle = channel_of(name, gain / unit, noise), round(noise) * (name == "poisson")
    result = bm.posterior(KEY, channel, prior_of(kind, unit), [y, idle])
    if "bright" in case:
        joint = np.array([[WEIGHTS[k] * LAWS[kind][k].pdf(1.75) / gain] for k in (0, 2)])
        mean = 1.75
    else:
        joint = masses(kind) * likelihoods(name, gain, noise, y)[:, 0]
        mean = joint.sum(0) @ X / joint.sum()
    evidence = np.log(joint.sum() * likelihoods(name, 0, noise, idle)[0, 0])
    np.testing.assert_allclose(result.mean, mean * unit, rtol=0.01)
    first = joint[0].sum() / joint.sum()
    np.testing.assert_allclose(result.class_probs, [first, 0, 0, 1 - first], atol=0.01)
    np.testing.assert_allclose(result.log_evidence, evidence, atol=0.03)


def two_bands(kind, unit):
    """Only the first band varies: in the class, and within it."""
    bands = unit * np.array([[1, 2], [5, 5], [3, 2]])
    if kind == "lognormal":
        return bm.LogNormalMixture(WEIGHTS, np.log(bands), [[0.2, 0]] * 3, LABELS)
    if kind == "topics":
        return bm.GammaTopics(WEIGHTS, bands, 400, 400, LABELS)
    return bm.Mixture(WEIGHTS, dist.Normal(bands, unit * np.array([0.4, 0.01])), LABELS)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_designs_find_the_band_that_varies(kind, name):
    """Offline and online, in any unit, from a dead row."""
    make = bm.PoissonChannel if name == "poisson" else bm.GaussianChannel
    for unit, gain in [(1, 1), (1e-9, 1), (1e9, 1), (1, 1e-6)]:
        start = make(gain / unit * np.array([[1, 1], [0, 0]]), 0 if name == "poisson" else 1)
        prior, options = two_bands(kind, unit), {"steps": 100, "num_samples": 128}
        result = bm.design(KEY, start, prior, **options)
        experiment = bm.Experiment(start, prior, capacity=2).update(start.phi, [round(4 * gain), 0])
        for phi in (result.channel.phi, experiment.propose(KEY, num_atoms=256, **options)):
            energy = np.square(np.asarray(phi, float) * unit / gain).sum(0)
            np.testing.assert_allclose(energy, [2, 0], atol=0.1)


@pytest.mark.parametrize("noise", [0, 1e-20])
def test_no_noise_is_never_a_plausible_number(noise):
    assert np.isnan(
        estimates(channel_of("gaussian", 1, noise), prior_of("topics"), "signal")[0]
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["signal", "class"])
def test_a_singular_covariance_has_its_whole_gradient(target):
    """Against one-sided differences on a grid, in directions that raise the rank."""
    means = np.array([[0.0, 0.5], [0.8, -0.2]])
    covs = np.array([np.full((2, 2), 0.2), np.diag([0.3, 0])])
    phi, y = np.array([[2, 0.3], [0.2, 2]]), np.indices((50, 50)).reshape(2, -1).T
    z, w = np.polynomial.hermite_e.hermegauss(14)
    z, w = np.stack(np.meshgrid(z, z), -1).reshape(-1, 2), np.outer(w, w).ravel()

    def truth(covs):
        values, vectors = np.linalg.eigh(covs)
        rates = np.exp(means[:, None] + z * np.abs(values)[:, None] ** 0.5 @ vectors.mT) @ phi.T
        logs = np.log(rates) @ y.T - rates.sum(-1)[..., None] - special.gammaln(y + 1).sum(1)
        joint = w[:, None] * np.exp(logs)
        return shared(joint.sum(1) if target == "class" else joint.reshape(-1, len(y)))

    def value(covs):
        prior = bm.LogNormalMixture([0.5, 0.5], means, covs)
        options = {"target": target, "num_samples": 2**17, "method": "prior_draws"}
        return bm.mutual_information(KEY, bm.PoissonChannel(phi), prior, **options)

    full = np.asarray(jax.jit(jax.grad(value))(covs))
    for k, direction in [(0, [1, -1]), (0, [1, 0]), (1, [0, 1]), (1, [1, 1])]:
        change = np.outer(direction, direction) * (np.arange(2) == k)[:, None, None]
        slope = (truth(covs + 1e-5 * change) - truth(covs)) / 1e-5
        np.testing.assert_allclose(np.vdot(full, change), slope, rtol=0.05, atol=0.004)


@pytest.mark.parametrize("covariance", ["full", "diagonal", "low_rank"])
def test_lognormals_fit_raw_counts_in_any_unit(covariance):
    """Zeros, a constant and an empty column, fewer rows than features, and a class of one row."""
    counts = np.random.default_rng(0).poisson(3, (6, 9))
    counts[:, 0], counts[:, 1] = 0, 7
    first, second = (
        bm.LogNormalMixture.fit(KEY, unit * counts, [0, 0, 0, 1, 1, 3], covariance=covariance)
        for unit in (1, 1e12)
    )
    np.testing.assert_allclose(first.means + np.log(1e12), second.means, atol=1e-4)
    for a, b in zip(jax.tree.leaves(first.covs), jax.tree.leaves(second.covs), strict=True):
        np.testing.assert_allclose(np.abs(a), np.abs(b), atol=1e-3, equal_nan=False)
