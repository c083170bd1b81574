"""Right answers in float32, under default settings, where naive arithmetic fails."""

import jax
import numpy as np
import pytest
from reference import CASES, assert_within, over_keys, problem
from scipy import stats
from sklearn.datasets import load_digits

import bregmi as bm

KEY = jax.random.key(0)
HALVES = [0.5, 0.5]


def check(channel, prior, exact, target="signal", rounding=1e-4):
    result = bm.estimate(KEY, channel, prior, target=target)
    assert_within(result.value, exact, result.stderr, rounding)
    assert result.stderr <= 0.03 * exact


def slope(channel, prior, target="signal"):
    def information(phi):
        return bm.mutual_information(KEY, channel.replace(phi=phi), prior, target=target)

    return np.asarray(jax.grad(information)(channel.phi))


def bpsk(amplitude):
    z = np.linspace(-12, 12, 48001)
    return np.log(2) - np.trapezoid(
        stats.norm.pdf(z) * np.logaddexp(0, -2 * amplitude * (amplitude + z)), z
    )


def enumerated(rates):
    """I(X;Y) for equally likely scalar rates."""
    pmf = stats.poisson.pmf(np.arange(400)[:, None], rates)
    return np.mean(stats.entropy(pmf, pmf.mean(1, keepdims=True) + 1e-300))


def test_zero_rates():
    channel, prior = bm.PoissonChannel([[1], [0]]), bm.Discrete(HALVES, [[0], [1]])
    check(channel, prior, 0.294955)
    exact = (enumerated([0, 1.001]) - enumerated([0, 0.999])) / 0.002
    np.testing.assert_allclose(slope(channel, prior), [[exact], [0]], atol=2e-3)


def test_a_slope_of_minus_infinity_is_finite_and_negative():
    gradient = slope(bm.PoissonChannel(np.eye(2)), bm.Discrete(HALVES, np.eye(2)))
    assert -20 < gradient[0, 1] < -1


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 80], ids=["few", "many"])
@pytest.mark.parametrize("rate", [1e6, 1e8, 1e10, 1e12])
def test_very_bright_light(rate, copies):
    rates = np.float32([rate, rate + 2 * rate**0.5]).astype(float)
    exact = bpsk(np.diff(np.sqrt(rates))[0])
    prior = bm.Discrete.fit(KEY, np.tile(rates, copies)[:, None])
    check(bm.PoissonChannel([[1]]), prior, exact, rounding=1e-3)
    if rate == 1e6:
        assert abs(exact - 0.33661) < 2e-5
        derivative = (bpsk(1.001**0.5) - bpsk(0.999**0.5)) / 0.002
        np.testing.assert_allclose(slope(bm.PoissonChannel([[1]]), prior), derivative, rtol=0.02)


def test_bright_pairs_far_apart():
    rates = np.tile([1e6, 1e6 + 2e3, 4e8, 4e8 + 4e4], 40)[:, None]
    check(bm.PoissonChannel([[1]]), bm.Discrete.fit(KEY, rates), np.log(2) + 0.3367, rounding=1e-3)


@pytest.mark.parametrize("scale", [1e-3, 1e-6, 1e-10])
def test_very_dim_light(scale):
    per_photon = (3 * np.log(3) + 0) / 2 - 2 * np.log(2)
    channel, prior = bm.PoissonChannel([[scale]]), bm.Discrete(HALVES, [[1], [3]])
    check(channel, prior, scale * per_photon, rounding=3e-3)
    np.testing.assert_allclose(slope(channel, prior), per_photon, rtol=1e-2)


@pytest.mark.parametrize("scale", [1e-2, 1e-6])
def test_a_faint_signal_on_dark_current(scale):
    channel, prior = bm.PoissonChannel([[scale]], 100), bm.Discrete(HALVES, [[1], [3]])
    check(channel, prior, scale**2 / 200, rounding=3e-3)
    np.testing.assert_allclose(slope(channel, prior), scale / 100, rtol=2e-2)


@pytest.mark.slow
def test_integers_empty_components_and_empty_classes():
    channel = bm.PoissonChannel([[1]])
    plain = bm.Discrete(HALVES, [[1], [3]])
    padded = bm.Discrete([0.5, 0, 0.5], [[1], [50], [3]], labels=[0, 1, 4])
    for prior, target in [(plain, "signal"), (padded, "signal"), (padded, "class")]:
        check(channel, prior, 0.211783, target)
        np.testing.assert_allclose(slope(channel, prior, target), 0.169981, atol=1e-3)
    mixture = bm.GaussianMixture([1, 0], [[0], [9]], [1, 2], labels=[2, 0])
    check(bm.GaussianChannel([[1]], 1), mixture, np.log(2) / 2)
    assert (
        abs(bm.mutual_information(KEY, bm.GaussianChannel([[1]], 1), mixture, target="class"))
        < 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phi", "cov", "noise", "exact"),
    [
        ([[1, 0]], [[1, 1], [1, 1]], 1, 0.346574),
        (np.eye(2), [[1, 1], [1, 1]], 1e-8, np.log1p(2e8) / 2),
        ([[1, 2], [1, 2], [2, 4]], np.eye(2), 1e-8, np.log1p(30e8) / 2),
        (np.eye(8), np.eye(8), 0.01, 18.4605),
        (np.eye(2), np.eye(2), 1e-20, np.log(1e20)),
        (1e-6 * np.eye(2), np.eye(2), 1, 1e-12),
        ([[1e-6, 0], [0, 1e6]], np.diag([1e12, 1e-12]), 1, np.log(2)),
    ],
)
def test_one_gaussian(phi, cov, noise, exact):
    prior = bm.GaussianMixture([1], np.zeros((1, len(cov))), [cov])
    check(bm.GaussianChannel(phi, noise), prior, exact, rounding=2e-5)
    assert np.isfinite(slope(bm.GaussianChannel(phi, noise), prior)).all()


def test_repeated_rows_add_no_class_information():
    channel, prior, _ = problem("gaussian_gmm_class")
    once = bm.estimate(KEY, bm.GaussianChannel(channel.phi, 1e-8), prior, target="class")
    twice = bm.GaussianChannel(np.tile(channel.phi, (2, 1)), 1e-8)
    check(twice, prior, once.value, "class", rounding=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e3)])
def test_units_and_offsets(unit, offset):
    name = "gaussian_gmm_gm_input_noise_signal"
    channel, prior, _ = problem(name)

    def moved(mixture):
        return mixture.replace(means=unit * mixture.means + offset, covs=unit**2 * mixture.covs)

    channel = bm.GaussianChannel(
        channel.phi, unit**2 * channel.noise_cov, 0, moved(channel.input_noise)
    )
    check(channel, moved(prior), CASES[name]["mi"])
    np.testing.assert_allclose(slope(channel, moved(prior)), CASES[name]["grad_phi"], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["atoms", "gaussians"])
@pytest.mark.parametrize("clusters", [2, 70])
def test_widely_separated_clusters(kind, clusters):
    means = (2e5 / clusters * np.arange(clusters)[:, None] + [-1, 1]).reshape(-1, 1)
    weights, labels = np.full(len(means), 1 / len(means)), np.tile([0, 1], clusters)
    if kind == "atoms":
        channel, prior, within = (
            bm.GaussianChannel([[1]], 1),
            bm.Discrete(weights, means, labels),
            0,
        )
    else:
        prior = bm.GaussianMixture(weights, means, np.full(len(means), 0.5), labels)
        channel, within = bm.GaussianChannel([[1]], 0.5), np.log(2) / 2
    check(channel, prior, bpsk(1), "class", rounding=3e-3)
    check(channel, prior, bpsk(1) + np.log(clusters) + within, rounding=1e-3)
    derivative = (bpsk(1.001) - bpsk(0.999)) / 0.002 * (1 if kind == "atoms" else 0.5)
    np.testing.assert_allclose(slope(channel, prior, "class"), derivative, rtol=0.05)


@pytest.mark.parametrize("target", ["signal", "class"])
@pytest.mark.parametrize("gain", [1e-2, 1e-4, 1e-8])
def test_an_almost_closed_channel(gain, target):
    prior = bm.GaussianMixture([0.25, 0.75], [[3], [-1]], [1, 2])
    variance = 3 + (1.75 if target == "signal" else 0)
    channel = bm.GaussianChannel([[gain]], 1)
    check(channel, prior, gain**2 * variance / 2, target, rounding=2e-3)
    np.testing.assert_allclose(slope(channel, prior, target), gain * variance, rtol=0.02)


def test_an_empty_component_does_not_hide_a_faint_signal():
    weights, points = [0.5, 0.5, 0], [[1], [3], [1e9]]
    check(bm.PoissonChannel([[1e-6]], 100), bm.Discrete(weights, points), 5e-15, rounding=3e-3)
    prior = bm.GaussianMixture(weights, points, [1, 1, 1])
    check(bm.GaussianChannel([[1e-8]], 1), prior, 1e-16, rounding=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-2, 1e-6])
@pytest.mark.parametrize("components", [1, 6])
def test_a_faint_signal_in_mixture_noise(size, components):
    """Half the signal's variance times the Fisher information of the noise."""
    y = np.linspace(-12, 12, 24001)
    density = (stats.norm.pdf(y, -1) + stats.norm.pdf(y, 1)) / 2
    fisher = np.trapezoid(np.gradient(density, y) ** 2 / density, y)
    means = np.linspace(-1, 1, components)[:, None]
    weights, covs = np.full(components, 1 / components), np.full(components, size**2)
    noise = bm.GaussianMixture(HALVES, [[-1], [1]], HALVES)
    channel, prior = (
        bm.GaussianChannel([[1]], 0.5, 0, noise),
        bm.GaussianMixture(weights, size * means, covs),
    )
    exact = size**2 * (1 + means.var()) * fisher / 2
    check(channel, prior, exact, rounding=3e-3)
    gradient = jax.grad(lambda p, k: bm.mutual_information(k, channel.replace(phi=p), prior))
    mean, stderr = over_keys(lambda k: gradient(channel.phi, k) / exact, 8)
    assert 0 < mean < 2 and stderr < 0.05


def test_no_noise_is_an_error_only_where_information_is_infinite():
    prior = bm.GaussianMixture(HALVES, [[-1, 0], [1, 0]], [1, 1])
    single = bm.GaussianMixture([1], [[0, 0]], [1])
    rank_one = bm.GaussianMixture([1], [[0, 0]], [[[0.3, 0.3], [0.3, 0.3]]])
    for channel, source in [
        (bm.GaussianChannel([[1, 0]], 0), prior),
        (bm.GaussianChannel(np.eye(2), [1, 0]), single),
        (bm.GaussianChannel([[1, 0.3], [0.7, 2]], 0, 0, rank_one), single),
    ]:
        with pytest.raises(ValueError, match="infinite information"):
            bm.mutual_information(KEY, channel, source)
    check(bm.GaussianChannel([[1, 0]], 0), prior, bpsk(1), "class")
    check(bm.GaussianChannel([[1, 0]], 0, 0, single), single, np.log(2) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal", "low_rank"])
@pytest.mark.parametrize("rows", [11, 400])
def test_every_fit_works_on_raw_digits(rows, covariance):
    """Constant pixels, fewer rows than features, and classes of one row."""
    X, y = load_digits(return_X_y=True)
    prior = bm.GaussianMixture.fit(KEY, X[:rows].astype(int), y[:rows], covariance=covariance)
    channel = bm.GaussianChannel(np.random.default_rng(0).normal(size=(12, 64)), 1e-6)
    probs = bm.posterior(KEY, channel, prior, X[400:] @ channel.phi.T).class_probs
    assert np.mean(probs.argmax(1) == y[400:]) > (0.6 if rows > 100 else 0.25)


def test_identical_rows_can_be_fitted():
    prior = bm.GaussianMixture.fit(KEY, np.full((20, 3), 7.0))
    np.testing.assert_allclose(prior.means, 7)
    assert np.isfinite(prior.covs).all()
