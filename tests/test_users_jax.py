"""bregmi inside users' own JAX: their settings, meshes, keys, batches and derivatives."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import bregmi as bm

KEY = jax.random.key(0)
COUNTER = bm.PoissonChannel([[1.0]])
ATOMS = bm.Discrete([0.5, 0.5], [[1.0], [4.0]])


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["atoms", "gaussians", "topics", "lognormals"])
def test_strict_modes_and_explicit_meshes_change_nothing(prior):
    script = Path(__file__).with_name("users_settings.py")
    result = subprocess.run([sys.executable, script, prior], capture_output=True, text=True)
    assert result.stdout.split() == ["agree"], result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_give_independent_draws(impl):
    prior = bm.Mixture([1.0], [dist.Poisson(30.0)])  # its sampler refuses these keys

    def draw(key):
        return bm.simulate(key, COUNTER, prior, num_samples=400).y[:, 0]

    keys = jnp.stack([jax.random.key(seed, impl=impl) for seed in (0, 1)])
    y = jax.vmap(draw)(keys)
    assert np.array_equal(y[1], draw(jax.random.key_data(keys[1])))
    assert abs(y.mean() - 30) < 4 * (60 / 800) ** 0.5 and abs(np.corrcoef(y)[0, 1]) < 4 / 20


def pair(p):
    return bm.GaussianMixture(jnp.array([p, 1 - p]), [[1.0], [4.0]], [1.0, 1.0])


def noisy(**options):
    return bm.GaussianChannel([[1.0]], 1.0, **options)


@pytest.mark.parametrize(
    "draw",
    [
        lambda p: bm.simulate(KEY, noisy(), ATOMS.replace(weights=jnp.array([p, 1 - p]))).y,
        lambda p: pair(p).sample(KEY, 8)[0],
        lambda p: noisy(input_noise=pair(p)).sample(KEY, [[1.0]]),
        lambda p: bm.posterior(KEY, noisy(), ATOMS, p[None]).sample(KEY, 8),
        lambda p: bm.posterior(KEY, noisy(), pair(p), [2.0]).sample(KEY, 8),
        lambda p: bm.Mixture([1.0], [dist.Bernoulli(p)]).sample(KEY, 8)[0],
    ],
)
def test_draws_refuse_a_slope_that_they_would_miss(draw):
    with pytest.raises(NotImplementedError, match=r"no pathwise|not differentiable"):
        jax.eval_shape(jax.grad(lambda p: draw(p).mean()), 0.5)


def test_draws_keep_their_pathwise_slopes():
    def mean(gain):
        return bm.simulate(KEY, noisy(), ATOMS.replace(atoms=gain * ATOMS.atoms)).y.mean()

    assert_allclose(jax.grad(mean)(1.0), 2.5, atol=4 * 1.5 / 1000**0.5)


def lapack_operands(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("eigh", "svd", "cholesky", "lu", "qr", "triangular_solve"):
            yield equation.invars[0].aval.shape
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from lapack_operands(inner)


@pytest.mark.parametrize("verb", ["simulate", "sample", "lognormal", "orthonormal"])
def test_no_vmap_reaches_a_batched_lapack_call(verb):
    """Two such calls at once can deadlock."""

    def run(scale):
        covs, phi = scale * (np.eye(3) + 1)[None], scale * np.eye(2, 3)
        prior = bm.GaussianMixture([1.0], np.zeros((1, 3)), covs)
        channel = bm.GaussianChannel(phi, covs[0, :2, :2], input_noise=prior)
        if verb == "simulate":
            return bm.simulate(KEY, channel, prior).y.sum()
        if verb == "sample":
            return bm.posterior(KEY, channel, prior, [1.0, 1.0]).sample(KEY, 2).sum()
        if verb == "lognormal":
            return bm.LogNormalMixture([1.0], np.zeros((1, 3)), covs).sample(KEY, 2)[0].sum()
        return bm.constraints.orthonormal()(phi).sum()

    jaxpr = jax.make_jaxpr(jax.vmap(jax.vmap(jax.value_and_grad(run))))(jnp.ones((4, 5)))
    assert {len(shape) for shape in lapack_operands(jaxpr.jaxpr)} == {2}


@pytest.mark.parametrize("phi", [np.eye(2, 3), np.array([[1, 2j, 0.5], [1j, -1, 2]])])
def test_the_orthonormal_projection_has_its_slope(phi):
    check_grads(bm.constraints.orthonormal(), (jnp.asarray(phi),), 1, eps=1e-2)
