"""Information as a layer: JAX's transforms, traced labels, and parameters upstream of Φ."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bregmi as bm

KEY = jax.random.key(0)
PHI = jnp.array([[0.9, 0.2, 0.4], [0.1, 0.7, 0.5]])
ATOMS = np.array([[1.0, 0.2, 2.0], [0.1, 2.5, 0.3], [2.0, 1.0, 0.0], [0.5, 0.5, 3.0]])
WEIGHTS, LABELS = np.full(4, 0.25), np.array([0, 1, 0, 1])


def counts(phi):
    prior = bm.Discrete(WEIGHTS, ATOMS, LABELS)
    return bm.mutual_information(KEY, bm.PoissonChannel(phi, 0.1), prior, num_samples=64)


def mixture(phi):
    prior = bm.GaussianMixture(WEIGHTS, ATOMS, np.full(4, 0.5), LABELS)
    channel = bm.GaussianChannel(phi, 0.5)
    return bm.mutual_information(KEY, channel, prior, target="class", num_samples=64)


def scanned(function):
    return lambda phi: jax.lax.scan(lambda total, p: (total + function(p), None), 0.0, phi[None])[0]


WRAPPERS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "vmap": lambda function: lambda phi: jax.vmap(function)(jnp.stack([phi, 2 * phi]))[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("function", [counts, mixture])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_both_modes_give_the_same_gradient_under_each_transform(function, wrapper):
    wrapped = WRAPPERS[wrapper](function)
    expected = jax.grad(function)(PHI)
    assert np.abs(expected).min() > 1e-4
    assert_allclose(jax.grad(wrapped)(PHI), expected, atol=1e-5)
    assert_allclose(jax.jacfwd(wrapped)(PHI), expected, atol=1e-5)


@pytest.mark.parametrize("function", [counts, mixture])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.grad])
def test_second_derivatives_are_refused(function, wrapper, outer, inner):
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(outer(inner(WRAPPERS[wrapper](function))), PHI)


def test_a_batch_with_traced_labels_compiles_once():
    @jax.jit
    @jax.grad
    @chex.assert_max_traces(n=1)
    def slope(weights, batch, labels):
        prior = bm.Discrete(WEIGHTS, jnp.tanh(batch @ weights.T), labels, num_classes=3)
        return bm.mutual_information(KEY, bm.GaussianChannel(np.eye(2), 0.1), prior, target="class")

    assert np.abs(slope(PHI, ATOMS, LABELS)).max() > 0.01
    assert np.abs(slope(PHI, ATOMS / 2, np.array([2, 0, 0, 1]))).max() > 0.01
    assert np.isnan(slope(PHI, ATOMS, np.array([3, 0, 0, 1]))).all()


def test_design_tunes_the_centre_of_a_filter():
    bands = np.linspace(0, 1, 40)
    spectra = np.stack([np.ones(40), 1 + 2 * np.exp(-(((bands - 0.62) / 0.08) ** 2))])

    def build(params):
        return bm.PoissonChannel(jnp.exp(-(((bands - params["centre"]) / 0.1) ** 2))[None] / 4)

    result = bm.design(KEY, build, bm.Discrete([0.5, 0.5], spectra), params={"centre": 0.45})
    assert_allclose(result.params["centre"], 0.62, atol=0.01)


@pytest.mark.parametrize("circular", [False, True])
def test_a_mapped_prior_is_the_same_as_a_longer_matrix(circular):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(3, 3)) + (1j * rng.normal(size=(3, 3)) if circular else 0)
    prior = bm.GaussianMixture([1.0], np.ones((1, 3)), [[0.5, 1.0, 2.0]])
    nuisance = bm.GaussianMixture([1.0], np.zeros((1, 3)), [0.7])
    channel = bm.GaussianChannel(PHI, 0.2, input_noise=nuisance)

    def exact(h):
        noise = 0.7 * PHI @ PHI.T + 0.2 * jnp.eye(2)
        signal = (PHI @ h * prior.covs) @ (PHI @ h).conj().T
        ratio = jnp.linalg.det(noise + signal).real / jnp.linalg.det(noise)
        return jnp.log(ratio) * (1 if circular else 0.5)

    actual = jax.value_and_grad(lambda h: bm.mutual_information(KEY, channel, prior.map(h)))(matrix)
    chex.assert_trees_all_close(actual, jax.jit(jax.value_and_grad(exact))(matrix), atol=1e-4)
