"""Information in clipped Gaussian light, with each posterior from expectation propagation.

Readings are drawn from the true model, and everything else is averaged over their posterior:

    I(X;Y) = I(K;Y) + E[ Σ_i E[log p(y_i | Z_i) | y, K] − log p(y | K) ].

Let s = v (θ(g) − θ(ĝ)) be the noise model's slope in the rates (see `noise/base.py`); for the
class, g is replaced by its posterior mean within the class. With u = Z − μ_k and r_k = P(k | y),

    ∂I/∂λ = E[s],    ∂I/∂μ_k = E[r_k 1(Z > 0) s],    ∂I/∂C_k = ½ E[r_k 1(Z > 0) s (C_k⁻¹u)ᵀ].

The last is Price's theorem, integrated by parts once. Each s_i depends on Z_i alone, so every mean
given y is a one-dimensional quadrature.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.propagation import propagate
from bregmi.conditioners.rates import Detector, Light, reading_covariances
from bregmi.core.draws import Plan, average
from bregmi.core.factor import factorize
from bregmi.core.numerics import diagonals, tiny
from bregmi.core.sampling import normal_quantile
from bregmi.core.tiling import apply_own
from bregmi.core.xla import computed_once, inner, log_sum
from bregmi.estimators.labels import LabelInformation, Responsibilities, Term
from bregmi.estimators.mixture_scores import about
from bregmi.noise import NoiseModel

# Each draw's components are visited from the likeliest down, until a round of visits finds less
# than this share of the posterior. It costs a few times as many nats.
_NEGLIGIBLE_SHARE = 5e-4
# See `propagate`. Each tenfold tightening costs about one more update.
_SETTLED = 1e-3


class _Visit(NamedTuple):
    """One component's posterior for each draw; (draws,) or (m, draws).

    The three `slopes` and `velocities` are means of v (θ(g) − θ(E g)) and of v: as they are, where
    the light is not clipped, and there times (u − c) / b − α.
    """

    log_evidence: Array
    error: Array
    gain: Array  # the divergence of the posterior from the component
    row_evidence: Array  # log p(y_i | the other rows)
    statistic: Array  # E g
    pulls: Array  # α
    slopes: Array
    velocities: Array


def propagated_information(
    key: Array, plan: Plan, light: Light, estimator: LabelInformation, signal: bool
) -> tuple[Term, Array]:
    """The estimate, and how far the leading error of the approximation would move it."""
    detector, (count, m) = light.detector, light.means.shape
    noise, roots = detector.noise, factorize(light.covs).root
    ranking = _ranking(light, estimator)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own, normals = estimator.pick(u[0]), normal_quantile(u[1 : m + 1])
        rates = detector.rates(light.means[own] + apply_own(roots, own, normals.T))
        y, ratio = noise.weighted_draw(u[m + 1 :].T, rates)
        y = computed_once(y).T
        order = ranking(y, own)
        rounds, visits, regressions = _visit_in_order(light, estimator, y, order)
        posterior = estimator.weigh(visits.log_evidence, own, weight * ratio)
        shares = posterior.probs * posterior.importance

        contrasts = _contrasts(noise, estimator, posterior, visits.statistic, signal)
        slopes = contrasts[:, None] * visits.velocities + (visits.slopes if signal else 0)
        in_rates, in_light, in_spread = jnp.moveaxis(slopes * shares[:, None, None], 1, 0)

        def add_round(j: Array, total: Array) -> Array:
            members = jax.nn.one_hot(order[j], count, dtype=y.dtype, axis=0)
            terms = regressions[j] * inner(in_spread, members[:, None], 0)[:, None]
            return total + jnp.tensordot(members, computed_once(terms), (1, 2))

        in_covs = jax.lax.fori_loop(0, rounds, add_round, in_light @ visits.pulls.mT) / 2
        within = signal * (shares * visits.gain)
        gains = _row_gains(detector, posterior, visits, y, rates.T, own, signal)
        in_noise = _noise_gradient(detector, y, rates.T, gains * weight * ratio)
        in_detector = Detector(in_rates.sum((0, 2)), in_noise)
        gradient = Light(posterior.weights_gradient, in_light.sum(-1), in_covs, in_detector)
        # An error δ_k in log p(y | k) moves the posterior, and for the signal the gain too. There
        # its signs must not cancel, as they do not in the terms that δ leaves out.
        centred = posterior.gains - (posterior.probs * posterior.gains).sum(0)
        errors = shares * jnp.clip(visits.error, -10, 10)
        moved, sizes = (errors * centred).sum(0), signal * jnp.abs(errors).sum(0)
        series = jnp.concatenate([posterior.series, jnp.stack([within.sum(0), moved, sizes])])
        return series, (gradient, within.sum(1), shares.sum(1))

    options = {"dimension": 1 + m + noise.uniforms_per_row * m, "dtype": light.means.dtype}
    width = m * max(count * m, 2048)
    series, (gradient, within, shares) = average(integrand, key, plan, width=width, **options)  # type: ignore[arg-type]
    # Each component's own information, as a ratio in which the chance number of its draws cancels.
    within /= jnp.maximum(shares, tiny(shares))
    gradient = gradient._replace(weights=gradient.weights + within)
    term = estimator.term(series[:2], plan.num_samples, gradient)
    error = jnp.abs(series[3].mean()) + series[4].mean()
    return term._replace(replicates=term.replicates + series[2]), error


def _ranking(light: Light, estimator: LabelInformation) -> Callable[[Array, Array], Array]:
    """From readings and their own components to an order of visits, (K, draws), own first.

    It uses Student's t with about the readings' moments, so it only affects the cost.
    """
    m, variances = light.means.shape[1], diagonals(light.covs)
    means, well = light.detector.rates(light.means), light.detector.full_well
    margins = light.means if well is None else jnp.minimum(light.means, well - means)
    # Clipping loosens a row from the others, by about the share of its light that is clipped.
    loosened = variances * jax.nn.sigmoid(-1.7 * margins * jax.lax.rsqrt(variances)) / 2
    factor = factorize(reading_covariances(light) + jax.vmap(jnp.diag)(loosened))
    maps = about(means if well is None else jnp.minimum(means, well), factor.whitener)
    constants = (jnp.log(estimator.proposal) - factor.half_logdet)[:, None]

    def ranking(y: Array, own: Array) -> Array:
        white = maps.reshape(-1, m + 1) @ jnp.concatenate([y, jnp.ones_like(y[:1])])
        distances = (white.reshape(len(maps), m, -1) ** 2).sum(1)
        scores = constants - 2 * (m + 4) * jnp.log1p(distances / (4 * (m + 4)))
        is_own = jnp.arange(len(maps))[:, None] == own
        return jnp.argsort(jnp.where(is_own, -jnp.inf, -scores), axis=0)

    return ranking


def _visit(light: Light, y: Array, components: Array) -> tuple[_Visit, Array]:
    covs = computed_once(jnp.moveaxis(light.covs[components], 0, -1))
    fit = propagate(light.detector, y, light.means[components].T, covs, _SETTLED)
    (sites, tilted), noise = fit, light.detector.by_row().noise
    y, rates = y[..., None], tilted.rates[..., None]
    statistics = computed_once(noise.statistic(y, rates))
    statistic = tilted.mean_of(statistics[..., 0])[..., None]
    ones, none = jnp.ones_like(rates), jnp.zeros_like(tilted.rates)
    velocities = jax.grad(noise.surrogate, 1)(y, rates, ones, none)[..., 0]
    slopes = velocities * noise.contrast(statistics - statistic, statistics, statistic)[..., 0]

    def means_of(values: Array) -> Array:
        lit, moment = tilted.where_lit(values)
        spread = moment / sites.variances - lit * sites.pulls
        return jnp.stack([tilted.mean_of(values), lit, spread])

    visit = _Visit(
        fit.log_evidence,
        fit.error,
        tilted.mean_of(tilted.log_likelihoods).sum(0) - fit.log_evidence,
        tilted.log_evidence,
        statistic[..., 0],
        sites.pulls,
        means_of(computed_once(slopes)),
        means_of(velocities),
    )
    return visit, fit.regression


def _visit_in_order(
    light: Light, estimator: LabelInformation, y: Array, order: Array
) -> tuple[Array, _Visit, Array]:
    """The number of rounds, the visits by component, and the regressions by round."""
    count, visit = len(order), jax.jit(_visit)  # so that the shapes and the loop share one trace

    def one_round(state: tuple) -> tuple:
        j, _, total, found = state
        new = visit(light, y, order[j])
        log_joint = new[0].log_evidence + jnp.log(estimator.proposal)[order[j]]
        total = jnp.logaddexp(total, log_joint)
        found = jax.tree.map(lambda rows, row: rows.at[j].set(row), found, new)
        return j + 1, jnp.exp(log_joint - total).mean(), total, found

    def is_open(state: tuple) -> Array:
        return (state[0] < count) & (state[1] > _NEGLIGIBLE_SHARE)

    shapes = visit.eval_shape(light, y, order[0])
    blank = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), shapes)
    first = jnp.int32(0), jnp.ones((), y.dtype), jnp.full_like(y[0], -jnp.inf), blank
    rounds, _, _, (visits, regressions) = jax.lax.while_loop(is_open, one_round, first)
    # A component that was not visited takes the numbers of the draw's own, and no weight.
    places = jnp.argsort(order, axis=0)
    is_seen = places < rounds
    index = jnp.where(is_seen, places, 0), ..., jnp.arange(y.shape[1])
    visits = jax.tree.map(lambda leaf: jnp.moveaxis(leaf[index], 1, -1), visits)
    logs = jnp.where(is_seen, visits.log_evidence, -jnp.inf)
    return rounds, visits._replace(log_evidence=logs), regressions


def _contrasts(
    noise: NoiseModel,
    estimator: LabelInformation,
    posterior: Responsibilities,
    statistics: Array,
    signal: bool,
) -> Array:
    """θ(E[g | y, G]) − θ(E[g | y]), (K, m, draws), where G is the component or its class."""
    probs = posterior.probs[:, None]
    overall = inner(probs, statistics, 0)
    offsets = statistics - overall
    offsets -= inner(probs, offsets, 0)  # what rounding left
    if not signal and estimator.labels is not None:
        within = probs / jnp.maximum(posterior.class_probs, tiny(probs))[estimator.labels, None]
        statistics, offsets = (
            estimator.by_class(within * each)[estimator.labels] for each in (statistics, offsets)
        )
    return noise.contrast(offsets, jnp.maximum(statistics, tiny(probs)), overall)


def _row_gains(
    detector: Detector,
    posterior: Responsibilities,
    visits: _Visit,
    y: Array,
    rates: Array,
    own: Array,
    signal: bool,
) -> Array:
    """The information in each draw, (m, draws), less what it would be without that row."""
    logs = jnp.log(posterior.probs)[:, None] - visits.row_evidence
    if not signal:
        mine = jnp.take_along_axis(posterior.gains, own[None], 0)
        return jnp.broadcast_to(mine, y.shape)
    noise = detector.by_row().noise
    return noise.log_likelihood(y[..., None], rates[..., None]) + log_sum(logs, 0)


def _noise_gradient(detector: Detector, y: Array, rates: Array, gains: Array) -> NoiseModel:
    """The slope in the noise model's own arrays, by the score of the drawn readings."""

    def surrogate(noise: NoiseModel) -> Array:
        rows = Detector(detector.dark, noise).by_row().noise
        return rows.surrogate(y[..., None], rates[..., None], 0 * y[..., None], gains)

    return jax.grad(surrogate)(detector.noise)
