"""The design loop and its constraints."""

import itertools
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import problem

import bregmi as bm
from bregmi import constraints as C
from bregmi.optimize import api
from bregmi.sklearn import InformationProjection

KEY = jax.random.key(0)
VARIANCES = np.array([4, 2, 1, 0.1])
START = np.random.default_rng(0).normal(size=(3, 4))
START *= (2 / (START**2).sum()) ** 0.5


def gaussian(unit=1.0, gain=1.0):
    prior = bm.GaussianMixture([1], np.zeros((1, 4)), [unit**2 * VARIANCES])
    return bm.GaussianChannel(gain * START, (unit * gain) ** 2), prior


def water_filling():
    level = (2 + (1 / VARIANCES[:3]).sum()) / 3
    return np.log(level * VARIANCES[:3]).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "gain"), [(1, 1), (1e8, 1), (1e-8, 1e6), (1, 1e-8)])
def test_defaults_reach_the_optimum_in_any_units(unit, gain):
    result = bm.design(KEY, *gaussian(unit, gain))
    np.testing.assert_allclose(result.estimate.value, water_filling(), rtol=1e-4)
    np.testing.assert_allclose((result.channel.phi**2).sum(), 2 * gain**2, rtol=1e-5)
    assert result.status == "finished" and len(result.history) == 300


def test_sgd_is_the_papers_step():
    channel, prior = gaussian()
    result = bm.design(
        KEY, channel, prior, optimizer=optax.sgd(0.01), steps=3, monitor=lambda c: {"phi": c.phi}
    )
    phi = START
    for step in range(3):
        np.testing.assert_allclose(result.history.monitor["phi"][step], phi, atol=1e-6)
        phi = phi + 0.01 * np.linalg.solve(phi * VARIANCES @ phi.T + np.eye(3), phi * VARIANCES)
        phi *= (2 / (phi**2).sum()) ** 0.5
    np.testing.assert_allclose(result.channel.phi, phi, atol=1e-6)


@pytest.mark.slow
def test_minimising_information_inside_jit_and_vmap():
    prior = bm.GaussianMixture([1], [[0, 0]], [[1, 0]])
    channel = bm.GaussianChannel([[0.6, 0.8]], 0.1, 0, bm.GaussianMixture([1], [[0, 0]], [[0, 1]]))

    def run(beta):
        target = {"signal": 1.0, "nuisance": -beta}
        return bm.design(KEY, channel, prior, target=target, constraint=C.unit_rows())

    result = jax.jit(jax.vmap(run))(jnp.array([10.0, -10.0]))
    np.testing.assert_allclose(np.abs(result.channel.phi[:, 0]), np.eye(2), atol=1e-3)
    np.testing.assert_allclose(result.estimate.value, [1.19895, 11.9895], rtol=1e-4)
    assert result.history.objective.shape == (2, 300)
    assert bm.mutual_information(KEY, run(10).channel, prior, target="nuisance") < 1e-6


@pytest.mark.slow
def test_minimising_cannot_exploit_estimator_error():
    prior = bm.GaussianMixture([0.5, 0.5], [[-1, 0], [1, 0]], [[0.5, 0], [0.5, 0]])
    noise = bm.GaussianMixture([0.5, 0.5], [[0, -1], [0, 1]], [[0, 0.5], [0, 0.5]])
    channel = bm.GaussianChannel([[0.6, 0.8]], 0.1, 0, noise)
    result = bm.design(KEY, channel, prior, target={"signal": 1, "nuisance": -10}, num_samples=32)
    assert abs(result.channel.phi[0, 1]) < 5e-3


@pytest.mark.slow
def test_a_poisson_design_stays_nonnegative_and_revives_a_dead_row():
    prior = bm.Discrete(np.full(3, 1 / 3), 3 * np.eye(3))
    channel = bm.PoissonChannel([[1, 0.5, 0.1], [0, 0, 0]])
    result = bm.design(KEY, channel, prior, constraint=C.energy(2), restarts=3)
    phi = np.asarray(result.channel.phi)
    assert phi.min() == 0 and (phi**2).sum(1).min() > 0.5
    assert result.status == "finished" and result.restart_values[0] > 0.9
    assert result.restart_values.shape == (3,)


def test_restarts_escape_a_local_optimum():
    def two_peaks(key, channel):
        return channel.phi[0, 0] ** 2 + 2 * channel.phi[0, 1] ** 4

    channel = bm.GaussianChannel([[1, 0.01]], 1)
    result = bm.design(KEY, channel, None, target=two_peaks, restarts=8)
    np.testing.assert_allclose([result.restart_values[0], result.estimate.value], [1, 2], atol=1e-3)


def test_an_objective_that_turns_nan_keeps_the_last_good_design():
    def cliff(key, channel):
        return jnp.where(channel.phi[0, 0] < 2.5, channel.phi[0, 0], jnp.nan)

    options = {"target": cliff, "constraint": (), "optimizer": optax.sgd(1.0)}
    result = bm.design(KEY, bm.GaussianChannel([[0]], 1), None, **options)
    assert (result.status, result.channel.phi[0, 0], result.estimate.value) == ("diverged", 2, 2)
    with pytest.raises(ValueError, match="finite at the start"):
        bm.design(KEY, bm.GaussianChannel([[3]], 1), None, **options)


def test_a_huge_learning_rate_loses_nothing():
    result = bm.design(KEY, *gaussian(), optimizer=optax.adam(1e6))
    np.testing.assert_allclose(result.estimate.value, np.max(result.history), rtol=1e-5)
    assert result.status == "unstable"


def test_pausing_and_interrupts_resume_to_the_same_result(monkeypatch):
    channel, prior, target = problem("poisson_atoms_dark_class")

    def run(**options):
        return bm.design(KEY, channel, prior, target=target, steps=200, **options)

    whole, paused = run(), run(pause_at=70)
    calls = []

    def interrupting(*arguments, advance=api.advance):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(api, "advance", interrupting)
    interrupted = run()
    for partial in (paused, interrupted):
        assert partial.status == "paused" and 0 < len(partial.history) < 200
        resumed = run(resume=partial)
        np.testing.assert_array_equal(resumed.channel.phi, whole.channel.phi)
        np.testing.assert_array_equal(resumed.history, whole.history)


def test_the_progress_bar_counts_steps(capsys):
    bm.design(KEY, *gaussian(), progress=True)
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("conflict", {"constraint": [C.box(0, 0.1), C.energy(50)]}),
        ("orthonormal", {"constraint": [C.orthonormal(), C.nonnegative()]}),
        ("must be called", {"constraint": C.unit_rows}),
        ("target", {"target": {"labels": 1}}),
        ("optimizer", {"optimizer": optax.adam}),
        ("params", {"params": 1.0}),
        ("resume", {"resume": 3}),
    ],
)
def test_mistakes_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        bm.design(KEY, *gaussian(), **options)


def on_budget(phi):
    return phi.min() >= 0 and phi.sum(0).max() <= 1 + 1e-5


def has_energy(phi, total=2):
    return abs((phi**2).sum() - total) < 1e-4


SETS = {
    "energy": (C.energy(2), has_energy),
    "unit_rows": (C.unit_rows(), lambda p: all(has_energy(row, 1) for row in p)),
    "orthonormal": (C.orthonormal(), lambda p: np.allclose(p @ p.T, np.eye(3), atol=1e-5)),
    "budget": (C.photon_budget(), on_budget),
    "energy_nonnegative": (
        [C.energy(2), C.nonnegative()],
        lambda p: has_energy(p) and p.min() >= 0,
    ),
    "box_energy": (
        [C.box(-0.5, 0.4), C.energy(2)],
        lambda p: has_energy(p) and p.min() >= -0.5 and p.max() < 0.401,
    ),
    "budget_box": (
        [C.photon_budget(), C.box(0.1, 0.6)],
        lambda p: on_budget(p) and p.min() > 0.099 and p.max() < 0.601,
    ),
    "budget_energy": ([C.energy(2), C.photon_budget()], lambda p: has_energy(p) and on_budget(p)),
}


@jax.jit
def project_each(project, points):
    return jax.lax.map(project, points)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
@given(seed=st.integers(0, 2**30), exponent=st.integers(-1, 1))
def test_a_projection_is_the_nearest_feasible_point(name, seed, exponent):
    project, holds = C.combine(SETS[name][0]), SETS[name][1]
    rng = np.random.default_rng(seed)
    phi = 10.0**exponent * rng.normal(0.7, size=(3, 8))
    nearest = np.asarray(project(phi))
    assert holds(nearest)
    # Feasible points at every distance: any error leaves a nearer one beside the projection.
    moves = np.logspace(-2.5, 1, 512)[:, None, None] * rng.normal(size=(512, 3, 8))
    moves *= rng.random(moves.shape) < rng.random((512, 1, 1))
    rivals = np.asarray(project_each(project, nearest + moves))
    distances = np.linalg.norm(phi - rivals[[holds(rival) for rival in rivals]], axis=(1, 2))
    assert len(distances) > 256 and np.linalg.norm(phi - nearest) <= distances.min() + 1e-5
    np.testing.assert_allclose(project(nearest), nearest, atol=1e-4)


def test_defaults_find_a_sparse_optimum_among_many_features():
    n = 5000
    prior = bm.GaussianMixture([1], np.zeros((1, n)), [np.r_[4.0, np.ones(n - 1)]])
    start = np.random.default_rng(0).normal(size=(1, n)) / n**0.5
    result = bm.design(KEY, bm.GaussianChannel(start, 1), prior, constraint=C.unit_rows())
    assert abs(result.channel.phi[0, 0]) > 0.99


def scaled_classes(shift):
    """Two classes 3 deviations apart along `shift`, with scales from 1 to 1e5."""
    scales, shift = np.logspace(0, 5, 100), 3 * shift / np.linalg.norm(shift)
    prior = bm.GaussianMixture([0.5, 0.5], [0 * shift, shift * scales], [scales**2] * 2)
    start = np.random.default_rng(0).normal(size=(2, 100))
    return bm.GaussianChannel(start, 1e-4), prior


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shift", "constraint"),
    [(np.cos(np.arange(100)), None), (np.eye(100)[0], None), (np.ones(100), C.orthonormal())],
)
def test_defaults_reach_the_optimum_of_badly_scaled_features(shift, constraint):
    channel, prior = scaled_classes(shift)
    result = bm.design(KEY, channel, prior, target="class", constraint=constraint)
    np.testing.assert_allclose(result.estimate.value, 0.5268, rtol=0.01)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_design_is_never_worse_than_its_start(steps):
    channel, prior = gaussian()
    best = bm.design(KEY, channel, prior)
    assert bm.design(KEY, best.channel, prior, steps=steps).estimate.value > water_filling() - 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("seed", [8, 9])
def test_a_photon_budget_comes_near_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    atoms = rng.gamma([0.5, 2][seed % 2], size=(4, 6)) * [1, 3, 0.3][seed % 3]
    prior, dark = bm.Discrete(np.full(4, 0.25), atoms), [0.1, 1.0][seed % 2]

    def information(phi):
        return bm.mutual_information(KEY, bm.PoissonChannel(phi, dark), prior)

    corners = np.eye(3)[list(itertools.product(range(3), repeat=6))].mT[:, :2]
    best = jax.lax.map(information, corners).max()
    for start in rng.uniform(size=(3, 2, 6)) / 2:
        result = bm.design(KEY, bm.PoissonChannel(start, dark), prior, constraint=C.photon_budget())
        assert information(result.channel.phi) > 0.97 * best


@pytest.mark.parametrize("target", ["signal", pytest.param("class", marks=pytest.mark.slow)])
def test_a_start_at_the_ceiling_is_saturated(target, tmp_path):
    rng = np.random.default_rng(0)
    rows, phi = rng.gamma(2.0, size=(6, 5)), rng.uniform(size=(2, 5))

    def run(photons):
        # Two rows repeat, one of them in another class, which lowers both ceilings.
        prior = bm.Discrete.fit(KEY, photons * rows[[0, 0, 1, 1, 2, 3, 4, 5]], [0, 1, 1, 1] * 2)
        return bm.design(KEY, bm.PoissonChannel(phi), prior, target=target)

    bm.save(tmp_path / "design", run(1e9))
    saturated, reached = bm.load(tmp_path / "design"), run(30)
    assert saturated.status == "saturated" and "leave_one_out" in saturated.message
    assert reached.status == "finished" and reached.estimate.value > 0.99 * saturated.estimate.value


@pytest.mark.slow
def test_parameters_can_be_a_network():
    network = eqx.nn.MLP(1, 3, 8, 1, key=KEY)

    def build(network):
        phi = jax.vmap(network)(jnp.linspace(-1, 1, 4)[:, None]).T
        return bm.GaussianChannel(phi * 2**0.5 / jnp.linalg.norm(phi), 1.0)

    result = bm.design(KEY, build, gaussian()[1], params=network)
    assert result.params.activation is network.activation
    np.testing.assert_allclose(build(result.params).phi, result.channel.phi, atol=1e-6)
    assert result.estimate.value > 0.95 * water_filling()


def test_a_projection_cannot_make_a_poisson_phi_negative():
    def centred(phi):
        return phi - phi.mean(1, keepdims=True) + 0.1

    options = {"target": lambda key, channel: channel.phi[0, 0], "constraint": centred}
    result = bm.design(KEY, bm.PoissonChannel([[1, 0.5, 0.1]]), None, steps=5, **options)
    assert result.channel.phi.min() == 0


ATOMS = bm.Discrete([0.5, 0.5], [[1.0, 0], [0, 2]])
ROUND = bm.PoissonChannel([[1, 0.2]], 0.1)
CALLERS = {
    "propose": lambda: bm.Experiment(ROUND, ATOMS).propose(KEY),
    "binary": lambda: bm.design_binary(KEY, ROUND, ATOMS),
    "fit": lambda: InformationProjection(1).fit(np.eye(2)[[0, 1] * 4], nuisance=np.eye(2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("caller", CALLERS)
def test_only_design_itself_returns_after_an_interrupt(caller, monkeypatch):
    def interrupting(*arguments, advance=api.advance):
        first, count, steps, trying = arguments[-4:]
        if not trying and first + count == steps > 0:  # the last steps, after which none is left
            signal.raise_signal(signal.SIGINT)
        return advance(*arguments)

    monkeypatch.setattr(api, "advance", interrupting)
    with pytest.raises(KeyboardInterrupt):
        CALLERS[caller]()


@pytest.mark.slow
@pytest.mark.parametrize("caller", CALLERS)
def test_a_divergence_is_raised_by_what_builds_on_it(caller, monkeypatch):
    def diverging(*arguments, advance=api.advance):
        runs, block = advance(*arguments)
        return runs.replace(diverged=jnp.ones_like(runs.diverged)), block

    monkeypatch.setattr(api, "advance", diverging)
    with pytest.raises(ValueError, match="diverged"):
        CALLERS[caller]()


@pytest.mark.slow
def test_a_divergence_in_an_online_simulation_is_raised():
    with pytest.raises(ValueError, match="diverged"):
        bm.simulate_online(KEY, ROUND, ATOMS, [1, 0], rounds=2, optimizer=optax.sgd(np.inf))
