"""The Bregman matrix, with property-based tests of Wang et al., Theorems 3 to 5."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import bregmi as bm

KEY = jax.random.key(0)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
MIXES = np.random.default_rng(0).normal(size=(2, 2, 3)) / 2


def positive(*shape):
    return arrays(float, shape, elements=st.floats(0.125, 3.0, width=32))


def entrywise(x):
    """Each entry is strictly convex."""
    return jnp.exp(MIXES @ x) + x @ x


def semidefinite(x):
    return jnp.outer(x, x) + jnp.diag(x * jnp.log(x))


CONES = [(entrywise, "orthant"), (semidefinite, "semidefinite")]


@functools.partial(jax.jit, static_argnums=0)
def divergence(F, x, y):
    return bm.bregman_matrix(F, x, y)


def at_most(a, b, cone):
    """a ⪯ b, up to the rounding of the generators' values."""
    room = 1e-4 * (np.eye(len(b)) if cone == "semidefinite" else 1)
    return bm.precedes(a, b + room, cone=cone)


def test_known_divergences():
    x, y = np.array([3.0, 1.0]), np.array([1.0, 2.0])
    assert_allclose(bm.bregman_matrix(lambda v: v @ v, [3, 1], [1, 2]), 5)
    kl = bm.bregman_matrix(lambda v: v * jnp.log(v), x, y)
    assert_allclose(kl, x * np.log(x / y) - x + y, rtol=1e-5)
    counts = bm.bregman_generator(bm.PoissonChannel([[1, 1]]))
    assert_allclose(bm.bregman_matrix(counts, x, y), [np.log(4 / 3) * x - y / 3], rtol=1e-5)
    noisy = bm.bregman_generator(bm.GaussianChannel([[1, 1]], 0.5))
    assert_allclose(bm.bregman_matrix(noisy, x, y), [[4, -2]], rtol=1e-5)


@pytest.mark.parametrize(("F", "cone"), CONES)
@quick
@given(x=positive(3), z=positive(3), y=positive(3), t=st.floats(0, 1))
def test_theorem_3_non_negative_and_convex(F, cone, x, z, y, t):
    assert at_most(0, divergence(F, x, y), cone)
    chord = t * divergence(F, x, y) + (1 - t) * divergence(F, z, y)
    assert at_most(divergence(F, t * x + (1 - t) * z, y), chord, cone)


@jax.jit
def combined(x, y, scales):
    def wavy(v):
        return jnp.sin(MIXES @ v)

    whole = bm.bregman_matrix(lambda v: scales[0] * entrywise(v) + scales[1] * wavy(v), x, y)
    return whole, scales[0] * divergence(entrywise, x, y) + scales[1] * divergence(wavy, x, y)


@quick
@given(x=positive(3), y=positive(3), scales=positive(2))
def test_theorem_3_linear(x, y, scales):
    assert_allclose(*combined(x, y, scales), atol=1e-4)


@quick
@given(x=positive(3), y=positive(3), phi=positive(2, 3))
def test_the_orderings_that_the_channels_generators_keep(x, y, phi):
    noise = np.array([[1.0, 0.3], [0.3, 0.5]])
    counts = bm.bregman_matrix(bm.bregman_generator(bm.PoissonChannel(phi, 0.1)), x, y)
    assert at_most(0, np.diag(counts @ phi.T), "orthant")
    noisy = bm.bregman_matrix(bm.bregman_generator(bm.GaussianChannel(phi, noise)), x, y)
    assert_allclose(noise @ noisy @ phi.T, np.outer(phi @ (x - y), phi @ (x - y)), atol=1e-3)


def test_orderings_are_partial():
    swap = np.array([[1.0, 2.0], [2.0, 1.0]])
    assert bm.precedes(0, swap) and not bm.precedes(0, swap, cone="semidefinite")
    rank_one = 1e-20 * np.outer([1, -2], [1, -2])
    assert bm.precedes(0, rank_one, cone="semidefinite") and not bm.precedes(0, rank_one)
    assert not bm.precedes([1, 0], [0, 1]) and not bm.precedes([0, 1], [1, 0])
    assert not bm.precedes(0, [[1, 1], [0, 1]], cone="semidefinite")


def test_the_local_metric_gives_nearby_divergences():
    z, step = np.array([0.5, 1.0, 0.2]), 0.02 * np.array([1.0, -2.0, 0.5])
    metric = jax.jit(bm.local_metric, static_argnums=0)(entrywise, z)
    assert_allclose(divergence(entrywise, z, z + step), metric @ step @ step / 2, rtol=0.01)


@pytest.mark.slow
@quick
@given(x=positive(3), y=positive(3))
def test_theorem_4_duality_holds_entry_by_entry(x, y):
    assert_allclose(bm.dual_bregman_matrix(entrywise, x, y), divergence(entrywise, x, y), atol=2e-4)


def test_the_conjugate_of_negative_entropy_is_the_exponential():
    def conjugate(slope):
        return bm.legendre_conjugate(lambda x: (x * jnp.log(x) - x).sum(), slope)

    slope = np.array([-6.0, 0.0, 4.0])
    value, gradient = jax.value_and_grad(conjugate)(slope)
    assert_allclose(value, np.exp(slope).sum(), rtol=1e-5)
    assert_allclose(gradient, np.exp(slope), rtol=1e-3)


@functools.partial(jax.jit, static_argnums=0)
def risks(F, x, observed, guesses, weights):
    mean, guess = bm.conditional_mean(x, observed, weights=weights), guesses[observed]
    return [
        bm.bregman_risk(F, *pair, weights=weights)
        for pair in ((x, guess), (x, mean), (mean, guess))
    ]


@pytest.mark.parametrize(("F", "cone"), CONES)
@quick
@given(
    x=positive(6, 3),
    observed=arrays(int, 6, elements=st.integers(0, 2)),
    guesses=positive(3, 3),
    weights=positive(6),
)
def test_theorem_5_the_conditional_mean_is_best(F, cone, x, observed, guesses, weights):
    of_guess, of_mean, between = risks(F, x, observed, guesses, weights / weights.sum())
    assert_allclose(of_guess, of_mean + between, atol=1e-4)
    assert at_most(of_mean, of_guess, cone)


@pytest.mark.parametrize("count", [16400, 20000])
def test_the_risk_of_a_large_batch_is_right(count):
    x, y = np.random.default_rng(0).uniform(size=(2, count, 3))
    at_x, at_y = (np.exp(np.einsum("ijn,kn->kij", MIXES, v)) for v in (x, y))
    expected = at_x - at_y * (1 + np.einsum("ijn,kn->kij", MIXES, x - y))
    expected += ((x - y) ** 2).sum(1)[:, None, None]
    with jax.enable_x64(True):
        risk = bm.bregman_risk(entrywise, x, y)
        assert_allclose(risk, expected.mean(0))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, lambda x, g: x * np.exp(-g)),
        (
            {"generator": lambda x: jnp.diag(x * jnp.log(x)), "weight": np.eye(3)},
            lambda x, g: x * np.exp(-g),
        ),
        ({"generator": lambda x: x**2 / 2, "weight": [1, 2, 4]}, lambda x, g: x - g / [1, 2, 4]),
    ],
)
def test_mirror_steps(options, expected):
    x, gradient = jnp.array([2.0, 0.01, 1.0]), np.array([6.0, -2.0, 0.0])
    optimizer = bm.mirror_descent(optax.constant_schedule(0.5), **options)
    updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(x), x)
    assert_allclose(x + updates, expected(np.asarray(x), gradient / 2), rtol=1e-4)


def test_mirror_descent_designs_the_constrained_optimum():
    gains = np.array([3.0, 2.0, 1.0])
    prior = bm.GaussianMixture([1.0], np.zeros((1, 3)), [np.outer(gains, gains)])
    channel = bm.GaussianChannel(np.full((1, 3), 3**-0.5), 1.0)
    result = bm.design(KEY, channel, prior, optimizer=bm.mirror_descent(0.5))
    assert_allclose(result.channel.phi[0], gains / np.linalg.norm(gains), atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bm.bregman_matrix(jnp.exp, [1, 2], [1]), "y must have shape"),
        (lambda: bm.bregman_matrix(jnp.log, -1, 1), "F must be defined"),
        (lambda: bm.precedes(0, np.ones((2, 3)), cone="semidefinite"), "square"),
        (lambda: bm.precedes(1, np.eye(2)), "a must have the shape of b"),
        (lambda: bm.legendre_conjugate(jnp.exp, -1.0), "slope among its gradients"),
        (lambda: bm.bregman_generator(bm.GaussianChannel([[1]], 0.0)), "invertible"),
        (lambda: bm.bregman_risk(jnp.exp, [1, 2], 1, weights=[1, 1]), "sum to 1"),
        (lambda: bm.mirror_descent(-1.0), "learning_rate"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
