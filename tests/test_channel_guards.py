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


def shifted(law, loc, scale=1.0):
    return dist.TransformedDistribution(law, dist.transforms.AffineTransform(loc, scale))


def mixed(means):
    laws = [shifted(dist.Exponential(1.0), means)] * 2
    return dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), laws)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda means: shifted(dist.Exponential(1.0), means),
        lambda means: shifted(dist.Exponential(1.0), -means, -1.0),
        mixed,
    ],
    ids=["shifted", "mirrored", "mixed"],
)
def test_a_support_is_pushed_through_its_transforms(key, likelihood):
    value, slope = value_and_slope(key, likelihood)
    tail = np.exp(-3)  # of the lower law, past the start of the upper one
    overlap = (1 + tail) * np.log1p(tail) - tail * np.log(tail)
    np.testing.assert_allclose(value, np.log(2) - overlap / 2, atol=0.025)
    assert np.isnan(slope).all()


def test_a_scale_that_leaves_the_support_in_place_keeps_its_slope(key):
    found = value_and_slope(key, lambda means: shifted(dist.Exponential(1.0), 0.0, means + 3))
    expected = value_and_slope(key, lambda means: dist.Exponential(1 / (means + 3)))
    np.testing.assert_allclose(found[0], expected[0], rtol=0.25)
    np.testing.assert_allclose(found[1], expected[1], rtol=0.25)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda means: dist.Binomial(2 * means, 0.5),
        lambda means: dist.BetaBinomial(1.0, 2.0, 2 * means),
        lambda means: dist.DiscreteUniform(0, 2 * means),
        lambda means: shifted(dist.Poisson(1.0), means),
    ],
    ids=["binomial", "beta-binomial", "uniform", "shifted"],
)
def test_counts_whose_values_move_with_the_signal_are_refused(key, likelihood):
    channel = bm.LikelihoodChannel(np.ones((1, 1)), likelihood)
    for call in (
        lambda: value_and_slope(key, likelihood),
        lambda: channel.sample(key, [2.0]),
        lambda: bm.posterior(key, channel, bm.LogNormalMixture([1], [[0]], [1]), [1.0]),
    ):
        with pytest.raises(ValueError, match="total_count"):
            call()


def test_fixed_gates_may_be_a_float(key):
    whole, real = (
        bm.LikelihoodChannel(np.eye(1), lambda m, n=n: dist.Binomial(n, m)).sample(key, [0.5])
        for n in (20, 20.0)
    )
    assert whole == real


def test_rounded_ends_are_held_fixed(key):
    value, slope = value_and_slope(key, lambda m: dist.DiscreteUniform(0, (2 * m).astype(int)))
    shared = np.array([1 / 5, 1 / 11])  # the probabilities of each count from 0 to 4
    doubt = -2.5 * (shared * np.log(shared / shared.sum())).sum()
    np.testing.assert_allclose(value, np.log(2) - doubt, atol=0.02)
    assert slope == 0
