"""Designs on every kind of channel, and on information that sampling cannot resolve."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest

import bregmi as bm

KEY = jax.random.key(0)
# The atoms differ only in the first feature, and the second only adds shot noise.
ATOMS = bm.Discrete([0.5, 0.5], [[0.5, 3], [4, 3]])
QUICK = {"steps": 60, "num_samples": 128}


@pytest.mark.slow
def test_a_camera_keeps_its_filter_nonnegative():
    result = bm.design(KEY, bm.CameraChannel([[0.6, 0.8]], 0.1, read_noise=1), ATOMS, **QUICK)
    np.testing.assert_allclose(result.channel.phi, [[1, 0]], atol=0.02)
    assert result.channel.phi.min() >= 0 and result.estimate.num_samples == 16 * 128


def turned(params):
    def phi(x):
        return jnp.array([jnp.cos(params["angle"]) * x[0] + jnp.sin(params["angle"]) * x[1]])

    return bm.LikelihoodChannel(phi, lambda means: dist.Normal(means, 2 + params["blur"] ** 2))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_functions_may_close_over_the_parameters(transform):
    def run(params):
        return bm.design(KEY, turned, ATOMS, params=params, steps=150, num_samples=128).completed()

    with jax.checking_leaks():
        result = transform(run)({"angle": 0.8, "blur": 0.8})
    assert abs(result.params["angle"]) < 0.1 and abs(result.params["blur"]) < 0.1
    assert "phi is a function" in repr(result) and "Tracer" not in repr(result.channel)
    y = result.channel.sample(KEY, np.tile([5.0, 0.0], (4000, 1)))
    np.testing.assert_allclose([y.mean(), y.std()], [5, 2], atol=0.15)


@pytest.mark.slow
def test_a_binary_search_serves_a_likelihood():
    channel = bm.LikelihoodChannel([[0, 1]], lambda means: dist.Poisson(means + 0.1))
    result = bm.design_binary(KEY, channel, ATOMS, restarts=1, steps=20, num_samples=128)
    np.testing.assert_array_equal(result.masks, [[1, 0]])
    assert result.channel.likelihood is channel.likelihood


@pytest.mark.parametrize(
    ("search", "message"), [(bm.design, "params="), (bm.design_binary, "needs a matrix phi")]
)
def test_a_function_is_not_a_start(search, message):
    with pytest.raises(ValueError, match=message):
        search(KEY, bm.PoissonChannel(lambda x: x**2), ATOMS)


SPECTRA = bm.LogNormalMixture([1], np.zeros((1, 3)), [1.0])


def lit(params):
    return bm.PoissonChannel(jnp.exp(params) * jnp.eye(3), 0.1)


@pytest.mark.slow
def test_an_ascent_stops_where_it_is_unresolved():
    options = {"method": "prior_draws", "optimizer": optax.sgd(1.0), "num_samples": 256}
    result = bm.design(KEY, lit, SPECTRA, params=-1.0, **options)
    assert result.status == "unresolved" and "method='lower_bound'" in result.message
    assert 1 < len(result.history) < 20 and np.isfinite(result.history[:-1]).all()
    assert np.isnan(result.history[-1]) and "not resolved" in repr(result)
    assert result.estimate.num_samples == 256  # one trial
    with pytest.raises(ValueError, match="unresolved"):
        result.completed()
    assert bm.design(KEY, lit, SPECTRA, params=9.0, steps=0, **options).status == "unresolved"
    dim = bm.design(KEY, lit, SPECTRA, params=-3.0, steps=1, **options)
    assert dim.status == "finished" and dim.estimate.resolved
    assert dim.estimate.is_resolved.dtype == bool and dim.estimate.num_samples == 16 * 256


@pytest.mark.slow
def test_each_design_of_a_batch_has_its_own_verdict():
    def run(start):
        options = {"method": "prior_draws", "steps": 3, "num_samples": 128}
        return bm.design(KEY, lit, SPECTRA, params=start, **options).completed()

    batch = jax.vmap(run)(jnp.array([-2.0, 9.0]))
    assert batch.status == "unresolved" and batch.estimate.resolved.tolist() == [True, False]
    assert np.isnan(batch.channel.phi).all((1, 2)).tolist() == [False, True]
    assert batch.params[0] > -2 and batch.params[1] == 9


@pytest.mark.slow
def test_a_lower_bound_ascends_until_its_ceiling():
    options = {"method": "lower_bound", "steps": 10, "num_samples": 64}
    result = bm.design(KEY, lit, SPECTRA, params=1.0, **options)
    assert result.status == "finished" and result.params > 1
    assert result.estimate.lower == result.estimate.value and result.estimate.upper == np.inf
    assert bm.design(KEY, lit, SPECTRA, params=11.0, **options).status == "saturated"
