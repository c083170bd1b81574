"""`Prior.map`, with a matrix or a function."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import bregmi as bm

KEY = jax.random.key(0)
H = np.array([[1.0, 0.5], [0, 2], [1, 1]], np.float32)
LOGNORMAL = bm.LogNormalMixture([0.3, 0.7], [[0, 1], [1, 0]], [0.2, 0.1], [1, 0])
NORMALS = bm.Mixture([1], [dist.Normal(jnp.zeros(2), jnp.array([1.0, 2])).to_event(1)])


@pytest.mark.parametrize("prior", [LOGNORMAL, NORMALS, bm.Discrete([0.5, 0.5], [[1, 2], [3, 1]])])
def test_draws_are_mapped_and_keep_their_classes(prior):
    x, labels = prior.sample(KEY, 8)
    mapped, classes = prior.map(H).map(jnp.tanh).sample(KEY, 8)
    assert_allclose(mapped, np.tanh(x @ H.T), atol=1e-5)
    np.testing.assert_array_equal(classes, labels)


def test_closed_forms_are_kept():
    assert type(bm.Discrete([1], [[1, 2]]).map(jnp.sin)) is bm.Discrete
    assert type(LOGNORMAL.logarithm.map(H)) is bm.GaussianMixture
    result = bm.estimate(KEY, bm.GaussianChannel(np.eye(3), 1), NORMALS.map(H))
    assert result.method == "exact"
    assert_allclose(result.value, np.linalg.slogdet(np.eye(3) + H * [1, 4] @ H.T)[1] / 2, 1e-5)


@pytest.mark.slow
def test_a_function_is_differentiable_in_what_it_reads():
    # log X is Gaussian, so the information is that of two Gaussian channels.
    prior, channel = bm.LogNormalMixture([1], [[0, 1]], [[1, 0.25]]), bm.GaussianChannel(H, 1)
    covariance = H * [1, 0.25] @ H.T

    def information(gain):
        logs = prior.map(lambda x: gain * jnp.log(x))
        return bm.mutual_information(KEY, channel, logs, num_samples=16384)

    value, slope = jax.value_and_grad(information)(1.0)
    assert_allclose(value, np.linalg.slogdet(np.eye(3) + covariance)[1] / 2, rtol=0.02)
    assert_allclose(slope, np.trace(np.linalg.solve(np.eye(3) + covariance, covariance)), 0.05)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [(H.T, "matrix must have shape"), (jnp.sum, "real vector"), (1j * H, "complex")],
)
def test_bad_maps_name_the_cause(mapping, message):
    with pytest.raises(ValueError, match=message):
        LOGNORMAL.map(mapping)
