"""The leave-one-out bound for batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from quadrature import CELL, COUNTS, OUTPUTS, float_gradient, in_float64
from reference import assert_within, over_keys

import bregmi as bm
from bregmi.estimators import leave_one_out

KEY = jax.random.key(0)
SIZE, CLASSES = 256, 4
UNIFORM = np.full(SIZE, 1 / SIZE)
LABELS = np.arange(SIZE) % CLASSES
CENTRES = np.array([[4.0, 4.0], [4.0, 6.0], [6.0, 4.0], [6.0, 6.0]])
BATCH = CENTRES[LABELS] + 0.6 * np.random.default_rng(0).normal(size=(SIZE, 2))
CHANNELS = {
    "gaussian": lambda snr: bm.GaussianChannel(np.eye(2), 1 / snr),
    "poisson": lambda snr: bm.PoissonChannel(5 * snr * np.eye(2)),
}


def bound(channel, atoms, labels=LABELS, weights=UNIFORM, method="leave_one_out"):
    batch = bm.Discrete(weights, atoms, labels, num_classes=CLASSES)
    return bm.mutual_information(KEY, channel, batch, target="class", method=method)


value_and_slope = jax.jit(jax.value_and_grad(bound, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("snr", [1e-2, 1.0, 1e2, 1e4, 1e8])
def test_shuffled_labels_show_nothing_but_keep_a_slope(kind, snr):
    for seed in range(4):
        shuffled = np.random.default_rng(seed).permutation(LABELS)
        value, slope = value_and_slope(CHANNELS[kind](snr), BATCH, shuffled)
        assert abs(value) < 0.03
        assert np.isfinite(slope).all() and np.abs(slope).max() > 1e-7


def test_the_plain_estimate_is_fooled_by_shuffled_labels():
    shuffled = np.random.default_rng(0).permutation(LABELS)
    assert bound(CHANNELS["gaussian"](1e8), BATCH, shuffled, method="auto") > 0.99 * np.log(CLASSES)


@pytest.mark.parametrize("snr", [0.3, 3.0, 1e6])
def test_it_is_close_to_the_information_of_the_population(snr):
    channel = CHANNELS["gaussian"](snr)
    population = bm.GaussianMixture(np.full(4, 0.25), CENTRES, np.full(4, 0.36))
    truth = bm.estimate(KEY, channel, population, target="class").value
    rng = np.random.default_rng(1)
    batches = CENTRES[LABELS] + 0.6 * rng.normal(size=(24, SIZE, 2))
    values = np.array([value_and_slope(channel, batch, LABELS)[0] for batch in batches])
    assert 0.92 * truth < values.mean() < truth + 3 * values.std() / len(values) ** 0.5


def test_a_poisson_slope_survives_bright_light_and_zero_rates():
    slopes = [
        value_and_slope(CHANNELS["poisson"](snr), BATCH, LABELS)[1] for snr in (3.0**9, 3.0**18)
    ]
    assert_allclose(*slopes, atol=0.05 * np.abs(slopes[0]).max())
    dark = bm.PoissonChannel([[1.0, 0.0], [0.0, 0.0]])
    value, slope = value_and_slope(dark, np.maximum(BATCH - 5, 0), LABELS)
    assert value > 0.1 and np.abs(slope).max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHANNELS)
def test_padding_and_lone_atoms_add_nothing(kind):
    channel, half = CHANNELS[kind](100.0), SIZE // 2
    weights = np.r_[np.full(half, 1 / half), np.zeros(half)]
    evaluate = jax.jit(jax.value_and_grad(bound, 1))
    padded = [
        evaluate(channel, BATCH, np.r_[LABELS[:half], np.full(half, c)], weights) for c in (0, 3)
    ]
    assert_allclose(padded[0][0], padded[1][0], atol=1e-5)
    assert not padded[0][1][half:].any()
    value, slope = evaluate(channel, BATCH, LABELS, np.r_[np.full(4, 0.25), np.zeros(SIZE - 4)])
    assert abs(value) < 1e-6 and np.isfinite(slope).all()


def definition(channel, prior, sharpness, share):
    """The bound with a fixed decoder, summed over a grid of outputs."""
    weights, same = prior.weights / prior.weights.sum(), prior.labels[:, None] == prior.labels
    if isinstance(channel, bm.PoissonChannel):
        rates = prior.atoms @ channel.phi.T + channel.dark_current
        mass, assumed = (
            jnp.exp(jax.scipy.stats.poisson.logpmf(COUNTS, r[:, None]).sum(-1))
            for r in (rates, rates + 1e-3)
        )
    else:
        phi, source = channel.phi, channel.input_noise
        source = source or bm.GaussianMixture([1.0], np.zeros((1, 2)), [0.0])
        covs = source.covs[:, None, None] * (phi @ phi.T.conj()) + channel.noise_cov * jnp.eye(
            len(phi)
        )
        means = (prior.atoms + source.means[:, None]) @ phi.T
        if jnp.iscomplexobj(means):
            means, covs = jnp.concatenate([means.real, means.imag], -1), covs.real * jnp.eye(2) / 2
        density = jax.scipy.stats.multivariate_normal.pdf
        shares = source.weights / source.weights.sum()
        mass = assumed = CELL * sum(
            shares[b] * jax.vmap(density, (None, 0, None))(OUTPUTS, means[b], covs[b])
            for b in range(len(shares))
        )
    scores = (assumed + 1e-100) ** sharpness
    classes, mates = same @ weights, (same & ~np.eye(len(same), dtype=bool)) * weights
    own = (classes / mates.sum(1))[:, None] * (mates @ scores)
    correct = own / (own + (~same * weights) @ scores)
    return weights @ (mass * jnp.log(share * correct / classes[:, None] + 1 - share)).sum(1)


def small_problem(name):
    rng = np.random.default_rng(0)
    atoms = rng.uniform(0, 1.5, (6, 2)) + np.array([[2.5, 0.0], [0.0, 2.0]])[np.arange(6) % 2]
    prior = bm.Discrete(rng.dirichlet(np.full(6, 8.0)), atoms, np.arange(6) % 2)
    phi = np.array([[1.0, 0.2], [0.1, 0.9]])
    nuisance = bm.GaussianMixture([0.3, 0.7], [[1.0, 0.0], [-1.0, 0.5]], [0.3, 0.1])
    return {
        "poisson": bm.PoissonChannel(2 * phi, 0.1),
        "gaussian": bm.GaussianChannel(phi, 0.5),
        "input noise": bm.GaussianChannel(phi, 0.4, input_noise=nuisance),
        "complex": bm.GaussianChannel([[1.0 + 0.3j, 0.9j]], 0.9),
    }[name], prior


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "gaussian", "input noise", "complex"])
def test_value_and_every_gradient_match_the_definition(name, monkeypatch):
    monkeypatch.setattr(leave_one_out, "_choose_decoder", lambda *_: (0.7, 0.8, 0.1))
    problem = small_problem(name)
    exact = in_float64(lambda p: definition(*p, 0.7, 0.8), problem)
    # No other test takes this many draws, so none reuses the code compiled with the patch.
    options = {"target": "class", "method": "leave_one_out", "num_samples": 4099}
    (value, gradient), (value_error, errors) = over_keys(
        lambda key: float_gradient(lambda p: bm.mutual_information(key, *p, **options), problem)
    )
    assert_within(value, exact[0], value_error, 1e-5)
    for leaf, expected in exact[1].items():
        assert errors[leaf].max() <= 0.03 * np.abs(expected).max() + 2e-5, f"{leaf} is too noisy"
        assert_within(gradient[leaf], expected, errors[leaf] + 2e-7, 1e-4)


def test_estimate_reports_a_lower_bound():
    batch = bm.Discrete(UNIFORM, BATCH, LABELS)
    result = bm.estimate(
        KEY, CHANNELS["gaussian"](1.0), batch, target="class", method="leave_one_out"
    )
    assert result.lower == result.value and 0 < result.stderr < 0.01
    assert_allclose(result.upper, np.log(CLASSES), rtol=1e-5)


@pytest.mark.parametrize("kind", CHANNELS)
def test_a_label_out_of_range_gives_nan_under_jit(kind):
    value, slope = value_and_slope(CHANNELS[kind](1.0), BATCH, LABELS + 1)
    assert np.isnan(value) and np.isnan(slope).all()


@pytest.mark.parametrize(("target", "labels"), [("signal", LABELS), ("class", None)])
def test_it_needs_classes(target, labels):
    batch = bm.Discrete(UNIFORM, BATCH, labels)
    with pytest.raises(ValueError, match="needs target='class' and atoms with labels"):
        bm.estimate(KEY, CHANNELS["gaussian"](1.0), batch, target=target, method="leave_one_out")
