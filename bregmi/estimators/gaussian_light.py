"""Information under a Gaussian mixture and photon noise, by the cheaper rule that is accurate.

That is the Gaussian rule of `bright.py` while its error is a small share of the value, and else
the expectation propagation of `propagation.py`. Where that is in doubt too, the draws of a fixed
key give the verdict, so that it does not depend on the caller's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.rates import Light, push_light, rounding_error
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan
from bregmi.core.factor import factorize
from bregmi.core.numerics import in_whole_batch, select
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import pilot_key
from bregmi.estimators.bright import bright_information, gaussian_error
from bregmi.estimators.labels import LabelInformation, Term
from bregmi.estimators.propagation import propagated_information
from bregmi.estimators.result import Estimate, standard_error
from bregmi.priors import GaussianMixture

# The Gaussian rule serves while its estimated error is under this share of the value. Against
# quadrature, its gradient was within 2% for the signal and 4% for the class at these limits.
# The class needs the tighter one, as skew moves the boundaries between classes to first order.
_MOST_SIGNAL_ERROR, _MOST_CLASS_ERROR = 0.01, 0.004
# The same for expectation propagation, whose estimate sees only pairs of rows. Fitted priors
# stayed under half of this; 24 copies of one heavily clipped row were 8% off just above it.
_MOST_PROPAGATION_ERROR = 0.01
_NEGLIGIBLE = 1e-4  # nats, below which no relative accuracy is asked
_CLEARLY_GOOD = 0.6  # a share of the limit at which no other key would fail


class _Options(NamedTuple):
    plan: Plan
    signal: bool
    num_classes: int


class _Result(NamedTuple):
    term: Term
    error: Array  # in nats
    doubt: Array  # the error over its limit


def gaussian_light_information(
    key: Array, channel: Channel, prior: GaussianMixture, target: str, plan: Plan
) -> Estimate:
    light, valid = push_light(channel, prior, one_sided=True)
    signal = target == "signal"
    constants = key, None if signal else prior.given_labels, valid
    value, estimate = _rule(light, constants, _Options(plan, signal, prior.num_classes))
    return unchecked_replace(estimate, value=value)


@closed_form
def _rule(light: Light, constants: Any, options: _Options) -> tuple[Array, Estimate, Light]:
    (key, labels, valid), (plan, signal, num_classes) = constants, options
    estimator = LabelInformation(light.weights, labels, num_classes)
    rounding = rounding_error(light)
    valid &= jnp.isfinite(factorize(light.covs).root).all()

    def with_doubt(term: Term, error: Array, limit: float, most: float = jnp.inf) -> _Result:
        allowed = limit * jnp.minimum(term.replicates.mean(), most) + _NEGLIGIBLE
        return _Result(term, error, jnp.nan_to_num(jnp.abs(error / allowed), nan=jnp.inf))

    term = bright_information(key, plan, light, estimator, signal)
    # The slope in brightness is at most half a nat for each row, however large the value is.
    error, most = gaussian_error(light, signal), light.means.shape[1] / 2
    limit = _MOST_SIGNAL_ERROR if signal else _MOST_CLASS_ERROR
    bright = with_doubt(term, error + rounding, limit, most)
    is_done = (bright.doubt <= 1) | ~valid

    def attempt(state: tuple[Array, Array, _Result]) -> tuple[Array, Array, _Result]:
        number, is_done, best = state
        chosen = jax.lax.select(number == 0, key, pilot_key())
        term, error = propagated_information(chosen, plan, light, estimator, signal)
        found = with_doubt(term, error + rounding, _MOST_PROPAGATION_ERROR)
        # The caller's own draws stand, unless they alone are in doubt.
        stands = (number > 0) & ((best.doubt <= 1) | (found.doubt > 1))
        found = select(stands, best._replace(doubt=found.doubt), found)
        return number + 1, is_done | (found.doubt <= _CLEARLY_GOOD), select(is_done, best, found)

    def is_open(state: tuple[Array, Array, _Result]) -> Array:
        return (state[0] < 2) & ~in_whole_batch(state[1])

    term, error, doubt = jax.lax.while_loop(is_open, attempt, (jnp.int32(0), is_done, bright))[2]
    value = jnp.maximum(term.replicates.mean(), 0) * jnp.where(valid, 1, jnp.nan)
    stderr, serves = standard_error(term.replicates, term.stderr_floor), (doubt <= 1) | ~valid
    lower = jnp.maximum(value - error, 0)
    estimate = Estimate(value, stderr, lower, value + error, is_resolved=serves)
    usable = jnp.where(serves & ~jnp.isnan(value), 1, jnp.nan)
    return value, estimate, jax.tree.map(lambda leaf: leaf * usable, term.gradient)
