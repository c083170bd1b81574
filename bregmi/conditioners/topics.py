"""Topics on the Poisson channel: conjugate (Wang et al., eq 54 to 56), or one integral in g."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.core.numerics import in_whole_batch, log1p_minus, tiny
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.core.xla import computed_once, inner, log_sum
from bregmi.noise.exponential import PoissonNoise, poisson_log_prob
from bregmi.priors import GammaTopics
from bregmi.priors.gamma import log_density_change, log_nodes

_NEWTON_STEPS = 8
_POSTERIOR_NODES = 96


def topic_model(channel: PoissonChannel, prior: GammaTopics) -> tuple[tuple[Array, ...], Array]:
    """Rates g · light + dark with g ~ Gamma(shape, 1): (light, dark, shape), and their validity."""
    light = prior.profiles @ channel.phi.T / prior.rate[..., None]
    dark = jnp.broadcast_to(channel.dark_current, len(channel.phi))
    valid = prior.is_valid() & ((light >= 0) & (light < jnp.inf) & (dark >= 0)).all()
    return (light, dark, jnp.broadcast_to(prior.shape, len(light))), valid


def _log_density(shape: Array, g: Array) -> Array:
    """Of log g, written as a Poisson probability so that it stays accurate at any shape."""
    return poisson_log_prob(shape + 1, g) + jnp.log(shape / g) + jnp.log1p(shape)


class GammaScalePosterior:
    """The posterior of g for each component given one y, on nodes (K, Q) about its peak.

    Log-likelihoods and evidences leave out the likelihood's peak. With no dark current the model
    is conjugate: every row's log-rate moves with log g, so nothing of size K×Q×m is formed.
    """

    def __init__(self, light: Array, dark: Array, shape: Array, y: Array, nodes: int) -> None:
        self.is_conjugate = in_whole_batch((dark == 0).all())
        self.shape, self.rate = shape + y.sum(), 1 + light.sum(1)  # of the conjugate posterior
        self.dark, self.peak = dark, _peak(light, dark, shape + 1, y, self.is_conjugate)
        peak = self.peak[:, None]
        self.rates = jnp.maximum(light * peak + dark, tiny(y))
        self.share = light / (light + dark * (1 / peak))
        spread = jax.lax.rsqrt(shape + 1 + inner(self.share**2, y))
        self.offsets, self.spacings = log_nodes(shape, spread, nodes)
        self.growth = computed_once(jnp.expm1(self.offsets))
        self.values = peak * jnp.exp(self.offsets)
        bends = jax.lax.cond(
            self.is_conjugate,
            lambda: y.sum() * log1p_minus(self.growth, self.offsets),
            lambda: inner(log1p_minus(*self._by_row()), y),
        )
        # The change in log-likelihood from the peak.
        self.changes = bends + inner(self.share, y - self.rates)[:, None] * self.growth
        self.prior_at_peak = _log_density(shape, self.peak)
        self.log_prior = log_density_change(shape[:, None], peak, self.offsets)
        self.log_prior += jnp.log(self.spacings) + self.prior_at_peak[:, None]
        log_joint = computed_once(self.log_prior + self.changes)
        self.log_mean_change = log_sum(log_joint)
        masses = jnp.exp(log_joint - self.log_mean_change[:, None])
        self.probs = masses / masses.sum(1, keepdims=True)
        integrated = inner(self.probs, self.values)
        self.mean = jnp.where(self.is_conjugate, self.shape / self.rate, integrated)
        self.peak_likelihood = PoissonNoise().log_likelihood(y, self.rates)
        self.log_evidence = self.peak_likelihood + self.log_mean_change

    def _by_row(self) -> tuple[Array, Array]:
        """Each row's relative change in rate from the peak, and that in log-rate, (K, Q, m)."""
        offsets, share = self.offsets[..., None], self.share[:, None]
        change = share * self.growth[..., None]
        far = jnp.log(share * jnp.exp(offsets) + (self.dark / self.rates)[:, None])
        logs = jnp.where(change > -0.5, jnp.log1p(change), far)
        return change, jnp.where(self.dark > 0, logs, offsets)

    def log_rate_moments(self, weights: Array) -> Array:
        """Sums of log(rate / posterior mean rate) over the nodes, (..., K, m), by `weights`."""
        centre = jnp.log1p(self.share * inner(self.probs, self.growth)[:, None])
        return jax.lax.cond(
            self.is_conjugate,
            lambda: inner(weights, self.offsets - centre[:, :1])[..., None] * jnp.ones_like(centre),
            lambda: inner(weights[..., None], self._by_row()[1] - centre[:, None], -2),
        )


def _peak(light: Array, dark: Array, shape: Array, y: Array, is_conjugate: Array) -> Array:
    """Solve F(g) = shape / g + Σ y light / rate = 1 + Σ light.

    1 / F is concave and nearly linear, so Newton's method rises to the root without overshooting.
    """
    target = 1 + light.sum(1)

    def step(_: Array, g: Array) -> Array:
        shares = light / (light + dark / g[:, None])
        counts, curvature = shape + inner(shares, y), shape + inner(shares**2, y)
        return g + (counts / target - g) * counts / curvature

    start = (shape + jnp.where(is_conjugate, y.sum(), 0)) / target
    return jax.lax.fori_loop(0, jnp.where(is_conjugate, 0, _NEWTON_STEPS), step, start)


class _Topics(Belief):
    def __init__(self, prior: GammaTopics, log_weights: Array, given: GammaScalePosterior) -> None:
        self.profiles, self.given, self.lengths = prior.scaled_profiles, given, given.mean
        conjugate = given.prior_at_peak - _log_density(given.shape, given.peak * given.rate)
        change = jnp.where(given.is_conjugate, conjugate, given.log_mean_change)
        self.log_joint = log_weights + given.peak_likelihood + change
        self.component_probs = jax.nn.softmax(self.log_joint)

    def mean(self, mask: Array | None = None) -> Array:
        kept = self.log_joint if mask is None else jnp.where(mask, self.log_joint, -jnp.inf)
        return (jax.nn.softmax(kept) * self.lengths) @ self.profiles

    def covariance(self) -> Array:
        probs, centred = self.component_probs, self.lengths[:, None] * self.profiles - self.mean()
        given = self.given
        integrated = inner(given.probs, (given.values - given.mean[:, None]) ** 2)
        variances = jnp.where(given.is_conjugate, given.mean / given.rate, integrated)
        within = (self.profiles.T * (probs * variances)) @ self.profiles
        return within + (centred.T * probs) @ centred

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        (pick_key, length_key), given = jax.random.split(key), self.given
        u = uniforms(pick_key, (3, num_samples), self.lengths.dtype)
        k = categorical_quantile(u[0], jnp.cumsum(self.component_probs))

        def from_gamma() -> Array:
            return jax.random.gamma(length_key, given.shape[k], dtype=u.dtype) / given.rate[k]

        def from_nodes() -> Array:
            node = jax.vmap(categorical_quantile)(u[1], jnp.cumsum(given.probs, 1)[k])
            return given.values[k, node] * jnp.exp((u[2] - 0.5) * given.spacings[k, node])

        lengths = jax.lax.cond(given.is_conjugate, from_gamma, from_nodes)
        return lengths[:, None] * self.profiles[k], k


def condition_topics(channel: PoissonChannel, prior: GammaTopics, target: str) -> Conditioner:
    (exact_light, dark, shape), valid = topic_model(channel, prior)
    # With the floor, counts that no topic could give go to the topics that come closest.
    light = jnp.where(
        exact_light > 0, exact_light, PoissonNoise().floored(exact_light, exact_light.max(0))
    )
    log_weights = prior.log_weights + jnp.where(valid, 0, jnp.nan)

    def condition(_key: Array, y: Array) -> Belief:
        belief = _Topics(
            prior, log_weights, GammaScalePosterior(light, dark, shape, y, _POSTERIOR_NODES)
        )
        possible = (prior.weights > 0) & ((exact_light + dark > 0) | (y == 0)).all(-1)
        peak = PoissonNoise().log_constant(y) + jnp.where(possible.any(), 0, -jnp.inf)
        belief.log_evidence = jax.nn.logsumexp(belief.log_joint) + peak
        return belief

    return Conditioner(condition, light.size * _POSTERIOR_NODES + prior.dimension)
