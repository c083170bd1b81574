import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bregmi as bm
from bregmi.online.gaussian import NextInformation

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
SPECTRA = bm.Discrete([0.4, 0.3, 0.2, 0.1], RNG.gamma(2.0, size=(4, 3)), [0, 0, 1, 1])
COUNTER = bm.PoissonChannel(np.ones((1, 3)), 0.2)
# One spectral line in one of four bands.
LINES = bm.Discrete(np.full(4, 0.25), 12 * np.eye(4))
MASK = bm.PoissonChannel(np.ones((1, 4)), 0.01)


def mixture(count, seed, labels=None):
    rng = np.random.default_rng(seed)
    roots = 0.6 * rng.normal(size=(count, 3, 3))
    weights = rng.dirichlet(np.full(count, 5))
    return bm.GaussianMixture(weights, rng.normal(size=(count, 3)), roots @ roots.mT, labels)


def assert_same_posterior(found, expected):
    for name in ("mean", "class_probs", "log_evidence"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 2e-4, 2e-4)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 12), st.floats(0, 2)), max_size=7), st.integers(0, 99))
def test_poisson_updates_follow_bayes_rule_past_the_capacity(rounds, seed):
    phi = np.random.default_rng(seed).random((len(rounds), 3))
    experiment = bm.Experiment(COUNTER, SPECTRA, capacity=4)
    log_joint, atoms = np.log(SPECTRA.weights), np.asarray(SPECTRA.atoms)
    for row, (y, dark) in zip(phi, rounds, strict=True):
        experiment = experiment.update(row, y, dark_current=dark)
        log_joint = log_joint + stats.poisson.logpmf(y, atoms @ row + dark)
    belief = experiment.posterior(KEY)
    np.testing.assert_allclose(belief.mean, special.softmax(log_joint) @ atoms, rtol=1e-4)
    np.testing.assert_allclose(belief.log_evidence, special.logsumexp(log_joint), atol=1e-4)
    np.testing.assert_allclose(experiment.phi, phi, rtol=1e-6)
    np.testing.assert_array_equal(experiment.y, [y for y, _ in rounds])


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1j])
def test_gaussian_rounds_equal_one_measurement_with_shared_input_noise(unit):
    prior, noise = mixture(2, 1), mixture(2, 2)
    phi, y = RNG.normal(size=(3, 3)) * unit, RNG.normal(size=3) * unit
    cov = np.array([[0.5, 0.2, 0], [0.2, 0.4, 0], [0, 0, 0.1]])
    channel = bm.GaussianChannel(phi[:2], cov[:2, :2], 0.3, noise)
    experiment = bm.Experiment(channel, prior, capacity=2).update(phi[:2], y[:2])
    experiment = experiment.update(phi[2], y[2], noise_cov=0.1)
    whole = bm.posterior(KEY, bm.GaussianChannel(phi, cov, 0.3, noise), prior, y)
    assert_same_posterior(experiment.posterior(KEY), whole)


def conditional_information(past, prior, y, row, variance, name):
    """I(T; Y' | y) and its standard error, from importance-weighted draws and NumPy densities."""
    rng, noise, count = np.random.default_rng(0), past.input_noise, 200_000
    phi = np.vstack([past.phi, row]).astype(float)
    cov = np.diag([float(past.noise_cov)] * len(y) + [variance])

    def parts(source):
        if isinstance(source, bm.Discrete):
            return source.weights, source.atoms, np.zeros((len(source.weights), 3, 3))
        return source.weights, source.means, source.covs

    def log_ratio(values, sources, mask=None):
        """log p(Y' | y), where `values` (count, m + 1) are the sum of `sources` and W."""
        terms = [(1.0, 0.0, cov, 0)]
        for source in sources:
            terms = [
                (w * float(v), m + phi @ mean, c + phi @ np.asarray(s) @ phi.T, k)
                for w, m, c, _ in terms
                for k, (v, mean, s) in enumerate(zip(*parts(source), strict=True))
            ]
        sums = [
            sum(
                w
                * stats.multivariate_normal(m[:d], c[:d, :d]).pdf(values[:, :d])
                * (1 if mask is None else mask == int(prior.labels[k]))
                for w, m, c, k in terms
            )
            for d in (len(y) + 1, len(y))
        ]
        return np.log(sums[0] + 1e-300) - np.log(sums[1] + 1e-300)

    x, labels = map(np.asarray, prior.sample(jax.random.key(1), count))
    n = np.asarray(noise.sample(jax.random.key(2), count)[0])
    clean = (x + n) @ phi.T
    weights = special.softmax(-((clean[:, :-1] - y) ** 2).sum(1) / (2 * cov[0, 0]))
    values = np.column_stack([np.tile(y, (count, 1)), rng.normal(clean[:, -1], variance**0.5)])
    known = {
        "signal": (values - x @ phi.T, [noise]),
        "nuisance": (values - n @ phi.T, [prior]),
        "class": (values, [noise, prior], labels),
    }[name]
    terms = log_ratio(*known) - log_ratio(values, [noise, prior])
    value = weights @ terms
    return value, np.linalg.norm(weights * (terms - value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prior"),
    [
        ("signal", mixture(3, 1, [0, 1, 1])),
        ("class", mixture(3, 1, [0, 1, 1])),
        ("nuisance", SPECTRA),
    ],
    ids=["signal", "class", "nuisance"],
)
def test_the_gaussian_objective_is_the_conditional_information(name, prior):
    past = bm.GaussianChannel([[1, 0.5, 0], [0, 1, -1]], 0.5, input_noise=mixture(2, 2))
    y, row = np.array([1.5, -0.5]), np.array([[0.3, -1, 0.8]])

    @jax.jit
    def replicate(key):
        objective = NextInformation.of(key, past, prior, jnp.array(y), {name: 1.0}, 256, 512)
        return objective(key, bm.GaussianChannel(row, 0.2))

    values = np.array([replicate(key) for key in jax.random.split(KEY, 200)])
    expected, error = conditional_information(past, prior, y, row, 0.2, name)
    tolerance = 4 * np.hypot(error, stats.sem(values))
    assert abs(values.mean() - expected) < tolerance < 0.2 * expected


@pytest.mark.slow
def test_gaussian_rows_go_down_the_principal_axes_without_recompiling(caplog):
    n = 2000  # far from the origin, with almost no noise, and with no n×n matrix
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(n, 3)))[0]
    prior = bm.GaussianMixture([1], np.full((1, n), 100), bm.LowRank(axes[None] * [3, 2, 1], 1e-4))
    experiment = bm.Experiment(bm.GaussianChannel(np.eye(1, n), 1e-7), prior, capacity=4)
    for axis, key in enumerate(jax.random.split(KEY, 3)):
        with jax.log_compiles(axis > 0):
            row = np.asarray(experiment.propose(key))
            experiment = experiment.update(row, 100 * row.sum())
        assert abs(row[0] @ axes[:, axis]) > 0.99
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


@pytest.mark.slow
def test_proposals_meet_the_constraint_and_split_what_is_still_possible(caplog):
    options = {"constraint": bm.constraints.box(0, 1)}
    experiment = bm.Experiment(MASK, LINES)
    first = np.asarray(experiment.propose(KEY, **options))
    assert first.min() >= 0 and first.max() <= 1
    experiment = experiment.update([[1, 1, 0, 0]], [0])  # not the proposed row
    experiment.posterior(KEY)
    with jax.log_compiles():
        second = np.asarray(experiment.propose(KEY, **options))
        probs = np.asarray(
            experiment.update(second, [12 * round(second[0, 3])]).posterior(KEY).class_probs
        )
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    assert abs(second[0, 2] - second[0, 3]) > 0.9
    assert probs[3] > 0.99


def test_a_start_beyond_the_bounds_does_not_stick_in_their_corner():
    experiment = bm.Experiment(MASK.replace(phi=100 * MASK.phi), LINES)
    for key in jax.random.split(KEY, 5):
        assert (
            np.ptp(np.asarray(experiment.propose(key, constraint=bm.constraints.box(0, 1)))) > 0.9
        )


@pytest.mark.slow
def test_several_rows_from_posterior_draws_keep_the_energy_of_a_row():
    atoms = np.repeat(np.asarray(LINES.atoms), 50, 0)
    prior = bm.Discrete(np.full(200, 1 / 200), atoms, np.repeat(np.arange(4), 50))
    experiment = bm.Experiment(MASK, prior).update([1, 1, 0, 0], 0)
    rows = np.asarray(experiment.propose(KEY, rows=2, target="class", num_atoms=64))
    assert rows.shape == (2, 4) and rows.min() >= 0
    np.testing.assert_allclose((rows**2).sum(), 8, rtol=1e-4)
    assert np.abs(rows[:, 2] - rows[:, 3]).max() > 1.5


@pytest.mark.slow
def test_a_simulation_finds_each_line_and_reports_its_own_data():
    truth = np.arange(24).reshape(6, 4) % 4
    x = np.asarray(LINES.atoms)[truth]
    run = bm.simulate_online(KEY, MASK, LINES, x, rounds=3, constraint=bm.constraints.box(0, 1))
    assert run.phi.shape == (6, 4, 3, 4)
    np.testing.assert_array_equal(run.class_probs[..., -1, :].argmax(-1), truth)
    for seen in (1, 3):
        used = MASK.replace(phi=run.phi[2, 1, :seen])
        again = bm.posterior(KEY, used, LINES, run.y[2, 1, :seen])
        np.testing.assert_allclose(run.mean[2, 1, seen - 1], again.mean, atol=1e-4)


@pytest.mark.slow
def test_simulated_errors_match_the_posterior_when_input_noise_is_shared():
    # Repeats cannot average a shared nuisance away: the error stays near 1/2, not 1/7.
    unit = bm.GaussianMixture([1], [[0]], [1])
    channel = bm.GaussianChannel([[1]], 1e-3, input_noise=unit)
    x = unit.sample(KEY, 2000)[0]
    run = bm.simulate_online(jax.random.key(1), channel, unit, x, rounds=6, steps=1)
    squares = np.asarray(run.mean[:, -1] - x).ravel() ** 2
    assert abs(squares.mean() - 0.5) < 4 * stats.sem(squares)
    assert np.abs(run.y * run.phi[..., 0]).std(1).mean() < 0.05


def test_overflow_under_jit_is_nan():
    step = jax.jit(lambda experiment: experiment.update(jnp.ones(3), 2.0))
    full = step(bm.Experiment(COUNTER, SPECTRA, capacity=1))
    assert full.y == [2] and np.isnan(step(full).y).all()


EMPTY = bm.Experiment(COUNTER, SPECTRA)
REAL = bm.Experiment(bm.GaussianChannel(np.ones((2, 3)), [1, 2]), SPECTRA)
CONFLICT = [bm.constraints.box(0, 0.1), bm.constraints.energy(9)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EMPTY.update([1, 1, 1], -1), "negative"),
        (lambda: EMPTY.update([1, 1, 1], 1.5), "fractional"),
        (lambda: EMPTY.update([1, 1, 1], np.nan), "finite"),
        (lambda: EMPTY.update([1, 1, 1], [1, 2]), "y must have shape"),
        (lambda: EMPTY.update(np.ones((2, 3)), 1), "y must have shape"),
        (lambda: EMPTY.update([1, 1], 1), "phi must have shape"),
        (lambda: EMPTY.update([1, -1, 1], 1), "phi.*negative"),
        (lambda: EMPTY.update([0, 0, 0], 1, dark_current=0), "be 0 where"),
        (lambda: EMPTY.update([1, 1, 1], 1, noise_cov=1), "noise_cov is not"),
        (lambda: EMPTY.propose(KEY, target="nuisance"), "input_noise"),
        (lambda: EMPTY.propose(KEY, rows=0), "rows must be"),
        (lambda: REAL.propose(KEY, rows=3), "noise_cov must have shape"),
        (lambda: REAL.update(np.ones((2, 3)), [1j, 1]), "complex"),
        (lambda: REAL.replace(channel=COUNTER), "same kind"),
        (lambda: bm.Experiment(COUNTER, bm.Discrete([1], [[1j, 0, 0]])), "not supported"),
        (lambda: bm.Experiment(bm.PoissonChannel(jnp.square), SPECTRA), "must be a matrix"),
        (lambda: bm.simulate_online(KEY, COUNTER, SPECTRA, [1, -1, 1]), "negative"),
        (lambda: bm.simulate_online(KEY, COUNTER, SPECTRA, [1, 1]), "x must have shape"),
        (
            lambda: bm.simulate_online(KEY, COUNTER, SPECTRA, [1] * 3, constraint=CONFLICT),
            "conflict",
        ),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_complex_mixture_is_measured_where_the_surviving_component_varies():
    # After the first row, the other component's weight is exactly zero.
    prior = bm.GaussianMixture([0.5, 0.5], [[-50, 0, 0], [50, 0, 0]], [[1, 9, 1], [1, 1, 9]])
    experiment = bm.Experiment(bm.GaussianChannel([[1j, 0, 0]], 0.1), prior, capacity=2)
    for y, axis in ((-50j, 1), (50j, 2)):
        row = experiment.update([1j, 0, 0], y).propose(KEY)
        assert abs(row[0, axis]) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    "prior",
    [
        bm.GammaTopics([0.5, 0.5], [[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]], 2, 0.2),
        bm.LogNormalMixture([0.5, 0.5], [[2, 1, 0], [0, 1, 2]], [0.2, 0.2]),
    ],
    ids=["topics", "lognormal"],
)
def test_unused_rows_leave_a_continuous_posterior_alone(prior):
    belief = bm.Experiment(COUNTER, prior, capacity=3).update([1, 0, 0], 3).posterior(KEY)
    x, classes = map(np.asarray, prior.sample(KEY, 100_000))
    likelihoods = stats.poisson.pmf(3, x[:, 0] + 0.2)
    # Both sides sample, with standard errors under 0.005.
    assert abs(belief.log_evidence - np.log(likelihoods.mean())) < 0.02
    assert abs(belief.class_probs[1] - np.average(classes, weights=likelihoods)) < 0.02
