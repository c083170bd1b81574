"""Whole online experiments on known signals, in one compiled call."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi import constraints
from bregmi.channels import Channel, check_problem, raise_if_nan
from bregmi.channels.base import MAX_ROWS
from bregmi.core import checks
from bregmi.core.derivatives import no_derivative
from bregmi.core.draws import map_rows
from bregmi.core.numerics import common_precision, compiled
from bregmi.core.padding import with_padded_rows
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.inference.methods import choose_method
from bregmi.inference.posteriors import UNRESOLVED
from bregmi.online.experiment import Experiment, has_gaussian_posterior, target_weights
from bregmi.optimize.optimizers import Optimizer, as_optimizer, check_optimizer
from bregmi.optimize.problem import as_projection, with_phi
from bregmi.optimize.result import DIVERGENCE
from bregmi.priors import Prior


class OnlineSimulation(Pytree):
    """One experiment for each signal; leading axes are those of `x`.

    Attributes:
        phi: (..., rounds × rows, n), the rows that were chosen, in order.
        y: (..., rounds × rows), what they measured.
        mean: (..., rounds, n), the posterior mean after each round.
        class_probs: (..., rounds, num_classes), after each round.
    """

    phi: Array
    y: Array
    mean: Array
    class_probs: Array


def simulate_online(
    key: Array,
    channel: Channel,
    prior: Prior,
    x: ArrayLike,
    *,
    rounds: int = 8,
    target: str | Mapping[str, ArrayLike] = "signal",
    constraint: Any = None,
    optimizer: Optimizer = None,
    steps: int = 200,
    num_samples: int = 128,
    num_atoms: int = 1024,
    restarts: int = 1,
) -> OnlineSimulation:
    """Run an `Experiment` on each of the signals `x` (..., n), with simulated noise.

    `channel` is one round, and the options after `rounds` are those of `Experiment.propose`.
    """
    blank = Experiment(channel, prior, capacity=1)
    rounds = checks.as_count("rounds", rounds, high=MAX_ROWS // len(channel.phi))
    channel = check_problem(channel, prior)
    x = checks.as_array("x", x, real=blank.log.y.dtype.kind != "c")
    checks.check_shape("x", x, (*x.shape[:-1], prior.dimension))
    if channel.nonnegative and not prior.is_signed:
        checks.check_nonnegative("x on a channel of light", x)
    if constraint is None:
        rule = "not be all zero, as its energy is kept"
        checks.require("phi", channel.phi, lambda phi: phi.any(), rule)
    else:
        # Inside the compiled loop a conflict could not be reported.
        met = _is_feasible(as_projection(constraint, channel.nonnegative), channel.phi)
        checks.require("constraint", met, lambda met: met, "be feasible, but its parts conflict")
        constraint = constraints.combine(constraint)
    optimizer = as_optimizer(optimizer)
    check_optimizer(optimizer, channel.phi)
    channel, prior, x = no_derivative((channel, prior, x), "an online simulation has no derivative")
    sizes = {
        "steps": steps,
        "num_samples": num_samples,
        "num_atoms": num_atoms,
        "restarts": restarts,
    }
    options = tuple((name, checks.as_count(name, size, low=0)) for name, size in sizes.items())
    weights = target_weights(blank, target)
    key = checks.as_key(key)

    def of_signals(x: Array) -> tuple[OnlineSimulation, Array]:
        return _simulate(key, channel, prior, x, weights, constraint, optimizer, rounds, options)

    result, resolved = with_padded_rows(of_signals, x)
    checks.require_true(resolved, UNRESOLVED)
    if (phi := checks.concrete(result.phi)) is not None and np.isnan(phi).any():
        # Rows are also NaN in the rounds after a measurement that was.
        designed = ~np.isnan(phi).any(-1)
        raise_if_nan(np.asarray(result.y)[designed], channel)  # type: ignore[arg-type]
        raise ValueError(DIVERGENCE)
    raise_if_nan(result.class_probs, channel)
    return result


@compiled()
def _is_feasible(constraint: Any, phi: Array) -> Array:
    return constraint.is_met(constraint(jnp.ones_like(phi)))


@compiled("rounds", "options")
def _simulate(
    key: Array,
    channel: Channel,
    prior: Prior,
    signals: Array,
    target: dict[str, Array],
    constraint: Any,
    optimizer: Optimizer,
    rounds: int,
    options: tuple[tuple[str, int], ...],
) -> tuple[OnlineSimulation, Array]:
    """The experiments, and whether sampling resolved every posterior of each."""
    sizes = dict(options)
    blank = Experiment(channel, prior, capacity=rounds * len(channel.phi))
    nuisance_key, key = jax.random.split(key)
    if (source := channel.input_noise) is not None:
        source = source.circular() if jnp.iscomplexobj(blank.log.y) else source
        signals += source.sample(nuisance_key, len(signals))[0]
        channel = unchecked_replace(channel, input_noise=None)

    def run(case: tuple[Array, Array]) -> tuple[OnlineSimulation, Array]:
        def one_round(log: Any, key: Array) -> tuple[Any, Any]:
            design_key, noise_key, belief_key = jax.random.split(key, 3)
            experiment = unchecked_replace(blank, log=log)
            phi = experiment.propose(
                design_key, target=target, constraint=constraint, optimizer=optimizer, **sizes
            )
            y = with_phi(channel, phi).measure(noise_key, case[1][None], prior.is_signed)[0]
            experiment = experiment.update(phi, y)
            belief = experiment.posterior(belief_key)
            # A NaN measurement has a cause of its own.
            resolved = belief.diagnostics.get("resolved", True) | jnp.isnan(experiment.log.y).any()
            return experiment.log, (belief.mean, belief.class_probs, resolved)

        keys = jax.random.split(case[0], rounds)
        log, (means, probs, resolved) = jax.lax.scan(one_round, blank.log, keys)
        return OnlineSimulation(log.channel.phi, log.y, means, probs), resolved.all()

    width = _numbers_held(blank, sizes)
    return map_rows(run, (jax.random.split(key, len(signals)), signals), width, None)


def _numbers_held(blank: Experiment, sizes: dict[str, int]) -> int:
    """Roughly how many numbers one signal's experiment holds at once."""
    past, prior = common_precision((blank.log.channel, blank.prior))
    (rows, n), capacity = blank.channel.phi.shape, len(blank.log.y)
    method = choose_method("conditioner", "auto", past, prior, "signal")[0]
    conditioning = method.conditioner(past, prior, "signal").width
    noise = blank.channel.input_noise
    if has_gaussian_posterior(blank.channel, prior):
        pairs = len(prior.weights) * (1 if noise is None else len(noise.weights))
        designing = pairs * (capacity * (capacity + n) + sizes["num_samples"] * rows)
    else:
        designing = sizes["num_atoms"] * (n + sizes["num_samples"] * rows)
    return conditioning + sizes["restarts"] * designing
