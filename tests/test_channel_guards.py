"""What a channel must keep or refuse when its parts are changed."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import bregmi as bm


def test_overridden_rates_keep_their_dark_current_in_negative_light():
    class Dimmed(bm.PoissonChannel):
        def rates(self, x):
            return 0.5 * self.apply(x) + self.dark_current

    form = Dimmed(np.eye(2), 0.3).standard_form(signed=True)
    np.testing.assert_allclose(form.means(np.array([-4.0, 4.0])), [0.3, 2.3], rtol=1e-6)


def test_a_full_well_has_no_derivative(key):
    prior = bm.Discrete([0.5, 0.5], [[1.0], [6.0]])

    def information(well):
        camera = bm.CameraChannel(np.eye(1), 0.1, read_noise=1.0, full_well=well)
        return bm.mutual_information(key, camera, prior)

    with pytest.raises(Exception, match="full_well is a whole number"):
        jax.grad(information)(5.0)


def value_and_slope(key, likelihood):
    prior = bm.Discrete([0.5, 0.5], [[2.0], [5.0]])

    def information(phi):
        return bm.mutual_information(key, bm.LikelihoodChannel(phi, likelihood), prior)

    return jax.jit(jax.value_and_grad(information))(np.ones((1, 1)))


def test_a_support_with_one_moving_end_has_a_value_but_no_slope(key):
    value, slope = value_and_slope(key, lambda means: dist.Pareto(means, 2.0))
    # The lower law passes 5 with probability 0.16, and there the two densities are in proportion.
    overlap = 1.16 * np.log(1.16) - 0.16 * np.log(0.16)
    np.testing.assert_allclose(value, np.log(2) - overlap / 2, rtol=0.1)
    assert np.isnan(slope).all()


def test_gates_that_move_with_the_signal_give_no_plausible_slope(key):
    try:
        _, slope = value_and_slope(key, lambda means: dist.Binomial(2 * means, 0.5))
    except TypeError as error:  # numpyro's sampler may itself refuse gates that are floats
        assert "integer" in str(error)
    else:
        assert np.isnan(slope).all()
