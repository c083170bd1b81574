"""The closed-form rule of the Poisson channel, on the rates of finitely many atoms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan
from bregmi.core.numerics import epsilon
from bregmi.estimators.atoms import atom_information
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.result import Estimate, standard_error, unbiased
from bregmi.inference.families import Poisson, floor_rates
from bregmi.priors import Discrete


def poisson_information(
    key: Array, channel: PoissonChannel, prior: Discrete, target: str, plan: Plan
) -> Estimate:
    weights = prior.weights / prior.weights.sum()
    light = prior.atoms @ channel.phi.T
    rates = light + channel.dark_current
    valid = prior.is_valid() & ((rates >= 0) & (rates < jnp.inf)).all()
    rates, gain = _lift_weak_contrast(weights, light, rates)
    labels = prior.given_labels if target == "class" else None
    value, stderr = atom_rule((weights, rates), (key, labels), (plan, prior.num_classes))
    scale = jnp.where(valid, 1 / gain**2, jnp.nan)
    return unbiased(value * scale, stderr * scale)


def _lift_weak_contrast(weights: Array, light: Array, rates: Array) -> tuple[Array, Array]:
    """Rates with their differences amplified by `gain`, where dark current rounds them away.

    Information is quadratic in differences that are small beside both the rate and its noise.
    """
    mean = jax.lax.stop_gradient(weights @ rates)
    offsets = light - jax.lax.stop_gradient(weights @ light)
    scale = jnp.maximum(jnp.minimum(mean, jnp.sqrt(mean)), 1e-30)
    # An empty atom must not hide a weak contrast, nor overflow when it is amplified.
    seen = jnp.where(weights > 0, 1, 1e-10)[:, None]
    contrast = jax.lax.stop_gradient(seen * jnp.abs(offsets) / scale).max()
    least = 4 * epsilon(rates) ** 0.5
    weak = (contrast > 1e-18) & (contrast < least)
    gain = jnp.where(weak, least / contrast, 1)
    # The mean rate keeps its own derivative; only differences from it are amplified.
    lifted = weights @ rates + gain * (offsets - weights @ offsets)
    return jnp.where(weak, lifted, rates), gain


@closed_form
def atom_rule(
    model: tuple[Array, Array], constants: Any, options: tuple[Plan, int]
) -> tuple[Array, Array, Any]:
    """Information and standard error for (weights, rates), (key, labels), (plan, num_classes)."""
    (weights, rates), (key, labels), (plan, num_classes) = model, constants, options
    estimator = LabelInformation(weights, labels, num_classes)
    term = atom_information(key, plan, Poisson, estimator, floor_rates(rates))
    return term.replicates.mean(), standard_error(term.replicates, term.stderr_floor), term.gradient
