"""Bad input is named when it is concrete, and gives NaN under jit."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bregmi as bm

KEY = jax.random.key(0)
ATOMS = bm.Discrete([0.5, 0.5], [[1, 2], [3, 1]])
COUNTS = bm.PoissonChannel([[1, 2]])
GAUSSIAN = bm.GaussianMixture([1], [[0, 0]], [1])
INDEFINITE = [[1, 2], [2, 1]]

MISTAKES = [
    ("phi", lambda: bm.PoissonChannel([1, 2])),
    ("phi", lambda: bm.PoissonChannel([[1, -2]])),
    ("phi", lambda: bm.PoissonChannel([[1, np.nan]])),
    ("phi", lambda: bm.PoissonChannel([[1, 2], [3]])),
    ("phi", lambda: bm.PoissonChannel([[1j]])),
    ("phi", lambda: bm.PoissonChannel(np.ones((5000, 1)))),
    ("phi", lambda: bm.GaussianChannel(np.ones((0, 2)), 1)),
    ("phi", lambda: bm.estimate(KEY, bm.PoissonChannel([[1]]), ATOMS)),
    ("phi", lambda: jax.grad(lambda p: bm.PoissonChannel(p).phi.sum())(-jnp.ones((1, 1)))),
    ("dark_current", lambda: bm.PoissonChannel([[1]], -1)),
    ("dark_current", lambda: bm.PoissonChannel([[1]], [1, 2])),
    ("noise_cov", lambda: bm.GaussianChannel(np.eye(2), -1)),
    ("noise_cov", lambda: bm.GaussianChannel(np.eye(2), INDEFINITE)),
    ("noise_cov", lambda: bm.GaussianChannel(np.eye(2), np.eye(3))),
    ("noise_mean", lambda: bm.GaussianChannel(np.eye(2), 1, [1, 2, 3])),
    ("input_noise", lambda: bm.GaussianChannel(np.eye(3), 1, 0, GAUSSIAN)),
    ("input_noise", lambda: bm.estimate(KEY, COUNTS, ATOMS, target="nuisance")),
    ("weights", lambda: bm.Discrete([0.5, 0.6], [[1], [2]])),
    ("weights", lambda: bm.Discrete([1.5, -0.5], [[1], [2]])),
    ("atoms", lambda: bm.Discrete([1], [[1], [2]])),
    ("atoms", lambda: bm.Discrete([1], [[1e300]])),
    ("atoms", lambda: bm.estimate(KEY, COUNTS, bm.Discrete([1], [[-1, 0]]))),
    ("labels", lambda: bm.Discrete([1], [[1]], [-1])),
    ("labels", lambda: bm.Discrete([1], [[1]], [0.5])),
    ("num_classes", lambda: jax.jit(lambda c: bm.Discrete([1], [[1]], c))(np.zeros(1, int))),
    ("covs", lambda: bm.GaussianMixture([1], [[0, 0]], [INDEFINITE])),
    ("covs", lambda: bm.GaussianMixture([1], [[0, 0]], [[[1, 0.5], [0, 1]]])),
    ("covs", lambda: bm.GaussianMixture([1], [[0, 0]], [[1, -1]])),
    ("means", lambda: bm.GaussianMixture([1], [[0, np.inf]], [1])),
    ("X", lambda: bm.GaussianMixture.fit(KEY, [[1, np.nan]])),
    ("y", lambda: bm.GaussianMixture.fit(KEY, [[1], [2]], [0, np.nan])),
    ("key", lambda: bm.estimate(0, COUNTS, ATOMS)),
    ("target", lambda: bm.estimate(KEY, COUNTS, ATOMS, target="label")),
    ("method", lambda: bm.estimate(KEY, COUNTS, ATOMS, method="magic")),
    ("num_samples", lambda: bm.estimate(KEY, COUNTS, ATOMS, num_samples=0)),
    ("num_samples", lambda: bm.estimate(KEY, COUNTS, ATOMS, num_samples=10**12)),
    ("GaussianMixture", lambda: bm.estimate(KEY, COUNTS, GAUSSIAN.circular())),
    ("negative", lambda: bm.posterior(KEY, COUNTS, ATOMS, [-1])),
    ("fractional", lambda: bm.posterior(KEY, COUNTS, ATOMS, [0.5])),
    ("y must have shape", lambda: bm.posterior(KEY, COUNTS, ATOMS, [1, 2])),
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_the_argument_is_named(name, mistake):
    with pytest.raises(ValueError, match=name):
        mistake()


def poisson(phi, weights, atoms, dark):
    return bm.mutual_information(KEY, bm.PoissonChannel(phi, dark), bm.Discrete(weights, atoms))


def gaussian(phi, weights, cov, noise):
    prior = bm.GaussianMixture(weights, np.eye(2), jnp.stack([cov, cov]))
    return bm.mutual_information(KEY, bm.GaussianChannel(phi, noise), prior)


@pytest.mark.slow
@pytest.mark.parametrize("function", [poisson, gaussian])
def test_an_invalid_model_is_nan_under_jit(function):
    run = jax.jit(jax.value_and_grad(function))
    good = [np.eye(2), np.array([0.5, 0.5]), np.eye(2), 10.0]
    assert all(np.isfinite(part).all() for part in run(*good))
    bad_matrix = np.array(INDEFINITE, float) * (-20 if function is poisson else 1)
    for index, value in [
        (0, np.array([[1, np.nan], [0, 1]])),
        (1, np.array([1.5, -0.5])),
        (1, np.array([0.5, 0.9])),
        (2, bad_matrix),
        (3, -0.1),
    ]:
        arguments = [*good[:index], value, *good[index + 1 :]]
        assert all(np.isnan(part).all() for part in run(*arguments))


def test_objects_are_immutable_and_own_their_data():
    phi = np.ones((1, 2), np.float32)
    channel = bm.PoissonChannel(phi)
    phi[:] = 5
    assert channel.phi.max() == 1
    with pytest.raises(AttributeError):
        channel.phi = phi


def test_import_is_light_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import bregmi
assert not {"sklearn", "pandas", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_first_import_may_happen_inside_jit():
    script = """
import jax
@jax.jit
def flat(phi):
    import bregmi
    return bregmi.constraints.unit_rows()(phi)
assert flat(jax.numpy.ones((1, 4))).sum() == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_shapes_are_checked_with_chex_switched_off():
    chex.disable_asserts()
    try:
        with pytest.raises(ValueError, match="atoms must have shape"):
            bm.Discrete([0.5, 0.5], np.ones((3, 2)))
    finally:
        chex.enable_asserts()


@pytest.mark.parametrize(
    "kind", [bm.Discrete, bm.GaussianMixture, bm.LogNormalMixture, bm.GammaTopics]
)
@pytest.mark.parametrize("dtype", [float, object])
def test_a_continuous_y_is_not_taken_for_classes(key, kind, dtype):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="continuous"):
        kind.fit(key, 1 + rng.poisson(3, (20, 3)), rng.normal(size=20).astype(dtype))
