"""Information under a continuous prior, by the cheapest sampler that resolves it.

The samplers are prior draws, a proposal fitted to each observation, and annealing. Each is judged
by a pilot batch with a fixed key, so whether a problem is resolved does not depend on the caller's
key. One exception saves time: prior draws are judged by the caller's own batch where annealing
stands behind them, which in every problem tried has resolved whatever they nearly do.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.latents import is_valid
from bregmi.core.derivatives import closed_form, no_derivative
from bregmi.core.draws import Plan, sum_over
from bregmi.core.numerics import epsilon, in_whole_batch, select
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import pilot_key
from bregmi.core.xla import without_loops
from bregmi.estimators.jackknife import Series
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.result import Estimate, standard_error
from bregmi.estimators.samplers import (
    BatchMeans,
    SampledModel,
    Task,
    from_own_particles,
    from_prior_draws,
)
from bregmi.noise import ExponentialFamily
from bregmi.priors import Prior

# A sampler serves while the error that the jackknife leaves is under this share of the value,
# and it misses the posterior of no more than this share of the draws. Against long
# annealing of broad log-normals, the true error was from a quarter of that estimate to twice it.
_MOST_RESIDUAL, _MOST_MISSED = 0.025, 0.025
_NEGLIGIBLE = 1e-4  # nats of class information, below which no relative accuracy is asked
_HOPELESS = 0.4  # a share of missed draws that more of the same effort would not mend
_SHARED, _MOST_SHARED = 2048, 8192  # prior draws in a batch, and as many observations at most
_LEAST_DRAWS, _PILOT_DRAWS = 128, 256  # fewer could not show the share that is missed
_BATCHES = 16  # of own particles in a call. Annealing may take only one of them
# Numbers × steps × draws that annealing may spend on draws past one batch: about a second.
_ANNEALING_BUDGET = 2**26
_NOT_PATHWISE = (
    "this prior's draws are not differentiable in that parameter; define `transform`, or use a "
    "distribution with a reparameterised sampler"
)


PRIOR, PROPOSAL, ANNEALING = range(3)


class Sampler(NamedTuple):
    """`effort` is the sets of prior draws, or the steps of annealing."""

    kind: int
    effort: int = 0
    has_pilot: bool = True


ADAPTIVE = (
    Sampler(PRIOR, 1, has_pilot=False),
    Sampler(PROPOSAL),
    Sampler(PRIOR, 32, has_pilot=False),
    *(Sampler(ANNEALING, steps) for steps in (256, 1024, 4096)),
)
PRIOR_DRAWS = Sampler(PRIOR, 1), Sampler(PRIOR, 32)
IMPORTANCE, ANNEALED = (Sampler(PROPOSAL),), (Sampler(ANNEALING, 1024),)


class _Options(NamedTuple):
    samplers: tuple[Sampler, ...]
    plan: Plan
    signal: bool
    num_classes: int
    in_prior: bool = False

    def for_tangents(self, is_needed: SampledModel) -> "_Options":
        return self._replace(in_prior=any(jax.tree.leaves((is_needed.source, is_needed.unseen))))


class _Result(NamedTuple):
    """A sampler's answer.

    `numbers` holds the value, its standard error, both bounds, the effective size, the draws and
    the share that was missed. They are one array, as each that a loop carries compiles separately.
    """

    numbers: Array
    serves: Array
    gradient: SampledModel
    turn: Array | int = 0

    @property
    def width(self) -> Array:
        return self.numbers[3] - self.numbers[2]

    @property
    def missed(self) -> Array:
        return self.numbers[6]


class Control(NamedTuple):
    """What a term of a difference asks of the choice of sampler.

    Attributes:
        tolerance: the most bias to allow, in nats, beside the usual share of the value.
        turn: the one to take, as returned for the other term; −1 leaves the choice free.
    """

    tolerance: Array | float = jnp.inf
    turn: Array | int = -1


def sampled_information(
    samplers: tuple[Sampler, ...],
    key: Array,
    channel: Channel,
    prior: Prior,
    target: str,
    plan: Plan,
    control: Control,
) -> tuple[Estimate, Array]:
    """The estimate, and the number of the turn that gave it."""
    form, signal = channel.standard_form(prior.is_signed), target == "signal"
    prior = prior.held(lambda tree: no_derivative(tree, _NOT_PATHWISE))
    latents, unseen, missing = prior.latent_dimension, prior.unseen_covariance(), cast(Any, 0.0)
    if unseen is None or not (form.is_linear and isinstance(form.noise, ExponentialFamily)):
        unseen, missing = None, prior.missed_slope()  # Price's formula does not apply
    source = prior if latents is None else prior.decoder()
    weights = prior.weights / prior.weights.sum()
    problem = SampledModel(
        weights, source, form, unseen, latents, len(channel.phi), prior.dimension
    )
    valid = is_valid(form, prior)
    # An invalid model gets the first sampler alone, and is NaN for its own reason.
    control = control._replace(turn=jnp.where(valid, control.turn, 0))
    constants = key, None if signal else prior.given_labels, control
    value, (estimate, turn) = _rule(
        problem, constants, _Options(samplers, plan, signal, prior.num_classes)
    )
    return unchecked_replace(estimate, value=value * jnp.where(valid, 1, jnp.nan) + missing), turn


@closed_form
def _rule(
    problem: SampledModel, constants: Any, options: _Options
) -> tuple[Array, Any, SampledModel]:
    (key, labels, control), (samplers, plan, signal, num_classes, in_prior) = constants, options
    task = Task(problem, LabelInformation(problem.weights, labels, num_classes), signal, in_prior)
    result = _climb(key, plan, task, samplers, control)
    value, stderr, lower, upper, ess, draws, _ = result.numbers
    estimate = Estimate(
        value, stderr, lower, upper, ess, "", draws.astype(jnp.int32), result.serves
    )
    usable = jnp.where(result.serves & ~jnp.isnan(value), 1, jnp.nan)
    return value, (estimate, result.turn), jax.tree.map(lambda leaf: leaf * usable, result.gradient)


class _Turn(NamedTuple):
    """One run of a sampler. A pilot that serves is followed by the caller's own draws."""

    kind: Any
    effort: Any
    batches: Any
    is_pilot: Any
    is_judged: Any


def _climb(
    key: Array, plan: Plan, task: Task, samplers: tuple[Sampler, ...], control: Control
) -> _Result:
    """The first sampler that serves, or else the closest bounds. One loop compiles them all."""
    # The draws of a batch of prior draws share their particles, so none serves two replicates.
    per_replicate = max(plan.per_replicate, -(-_LEAST_DRAWS // plan.replicates))
    each = -(-per_replicate // _SHARED)
    shared = Plan(-(-per_replicate // each), 1, plan.mesh)
    own = Plan(max(plan.num_samples // _BATCHES, _LEAST_DRAWS), plan.replicates, plan.mesh).times(1)
    size = min(max(plan.num_samples // 2, _SHARED), _MOST_SHARED) // (2 * len(task.problem.weights))
    turns = _schedule(samplers, plan, each * plan.replicates, own.num_samples, task.problem)
    table, numbers = _Turn(*map(jnp.array, zip(*turns, strict=True))), jnp.arange(len(turns))
    kinds = {turn.kind for turn in turns}

    def with_prior_draws(key: Array, number: Array, effort: Array) -> BatchMeans:
        figures, gradient = from_prior_draws(key, shared, task, max(size, 8), effort)
        column = (jnp.arange(plan.replicates) == number // each) * plan.replicates
        return BatchMeans(figures * column, gradient)

    def with_own_particles(key: Array, _number: Array, effort: Array) -> BatchMeans:
        return from_own_particles(key, own, task, effort if ANNEALING in kinds else 0)

    def run(turn: _Turn) -> _Result:
        chosen = jax.lax.select(turn.is_pilot, pilot_key(), key)
        chosen = chosen if task.problem.latents is None else without_loops(chosen)

        def batch(number: Array) -> BatchMeans:
            arguments = jax.random.fold_in(chosen, number), number, turn.effort
            if PRIOR in kinds and len(kinds) > 1:
                return jax.lax.cond(
                    turn.kind == PRIOR, with_prior_draws, with_own_particles, *arguments
                )
            return (with_prior_draws if PRIOR in kinds else with_own_particles)(*arguments)

        draws = turn.batches * jnp.where(turn.kind == PRIOR, shared.num_samples, own.num_samples)
        return _result(
            sum_over(batch, 0, turn.batches), turn.batches, draws, task, control.tolerance
        )

    def take_turn(state: tuple[Array, _Result]) -> tuple[Array, _Result]:
        wanted, best = state
        number = in_whole_batch(~wanted).argmin()
        turn = jax.tree.map(lambda column: column[number], table)
        found, is_mine = run(turn), wanted[number]
        serves = found.serves | ~turn.is_judged | (control.turn >= 0)
        is_final = serves & ~turn.is_pilot
        wins = is_mine & (is_final | ~(found.width >= best.width))
        best = select(wins, found._replace(serves=is_final, turn=number), best)
        is_spared = (table.kind == turn.kind) & (found.missed > _HOPELESS)
        after_failing = wanted & (numbers > number + turn.is_pilot) & ~is_spared
        following = jnp.where(serves, turn.is_pilot & (numbers == number + 1), after_failing)
        return jnp.where(is_mine, following, wanted), best

    gradient = jax.tree.map(jnp.zeros_like, task.problem.variables(task.in_prior))
    blank = _Result(jnp.full(7, jnp.nan, task.problem.weights.dtype), jnp.array(False), gradient)
    start = (control.turn < 0) | (numbers == control.turn), blank._replace(turn=numbers[0])
    return jax.lax.while_loop(lambda s: ~in_whole_batch(~s[0].any()), take_turn, start)[1]


def _schedule(
    samplers: tuple[Sampler, ...],
    plan: Plan,
    shared_batches: int,
    draws: int,
    problem: SampledModel,
) -> list[_Turn]:
    """The turns in order, where a batch of own particles has this many `draws`."""
    whole, piloted = (-(-count // draws) for count in (plan.num_samples, _PILOT_DRAWS))
    # A product with the decoder's matrices takes about a sixteenth of the time for each number.
    cost = problem.particle_size + sum(map(jnp.size, jax.tree.leaves(problem.source))) // 16
    turns = []
    for kind, effort, has_pilot in samplers:
        pilot, batches = (shared_batches,) * 2 if kind == PRIOR else (piloted, whole)
        if kind == ANNEALING:
            affordable = _ANNEALING_BUDGET / (cost * effort)
            if effort > 1024 and affordable < _LEAST_DRAWS / 2:
                continue
            if len(samplers) > 1:
                batches = min(max(int(affordable / draws), 1), whole)
            pilot = min(pilot, batches)
        turns += [_Turn(kind, effort, pilot, True, True)] * has_pilot
        turns.append(_Turn(kind, effort, batches, False, not has_pilot))
    return turns


def _result(total: BatchMeans, count: Array, draws: Array, task: Task, tolerance: Any) -> _Result:
    """The estimate from the `total` of `count` batches. An invalid model serves, as NaN."""
    figures, gradient = jax.tree.map(lambda leaf: leaf / count, total)
    series, means = Series(*figures[2:]), Series(*figures[2:].mean(1))
    term, sign = task.estimator.term(figures[:2], draws, None), 1 if task.signal else -1
    first = term.replicates + series.within
    values = first + series.shortfall + sign * series.bias
    other = first.mean() + sign * jnp.maximum(means.gap, 0)
    lower, upper = (jnp.maximum(end, 0) for end in (first.mean(), other)[::sign])
    value = jnp.clip(values.mean(), lower, upper)
    allowed = _MOST_RESIDUAL * value + (0 if task.signal else _NEGLIGIBLE)
    fails = (means.residual > allowed) | (means.missed > _MOST_MISSED)
    fails |= means.residual + means.missed > tolerance  # a missed draw errs by a nat or more
    ess, stderr = (
        1 / jnp.maximum(means.imbalance, epsilon(value)),
        standard_error(values, term.stderr_floor),
    )
    return _Result(
        jnp.stack([value, stderr, lower, upper, ess, draws + 0 * ess, means.missed]),
        ~fails,
        gradient,
    )
