import itertools
import signal

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, xlogy
from scipy.stats import poisson

import bregmi as bm
from bregmi.optimize import api

WEIGHTS, LABELS, DARK = np.full(6, 1 / 6), np.arange(6) % 3, 0.2
ROWS = np.array(list(itertools.product([0, 1], repeat=4)))
TEMPLATE = np.ones((2, 4))


def library(seed):
    atoms = np.random.default_rng(seed).gamma(1, 1, (6, 4))
    return atoms, bm.Discrete(WEIGHTS, atoms, LABELS)


def exact(rates, target):
    """The information of two Poisson counts, by enumeration."""
    first, second = poisson.pmf(np.arange(60), rates.T[..., None])
    joint = (first[:, :, None] * second[:, None] / 6).reshape(6, -1)
    joint = np.eye(3)[LABELS].T @ joint if target == "class" else joint
    return sum(
        s * xlogy(p, p).sum() for s, p in [(1, joint), (-1, joint.sum(0)), (-1, joint.sum(1))]
    )


def every_pair():
    return map(np.array, itertools.combinations_with_replacement(ROWS, 2))


def masks(key, prior, **options):
    options = {"num_masks": 2, "exposure": 2.0, "dark_rate": DARK, "restarts": 2} | options
    return bm.design_masks(key, prior, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "target"), [(0, "signal"), (1, "signal"), (2, "class")])
def test_matches_exhaustive_search(key, seed, target):
    atoms, prior = library(seed)
    result = bm.design_binary(key, bm.PoissonChannel(TEMPLATE, DARK), prior, target=target)
    np.testing.assert_array_equal(result.channel.phi, result.masks)
    found = exact(atoms @ np.asarray(result.masks).T + DARK, target)
    best = max(exact(atoms @ phi.T + DARK, target) for phi in every_pair())
    assert found > best - 3 * result.estimate.stderr
    assert abs(result.estimate.value - found) < 4 * result.estimate.stderr


def test_gaussian_channel_matches_exhaustive_search(key):
    root = np.random.default_rng(0).normal(size=(4, 4))
    prior = bm.GaussianMixture([1.0], np.zeros((1, 4)), (root @ root.T)[None])
    result = bm.design_binary(key, bm.GaussianChannel(TEMPLATE, 0.5), prior)
    covs = [np.eye(2) + phi @ root @ root.T @ phi.T / 0.5 for phi in every_pair()]
    assert result.estimate.value == pytest.approx(np.linalg.slogdet(covs)[1].max() / 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_masks_and_times_match_exhaustive_search(key, seed):
    atoms, prior = library(seed)
    result = masks(key, prior, restarts=None)
    pattern, times = np.asarray(result.masks), np.asarray(result.times)
    assert times.sum() == pytest.approx(2) and (times > 0).all()
    np.testing.assert_allclose(result.channel.phi, times[:, None] * pattern, rtol=1e-6)
    np.testing.assert_allclose(result.channel.dark_current, DARK * times, rtol=1e-6)
    found = exact((atoms @ pattern.T + DARK) * times, "signal")
    grid = itertools.product(every_pair(), np.linspace(0, 2, 11))
    best = max(exact((atoms @ phi.T + DARK) * [t, 2 - t], "signal") for phi, t in grid)
    assert found > best - 3 * result.estimate.stderr
    assert abs(result.estimate.value - found) < 4 * result.estimate.stderr


def test_reports_the_information_after_rounding(key):
    atoms, prior = library(0)
    result = masks(key, prior, steps=1, restarts=1)  # far from binary
    found = exact(np.asarray(result.channel.rates(atoms), float), "signal")
    assert abs(result.estimate.value - found) < 4 * result.estimate.stderr
    assert abs(result.relaxed.value - found) > 10 * result.estimate.stderr


def test_gradient_in_logits_and_times(key):
    atoms, prior = library(0)
    rng = np.random.default_rng(0)
    params, way = (
        {"logits": rng.normal(size=(2, 4)), "log_times": rng.normal(size=2)} for _ in "ab"
    )

    def truth(h):
        moved = jax.tree.map(lambda p, w: p + h * w, params, way)
        times = 2 * np.exp(moved["log_times"]) / np.exp(moved["log_times"]).sum()
        return exact((atoms @ expit(moved["logits"]).T + DARK) * times, "signal")

    def slope(key):
        def information(params):
            return bm.mutual_information(key, bm.Micromirrors(2.0, DARK)(params), prior)

        return jax.jvp(information, (params,), (way,))[1]

    slopes = np.asarray(jax.jit(jax.vmap(slope))(jax.random.split(key, 16)))
    assert abs(slopes.mean() - (truth(1e-5) - truth(-1e-5)) / 2e-5) < 4 * slopes.std(ddof=1) / 4


@given(st.integers(0, 10**6), st.floats(1e-6, 1e9), st.booleans())
def test_times_fill_the_exposure(seed, exposure, rounded):
    rng = np.random.default_rng(seed)
    params = {"logits": rng.normal(0, 30, (3, 5)), "log_times": rng.normal(0, 3, 3)}
    channel = bm.Micromirrors(exposure, 1.0, rounded)(params)
    assert channel.dark_current.sum() == pytest.approx(exposure, rel=1e-5)
    shares = np.asarray(channel.phi) / np.asarray(channel.dark_current)[:, None]
    expected = params["logits"] > 0 if rounded else expit(params["logits"])
    np.testing.assert_allclose(shares, expected, atol=1e-6)


def test_units_of_time_do_not_matter(key):
    atoms, prior = library(0)
    seconds = masks(key, prior)
    scaled = bm.Discrete(WEIGHTS, atoms * 2.0**20, LABELS)
    other = masks(key, scaled, exposure=2 / 2**20, dark_rate=DARK * 2**20)
    np.testing.assert_array_equal(other.masks, seconds.masks)
    assert other.estimate.value == pytest.approx(float(seconds.estimate.value), rel=1e-3)


def test_new_values_compile_nothing(key, caplog):
    def both(key, seed, level):
        masks(key, library(seed)[1], exposure=level, dark_rate=level, restarts=4, steps=4 * seed)
        bm.design_binary(key, bm.PoissonChannel(TEMPLATE, level), library(seed)[1], restarts=2)

    other = jax.random.key(1)
    both(key, 1, 1.0)
    with jax.log_compiles():
        both(other, 2, 3.0)
    assert "Compiling" not in caplog.text


def test_an_interrupt_in_any_ascent_is_raised(key, monkeypatch):
    calls = []

    def interrupting(*arguments, advance=api.advance):
        calls.append(arguments)
        if len(calls) == 20:
            signal.raise_signal(signal.SIGINT)
        return advance(*arguments)

    monkeypatch.setattr(api, "advance", interrupting)
    with pytest.raises(KeyboardInterrupt):
        masks(key, library(0)[1], restarts=8)


def test_a_search_that_starts_at_the_ceiling_says_so(key, tmp_path):
    prior = library(0)[1]
    bm.save(tmp_path / "masks", masks(key, prior.replace(atoms=1e9 * prior.atoms), restarts=1))
    assert bm.load(tmp_path / "masks").status == "saturated"
    assert masks(key, prior, restarts=1).status == "finished"


def test_a_search_is_never_worse_than_its_start(key):
    lines = np.kron(np.eye(2), np.ones(20))
    prior, start = bm.Discrete([0.5, 0.5], lines / 20), bm.PoissonChannel(lines, DARK)
    result = bm.design_binary(key, start, prior, restarts=1, steps=1)
    np.testing.assert_array_equal(result.masks, lines)


def test_export_and_save(key, tmp_path):
    result, path = masks(key, library(0)[1]), tmp_path / "masks.csv"
    result.export(path)
    assert path.read_text().startswith("dwell_time,x0,x1,x2,x3\n")
    table = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table, np.column_stack([result.times, result.masks]))
    untimed, before = result.replace(times=None), path.read_text()
    with pytest.raises(FileExistsError):
        untimed.export(path)
    assert path.read_text() == before
    untimed.export(path, overwrite=True)
    np.testing.assert_array_equal(np.loadtxt(path, delimiter=",", skiprows=1), result.masks)
    assert list(tmp_path.iterdir()) == [path]
    bm.save(tmp_path / "design.npz", result)
    jax.tree.map(np.testing.assert_array_equal, bm.load(tmp_path / "design.npz"), result)


@pytest.mark.parametrize(
    "option", [{"exposure": 0}, {"dark_rate": -1}, {"num_masks": 0}, {"restarts": 0}, {"steps": 0}]
)
def test_bad_options(key, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        masks(key, library(0)[1], **option)


def test_bad_problems(key):
    prior = library(0)[1]
    with pytest.raises(ValueError, match="columns"):
        bm.design_binary(key, bm.PoissonChannel(np.ones((2, 3))), prior)
    with pytest.raises(ValueError, match="real"):
        bm.design_binary(key, bm.GaussianChannel(1j * TEMPLATE, 1.0), prior)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(masks)(key, prior)
    with pytest.raises(ValueError, match="logits"):
        bm.design(key, bm.Micromirrors(1.0), prior, params=TEMPLATE)
