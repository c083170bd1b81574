"""Information under a continuous prior, by the cheapest sampler that resolves it.

The samplers are prior draws, a proposal fitted to each observation, and annealing. A pilot batch
with a fixed key judges each in turn, so whether a problem is resolved does not depend on the
caller's key. The one exception saves time: prior draws are judged by the caller's own batch when
better samplers stand behind them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.derivatives import closed_form, no_derivative, with_slope
from bregmi.core.draws import Plan, sum_over
from bregmi.core.numerics import epsilon, in_whole_batch, select
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import pilot_key
from bregmi.core.xla import without_loops
from bregmi.estimators.jackknife import Series
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.result import Estimate, standard_error
from bregmi.estimators.samplers import Batch, Problem, Task, from_own_particles, from_prior_draws
from bregmi.noise import ExponentialFamily
from bregmi.priors import Prior

# A sampler serves while the error that the jackknife leaves is under this share of the value,
# and it misses the posterior of no more than this share of the draws. docs/methods.md has the
# errors that were measured at these limits.
_MOST_RESIDUAL, _MOST_MISSED = 0.025, 0.025
_NEGLIGIBLE = 1e-4  # nats of class information, below which no relative accuracy is asked
_HOPELESS = 12.0  # nats between the bounds of short chains, which longer ones would not close
_SHARED, _MOST_SHARED = 2048, 8192  # prior draws in a batch, and as many observations at most
_LEAST_DRAWS, _PILOT_DRAWS = 128, 256  # fewer could not show the share that is missed
_ANNEALED_SHARE = 16  # annealing is slow, so the default gives it one draw in this many
_NOT_PATHWISE = (
    "this prior's draws are not differentiable in that parameter; define `transform`, or use a "
    "distribution with a reparameterised sampler"
)


class Samplers(NamedTuple):
    """Whether to try prior draws, and then the lengths of chain to try; 0 is the proposal."""

    prior_draws: bool
    steps: tuple[int, ...]


ADAPTIVE, PRIOR_DRAWS = Samplers(True, (0, 256, 1024)), Samplers(True, ())
PROPOSAL, ANNEALED = Samplers(False, (0,)), Samplers(False, (1024,))


class _Options(NamedTuple):
    samplers: Samplers
    plan: Plan
    signal: bool
    num_classes: int
    in_prior: bool = False

    def for_tangents(self, is_needed: Problem) -> "_Options":
        return self._replace(in_prior=any(jax.tree.leaves((is_needed.source, is_needed.unseen))))


class _Result(NamedTuple):
    """`numbers` holds the value, its standard error, both bounds, the effective size and the draws.

    They are one array, as each further array that a loop carries is compiled separately.
    """

    numbers: Array
    serves: Array
    gradient: Problem

    @property
    def width(self) -> Array:
        return self.numbers[3] - self.numbers[2]


def sampled_information(
    samplers: Samplers, key: Array, channel: Channel, prior: Prior, target: str, plan: Plan
) -> Estimate:
    form, signal = channel.standard_form(prior.is_signed), target == "signal"
    prior = prior.held(lambda tree: no_derivative(tree, _NOT_PATHWISE))
    latents, unseen, missing = (
        prior.latent_dimension,
        prior.unseen_covariance(),
        jnp.zeros((), prior.weights.dtype),
    )
    if unseen is None or not (form.is_linear and isinstance(form.noise, ExponentialFamily)):
        # Without Price's formula, a slope that draws would miss is NaN, not zero.
        if (covs := getattr(prior, "covs", None)) is not None:
            slope = jnp.where(prior.is_singular(), jnp.nan, 0)
            missing = with_slope(jax.tree.leaves(covs)[-1], slope)  # the matrices or the diagonals
        unseen = None
    source = prior if latents is None else prior.decoder()
    weights = prior.weights / prior.weights.sum()
    problem = Problem(weights, source, form, unseen, latents, len(channel.phi), prior.dimension)
    constants = key, None if signal else prior.given_labels
    value, estimate = _rule(problem, constants, _Options(samplers, plan, signal, prior.num_classes))
    valid = jnp.where(prior.is_valid(), 1, jnp.nan)
    return unchecked_replace(estimate, value=value * valid + missing)


@closed_form
def _rule(problem: Problem, constants: Any, options: _Options) -> tuple[Array, Estimate, Problem]:
    (key, labels), (samplers, plan, signal, num_classes, in_prior) = constants, options
    task = Task(problem, LabelInformation(problem.weights, labels, num_classes), signal, in_prior)
    result = None
    if samplers.prior_draws:
        result = _with_prior_draws(key, plan, task, has_pilot=not samplers.steps)
    if samplers.steps:
        result = _with_own_particles(key, plan, task, samplers.steps, result)
    assert result is not None
    value, stderr, lower, upper, ess, draws = result.numbers
    estimate = Estimate(
        value, stderr, lower, upper, ess, "", draws.astype(jnp.int32), result.serves
    )
    usable = jnp.where(result.serves & ~jnp.isnan(value), 1, jnp.nan)
    return value, estimate, jax.tree.map(lambda leaf: leaf * usable, result.gradient)


def _with_prior_draws(key: Array, plan: Plan, task: Task, has_pilot: bool) -> _Result:
    # The draws of a batch share their particles, so no batch serves two replicates.
    per_replicate = max(plan.per_replicate, -(-_LEAST_DRAWS // plan.replicates))
    each = -(-per_replicate // _SHARED)
    batch, count = Plan(-(-per_replicate // each), 1, plan.mesh), each * plan.replicates
    shared = min(max(plan.num_samples // 2, _SHARED), _MOST_SHARED)
    size = max(shared // (2 * len(task.problem.weights)), 8)

    def run(key: Array) -> _Result:
        def term(number: Array) -> Batch:
            own_key = key if count == 1 else jax.random.fold_in(key, number)
            figures, gradient = from_prior_draws(own_key, batch, task, size)
            column = (jnp.arange(plan.replicates) == number // each) * plan.replicates
            return Batch(figures * column, gradient)

        return _result(sum_over(term, 0, count), count, batch, task)

    if not has_pilot:
        return run(key)
    both = jax.lax.map(run, jnp.stack([key, pilot_key()]))
    return jax.tree.map(lambda leaf: leaf[0], both)._replace(serves=both.serves[1])


def _with_own_particles(
    key: Array, plan: Plan, task: Task, lengths: tuple[int, ...], earlier: _Result | None
) -> _Result:
    """Each sampler's pilot in turn, and then the caller's draws with the first that serves.

    Even turns are pilots. It is one loop, so that all the turns are compiled once.
    """
    draws = max(plan.num_samples // _ANNEALED_SHARE, _LEAST_DRAWS)
    batch = Plan(draws, plan.replicates, plan.mesh).times(1)
    whole, piloted = (-(-count // batch.num_samples) for count in (plan.num_samples, _PILOT_DRAWS))
    is_only = len(lengths) == 1
    counts = [(1, whole if is_only else 1) if steps else (piloted, whole) for steps in lengths]

    def run(turn: Array) -> _Result:
        steps = lengths[0] if is_only else jnp.array(lengths, jnp.int32)[turn // 2]
        count = jnp.array(counts, jnp.int32).ravel()[turn]
        chosen = without_loops(jax.lax.select(turn % 2 == 0, pilot_key(), key))

        def term(number: Array) -> Batch:
            return from_own_particles(jax.random.fold_in(chosen, number), batch, task, steps)

        return _result(sum_over(term, 0, count), count, batch, task)

    def take_turn(state: _Turn) -> _Turn:
        found, is_pilot = run(state.number), state.number % 2 == 0
        is_wanted = ~state.is_done & (is_pilot | state.passed)
        # Until a pilot passes, whichever bounds are closest are the answer.
        wins = is_wanted & ~(is_pilot & (found.width >= state.best.width))
        best = select(wins, found._replace(serves=~is_pilot), state.best)
        passed = is_wanted & is_pilot & found.serves
        is_hopeless = (state.number > 0) & ~passed & (found.width > _HOPELESS)
        is_done = state.is_done | is_wanted & (~is_pilot | is_hopeless)
        following = state.number + 1 + (is_pilot & in_whole_batch(~passed))
        return _Turn(following, is_done, passed, best)

    def is_open(state: _Turn) -> Array:
        return (state.number < 2 * len(lengths)) & ~in_whole_batch(state.is_done)

    no = jnp.array(False)
    if earlier is None:
        run = jax.jit(run)  # so that the shapes and the loop share one trace
        earlier = jax.tree.map(jnp.zeros_like, run.eval_shape(jnp.int32(0)))
        earlier = earlier._replace(numbers=earlier.numbers + jnp.nan)
    first = _Turn(jnp.int32(0), earlier.serves, no, earlier)
    return jax.lax.while_loop(is_open, take_turn, first).best


class _Turn(NamedTuple):
    number: Array
    is_done: Array
    passed: Array  # whether the last turn was a pilot that served
    best: _Result


def _result(total: Batch, count: Array | int, batch: Plan, task: Task) -> _Result:
    """The estimate from the `total` of `count` batches. An invalid model serves, as NaN."""
    figures, gradient = jax.tree.map(lambda leaf: leaf / count, total)
    series, means, draws = (
        Series(*figures[2:]),
        Series(*figures[2:].mean(1)),
        count * batch.num_samples,
    )
    term, sign = task.estimator.term(figures[:2], draws, None), 1 if task.signal else -1
    first = term.replicates + series.within
    values = first + series.shortfall + sign * series.bias
    other = first.mean() + sign * jnp.maximum(means.gap, 0)
    lower, upper = (jnp.maximum(end, 0) for end in (first.mean(), other)[::sign])
    value = jnp.clip(values.mean(), lower, upper)
    allowed = _MOST_RESIDUAL * value + (0 if task.signal else _NEGLIGIBLE)
    fails = (means.residual > allowed) | (means.missed > _MOST_MISSED)
    ess, stderr = (
        1 / jnp.maximum(means.imbalance, epsilon(value)),
        standard_error(values, term.stderr_floor),
    )
    return _Result(jnp.stack([value, stderr, lower, upper, ess, draws + 0 * ess]), ~fails, gradient)
