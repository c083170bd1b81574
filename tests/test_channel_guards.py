"""What a channel must keep or refuse when its parts are changed."""

import jax
import numpy as np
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
