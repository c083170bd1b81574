"""`Experiment`: propose rows, measure, update."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bregmi import constraints
from bregmi.channels import Channel, check_problem
from bregmi.channels.base import MAX_ROWS
from bregmi.conditioners.push import has_gaussian_output
from bregmi.core import checks
from bregmi.core.numerics import common_dtype, common_precision, compiled
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.inference import Posterior, posterior
from bregmi.inference.methods import choose_method
from bregmi.inference.posteriors import UNRESOLVED
from bregmi.online.gaussian import NextInformation
from bregmi.online.log import Log, append, check_log, empty_log, enlarged
from bregmi.optimize import design
from bregmi.optimize.optimizers import Optimizer
from bregmi.optimize.problem import as_target, with_phi
from bregmi.priors import Discrete, GaussianMixture, Prior
from bregmi.priors.base import with_guards
from bregmi.priors.discrete import SignedAtoms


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
        if isinstance(channel, Channel) and callable(channel.phi):
            raise ValueError("an experiment chooses rows, so phi must be a matrix, not a function")
        ready = choose_method("conditioner", "auto", channel, prior, "signal")[1]
        if channel.input_noise is not None and not has_gaussian_output(channel, prior):
            raise ValueError("online design with input_noise needs a GaussianMixture or Discrete")
        if log is None:
            capacity = checks.as_count("capacity", capacity, high=MAX_ROWS)
            log = empty_log(ready, common_dtype(ready, prior), capacity)
        else:
            check_log(log, ready)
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
        key, start_key, belief_key = _split(checks.as_key(key))
        phi = _random_rows(start_key, self.channel.phi, sizes[0], self.channel.nonnegative)
        start = self.channel.replace(phi=phi)
        measured = _past(self), self.prior, self.log.y
        prior, objective, resolved = _next_problem(belief_key, *measured, weights, *sizes[1:])
        checks.require_true(resolved, UNRESOLVED)
        if constraint is not None:
            start = with_phi(start, _shrunk_if_clipped(key, phi, constraints.combine(constraint)))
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
            noise: any settings of the channel, such as `dark_current`, that this round changed.
        """
        if unknown := noise.keys() - (vars(self.channel).keys() - {"input_noise"}):
            raise ValueError(f"{min(unknown)} is not a noise setting of one round of this channel")
        phi, y = checks.as_array("phi", phi), checks.as_array("y", y)
        checks.check_shape("phi", phi, (None, self.prior.dimension), (self.prior.dimension,))
        used = check_problem(self.channel.replace(phi=jnp.atleast_2d(phi), **noise), self.prior)
        checks.check_shape("y", y, (len(used.phi),), *([()] if len(used.phi) == 1 else []))
        y, log = used.as_measurements(jnp.atleast_1d(y)), self.log
        if common_dtype(used, y).kind == "c" and (
            log.y.dtype.kind != "c" or used.phi.dtype.kind == "c" != log.channel.phi.dtype.kind
        ):
            raise ValueError("this round is complex, but the experiment's channel is real")
        used.check_possible(y)
        return unchecked_replace(self, log=append(_with_capacity_for(log, len(y)), used, y))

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


def _past(experiment: Experiment) -> Any:
    channel, noise = experiment.log.channel, experiment.channel.input_noise
    return channel if noise is None else unchecked_replace(channel, input_noise=noise)


def _with_capacity_for(log: Log, rows: int) -> Log:
    count, capacity = checks.concrete(log.count), len(log.y)
    if count is None or count + rows <= capacity or checks.is_traced(log):
        checks.as_count("under jit, the number of rows in a round", rows, high=capacity)
        return log
    needed = checks.as_count("the number of rows measured", int(count) + rows, high=MAX_ROWS)
    return enlarged(log, min(max(2 * capacity, needed), MAX_ROWS))


@compiled()
def _split(key: Array) -> tuple[Array, Array, tuple[Array, Array]]:
    design_key, start_key, belief_key, draw_key = jax.random.split(key, 4)
    return design_key, start_key, (belief_key, draw_key)


def has_gaussian_posterior(channel: Channel, prior: Prior) -> bool:
    """Whether the next rows are designed on an exact mixture of Gaussians, instead of on atoms."""
    is_gaussian = isinstance(prior, GaussianMixture) or channel.input_noise is not None
    return is_gaussian and has_gaussian_output(channel, prior)


@compiled("num_atoms", "num_samples")
def _next_problem(
    keys: tuple[Array, Array],
    past: Any,
    prior: Any,
    y: Array,
    weights: dict[str, Array],
    num_atoms: int,
    num_samples: int,
) -> tuple[Any, Any, Array | bool]:
    """The prior and target of `design` for the next round, and whether sampling resolved them."""
    belief_key, draw_key = keys
    past, prior, y = with_guards(common_precision((past, prior, y)))
    if has_gaussian_posterior(past, prior):
        objective = NextInformation.of(belief_key, past, prior, y, weights, num_atoms, num_samples)
        return prior, objective, True
    if isinstance(prior, Discrete) and len(prior.weights) <= num_atoms:
        apart = unchecked_replace(prior, labels=None, num_classes=len(prior.weights))
        probs = posterior(belief_key, past, apart, y).class_probs
        return unchecked_replace(prior, weights=probs), weights, True
    belief = posterior(belief_key, past, prior, y)
    atoms, labels = belief.sample_with_labels(draw_key, num_atoms)
    equal = jnp.full(num_atoms, 1 / num_atoms, atoms.real.dtype)
    has_classes = not isinstance(prior, Discrete) or prior.given_labels is not None
    classes = (labels, prior.num_classes) if has_classes else (None, None)
    draws = (SignedAtoms if prior.is_signed else Discrete)(equal, atoms, *classes)
    return draws, weights, belief.diagnostics.get("resolved", True)


@compiled("rows", "nonnegative")
def _random_rows(key: Array, phi: Array, rows: int, nonnegative: bool) -> Array:
    """Fresh rows each round, as a fixed start could be a stationary point of the new problem."""
    noise = jax.random.normal(key, (rows, phi.shape[1]), phi.dtype)
    noise = jnp.abs(noise) if nonnegative else noise
    return jnp.linalg.norm(phi) / jnp.linalg.norm(noise) * (rows / len(phi)) ** 0.5 * noise


@compiled()
def _shrunk_if_clipped(key: Array, phi: Array, project: Any) -> Array:
    """Entries clipped to one bound treat all signals alike, which can leave no gradient."""
    clipped = project(phi)
    tied = (jnp.abs(clipped) == jnp.abs(clipped).max()).sum() > 1
    shrink = jax.random.uniform(key, clipped.shape, clipped.real.dtype, 0.5, 1)
    return jnp.where(tied, clipped * shrink, phi)
