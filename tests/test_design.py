"""The design loop and its constraints."""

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


@pytest.mark.parametrize(("unit", "gain"), [(1, 1), (1e8, 1), (1e-8, 1e6), (1, 1e-8)])
def test_defaults_reach_the_optimum_in_any_units(unit, gain):
    result = bm.design(KEY, *gaussian(unit, gain))
    np.testing.assert_allclose(result.estimate.value, water_filling(), rtol=1e-4)
    np.testing.assert_allclose((result.channel.phi**2).sum(), 2 * gain**2, rtol=1e-5)
    assert result.status == "finished" and len(result.history) == 300


@pytest.mark.parametrize("optimizer", [optax.adam(0.01), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_any_optimizer_reaches_the_optimum(optimizer):
    result = bm.design(KEY, *gaussian(), optimizer=optimizer)
    np.testing.assert_allclose(result.estimate.value, water_filling(), rtol=2e-3)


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


def test_minimising_cannot_exploit_estimator_error():
    prior = bm.GaussianMixture([0.5, 0.5], [[-1, 0], [1, 0]], [[0.5, 0], [0.5, 0]])
    noise = bm.GaussianMixture([0.5, 0.5], [[0, -1], [0, 1]], [[0, 0.5], [0, 0.5]])
    channel = bm.GaussianChannel([[0.6, 0.8]], 0.1, 0, noise)
    result = bm.design(KEY, channel, prior, target={"signal": 1, "nuisance": -10}, num_samples=32)
    assert abs(result.channel.phi[0, 1]) < 5e-3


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


@pytest.mark.parametrize("name", SETS)
@given(seed=st.integers(0, 2**30), exponent=st.integers(-1, 1))
def test_a_projection_is_the_nearest_feasible_point(name, seed, exponent):
    project, holds = C.combine(SETS[name][0]), SETS[name][1]
    rng = np.random.default_rng(seed)
    phi, other = 10.0**exponent * rng.normal(0.7, size=(2, 3, 8))
    nearest, rival = np.asarray(project(phi)), np.asarray(project(other))
    assert holds(nearest)
    assert np.linalg.norm(phi - nearest) <= np.linalg.norm(phi - rival) + 1e-5
    np.testing.assert_allclose(project(nearest), nearest, atol=1e-4)


def test_defaults_find_a_sparse_optimum_among_many_features():
    n = 5000
    prior = bm.GaussianMixture([1], np.zeros((1, n)), [np.r_[4.0, np.ones(n - 1)]])
    start = np.random.default_rng(0).normal(size=(1, n)) / n**0.5
    result = bm.design(KEY, bm.GaussianChannel(start, 1), prior, constraint=C.unit_rows())
    assert abs(result.channel.phi[0, 0]) > 0.99
