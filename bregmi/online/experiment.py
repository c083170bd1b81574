"""`Experiment`: propose rows, measure, update."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi import constraints
from bregmi.channels import Channel, PoissonChannel
from bregmi.channels.base import MAX_ROWS
from bregmi.conditioners.push import has_gaussian_output
from bregmi.core import checks
from bregmi.core.numerics import common_dtype, common_precision, compiled
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.inference import Posterior, posterior
from bregmi.inference.methods import choose_method
from bregmi.online.gaussian import NextInformation
from bregmi.online.log import Log, append, check_log, empty_log, used_rows
from bregmi.optimize import design
from bregmi.optimize.optimizers import Optimizer
from bregmi.optimize.problem import as_target
from bregmi.priors import Discrete, GaussianMixture, Prior


class Experiment(Pytree):
    """Measurements of one signal, taken in rounds. `update` returns a new experiment.

    Args:
        channel: one round of the instrument. Its Φ gives only the default number of rows and their
            energy. Any input noise is one draw, shared by all rounds.
        capacity: rows to make room for. It doubles when they are used up, which compiles again;
            under `jit` it cannot, and results past it are NaN.
        log: the measurements of another experiment, to go on from.
    """

    channel: Channel
    prior: Prior
    log: Log

    def __init__(
        self, channel: Channel, prior: Prior, *, capacity: int = 32, log: Log | None = None
    ) -> None:
        choose_method("conditioner", "auto", channel, prior, "signal")
        if _input_noise(channel) is not None and not has_gaussian_output(channel, prior):
            raise ValueError("online design with input_noise needs a GaussianMixture or Discrete")
        if log is None:
            capacity = checks.as_count("capacity", capacity, high=MAX_ROWS)
            log = empty_log(channel, common_dtype(channel, prior), capacity)
        elif not isinstance(log, Log) or type(log.channel) is not type(channel):
            raise ValueError("log must come from an experiment on the same kind of channel")
        else:
            checks.check_shape("the rows in log", log.channel.phi, (None, prior.dimension))
            check_log(log)
        self._set(channel=channel, prior=prior, log=log)

    @property
    def phi(self) -> np.ndarray:
        """The rows used so far, (count, n). Under `jit`, read `log` instead."""
        return np.asarray(self.log.channel.phi)[: int(self.log.count)]

    @property
    def y(self) -> np.ndarray:
        """The measurements so far, (count,)."""
        return np.asarray(self.log.y)[: int(self.log.count)]

    def posterior(self, key: Array, *, target: str = "signal", method: str = "auto") -> Posterior:
        """The posterior given every measurement so far, as `bregmi.posterior` gives it."""
        return posterior(key, _past(self), self.prior, self.log.y, target=target, method=method)

    def propose(
        self,
        key: Array,
        *,
        rows: int | None = None,
        target: str | Mapping[str, ArrayLike] = "signal",
        constraint: Any = None,
        optimizer: Optimizer = None,
        steps: int = 200,
        num_samples: int = 128,
        num_atoms: int = 1024,
        restarts: int = 1,
    ) -> Array:
        """The next rows, (rows, n), with the most information given the measurements so far.

        Args:
            rows: how many to design together; by default, as many as `channel` has.
            target: "signal", "class" or "nuisance", or weights for them.
            constraint: on these rows, as in `design`. By default they have as much energy, on
                average, as the rows of `channel`.
            num_atoms: posterior draws to design on, unless the posterior is a Gaussian mixture
                or has no more atoms than this.
            optimizer, steps, num_samples, restarts: as in `design`.
        """
        rows = len(self.channel.phi) if rows is None else rows
        sizes = (
            checks.as_count("rows", rows, high=MAX_ROWS),
            checks.as_count("num_atoms", num_atoms, low=2, high=2**20),
            checks.as_count("num_samples", num_samples, high=2**23),
        )
        weights = target_weights(self, target)
        key, start, prior, objective = _next_problem(checks.as_key(key), self, weights, *sizes)
        if constraint is not None:
            start = _off_the_corner(key, start, constraints.combine(constraint))
        result = design(
            key,
            start,
            prior,
            target=objective,
            constraint=constraint,
            optimizer=optimizer,
            steps=steps,
            num_samples=num_samples,
            restarts=restarts,
            progress=False,
        )
        return result.completed().channel.phi

    def update(self, phi: ArrayLike, y: ArrayLike, **noise: ArrayLike) -> "Experiment":
        """The experiment after the rows `phi` gave the measurements `y`.

        Args:
            phi: (rows, n) or (n,): what the instrument really used, proposed or not.
            y: one measurement for each row.
            noise: `dark_current`, `noise_cov` or `noise_mean`, if this round had its own.
        """
        if unknown := noise.keys() - (vars(self.channel).keys() - {"input_noise"}):
            raise ValueError(f"{min(unknown)} is not a noise setting of one round of this channel")
        phi, y = checks.as_array("phi", phi), checks.as_array("y", y)
        checks.check_shape("phi", phi, (None, self.prior.dimension), (self.prior.dimension,))
        used = self.channel.replace(phi=jnp.atleast_2d(phi), **noise)
        checks.check_shape("y", y, (len(used.phi),), *([()] if len(used.phi) == 1 else []))
        y, log = used.as_measurements(jnp.atleast_1d(y)), self.log
        if common_dtype(used, y).kind == "c" and (
            log.y.dtype.kind != "c" or used.phi.dtype.kind == "c" != log.channel.phi.dtype.kind
        ):
            raise ValueError("this round is complex, but the experiment's channel is real")
        if isinstance(used, PoissonChannel) and not checks.is_traced((used, y)):
            lit = np.any(np.asarray(used.phi), 1) | (np.asarray(used.dark_current) > 0)
            checks.require("y", y, lambda y: lit | (y == 0), "be 0 where row and dark current are")
        return unchecked_replace(self, log=append(_with_room(log, len(y)), used, y))

    def __repr__(self) -> str:
        if np.shape(self.log.count) or not isinstance(self.log.count, Array):
            return object.__repr__(self)
        kinds = f"{type(self.channel).__name__}, {type(self.prior).__name__}"
        return f"Experiment({kinds}, {self.log.count} rows measured)"


def target_weights(experiment: Experiment, target: Any) -> dict[str, Array]:
    if callable(target):
        raise ValueError(f"target must be a name or weights for names, not {target!r}")
    weights = as_target(target)
    for name in weights:
        choose_method("conditioner", "auto", experiment.channel, experiment.prior, name)
    return weights


def _input_noise(channel: Channel) -> GaussianMixture | None:
    return getattr(channel, "input_noise", None)


def _past(experiment: Experiment) -> Any:
    channel, noise = experiment.log.channel, _input_noise(experiment.channel)
    return channel if noise is None else unchecked_replace(channel, input_noise=noise)


def _with_room(log: Log, rows: int) -> Log:
    count, capacity = checks.concrete(log.count), len(log.y)
    if count is None or count + rows <= capacity or checks.is_traced(log):
        checks.as_count("under jit, the number of rows in a round", rows, high=capacity)
        return log
    needed = checks.as_count("the number of rows measured", int(count) + rows, high=MAX_ROWS)
    larger = empty_log(log.channel, log.y.dtype, min(max(2 * capacity, needed), MAX_ROWS))
    return append(larger, *used_rows(log)) if count else larger  # type: ignore[arg-type]


@compiled("rows", "num_atoms", "num_samples")
def _next_problem(
    key: Array,
    experiment: Experiment,
    weights: dict[str, Array],
    rows: int,
    num_atoms: int,
    num_samples: int,
) -> tuple[Array, Channel, Any, Any]:
    """The arguments of `design` for the next round: key, start, prior and target."""
    design_key, start_key, belief_key, draw_key = jax.random.split(key, 4)
    start = _random_start(start_key, experiment.channel, rows)
    past: Any
    prior: Any
    past, prior, y = common_precision((_past(experiment), experiment.prior, experiment.log.y))
    if isinstance(prior, GaussianMixture) or _input_noise(past) is not None:
        objective = NextInformation.of(belief_key, past, prior, y, weights, num_atoms, num_samples)
        return design_key, start, prior, objective
    if isinstance(prior, Discrete) and len(prior.weights) <= num_atoms:
        apart = unchecked_replace(prior, labels=None, num_classes=len(prior.weights))
        probs = posterior(belief_key, past, apart, y).class_probs
        return design_key, start, unchecked_replace(prior, weights=probs), weights
    atoms, labels = posterior(belief_key, past, prior, y).sample_with_labels(draw_key, num_atoms)
    equal = jnp.full(num_atoms, 1 / num_atoms, atoms.real.dtype)
    if isinstance(prior, Discrete) and prior.given_labels is None:
        return design_key, start, Discrete(equal, atoms), weights
    return design_key, start, Discrete(equal, atoms, labels, prior.num_classes), weights


def _random_start(key: Array, channel: Channel, rows: int) -> Channel:
    """Fresh rows each round, as a fixed start could be a stationary point of the new problem."""
    noise = jax.random.normal(key, (rows, channel.phi.shape[1]), channel.phi.dtype)
    noise = jnp.abs(noise) if isinstance(channel, PoissonChannel) else noise
    gain = jnp.linalg.norm(channel.phi) / jnp.linalg.norm(noise) * (rows / len(channel.phi)) ** 0.5
    return channel.replace(phi=gain * noise)


@compiled()
def _off_the_corner(key: Array, start: Channel, project: Any) -> Channel:
    """Entries clipped to one bound treat all signals alike, which can leave no gradient."""
    clipped = project(start.phi)
    tied = (jnp.abs(clipped) == jnp.abs(clipped).max()).sum() > 1
    shrink = jax.random.uniform(key, clipped.shape, clipped.real.dtype, 0.5, 1)
    return unchecked_replace(start, phi=jnp.where(tied, clipped * shrink, start.phi))
