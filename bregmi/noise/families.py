"""The closed-form rules of numpyro's families, in the terms of `NoiseModel`.

For counts, d/dη E f(Y) = E[v · (f(Y + 1) − f(Y))] with v = −∂F(y)/∂η / p(y), by summation by parts.
So g is p(y + 1) / p(y), up to a factor that all signals share, and θ = log. For a continuous law,
v = ∂y/∂η along a draw, g = ∂ log p / ∂y and θ is the identity. Each family gives v as the
derivative of a function `moved`; its other parameters are left to the score function.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon
from bregmi.core.sampling import poisson_quantile
from bregmi.noise.base import differences
from bregmi.noise.exponential import log_ratio, poisson_log_prob

hold = jax.lax.stop_gradient
_LEAST = 1e-18  # keeps rates and probabilities off zero, where slopes are infinite
# numpyro's log-probabilities of counts subtract terms of size y log y. This many nats of rounding
# is reached near 40,000 counts in float32, and adds about 0.001 nats of false information.
_MOST_ROUNDING = 0.05


class Family:
    """Any distribution of m independent entries. Its gradient is the score function's."""

    def __init__(self, law: Any, m: int) -> None:
        self.law, self.m = law, m

    def draw(self, law: Any, key: Array, u: Array) -> Array:
        if self._ends_of_counts() and hasattr(law, "total_count"):
            # numpyro's sampler fails on a float, even a whole one.
            law = copy.copy(law)
            vars(law).update(total_count=jnp.asarray(law.total_count).astype(int))
        return law.expand((self.m,)).sample(key)

    def log_prob(self, y: Array) -> Array:
        from bregmi.noise.transformed import with_true_supports

        # numpyro masks values off the support only where it validates, which is not under jit.
        support = self.law.support
        possible = support(y)
        inside = jnp.where(possible, y, hold(support.feasible_like(y)))
        return jnp.where(possible, with_true_supports(self.law).log_prob(inside), -jnp.inf)

    def centre(self) -> Array:
        """The mean, or else the location; NaN if there is neither."""
        try:
            mean = self.law.mean
        except NotImplementedError:
            mean = jnp.nan
        centre = jnp.where(jnp.isfinite(mean), mean, getattr(self.law, "loc", jnp.nan))
        return jnp.broadcast_to(centre, (self.m,))

    def is_valid(self) -> Array:
        are_whole = [(end == jnp.floor(end)).all() for end in self._ends_of_counts()]
        return jnp.array([self._has_valid_parameters(), self._is_precise(), *are_whole]).all()

    def _ends_of_counts(self) -> list[Array]:
        return _floats(self.law.support) if self.law.support.is_discrete else []

    def placing(self) -> list[Array]:
        """The floats that set which values a discrete law can take."""
        from bregmi.noise.transformed import transforms_of_counts

        return self._ends_of_counts() + _floats(transforms_of_counts(self.law))

    def _has_valid_parameters(self) -> Array:
        """numpyro's own constraints, closed at zero, so that a dark signal is allowed."""
        from numpyro.distributions.constraints import is_dependent

        valid = jnp.array(True)
        for name, constraint in self.law.arg_constraints.items():
            value = vars(self.law).get(name)
            if value is not None and not is_dependent(constraint):
                may_be_zero = self.law.support.is_discrete
                valid &= (constraint(value) | may_be_zero & constraint(value + _LEAST)).all()
        return valid

    def _is_precise(self) -> Array:
        if not self.law.support.is_discrete:
            return jnp.array(True)
        size = jnp.fmax(self.centre(), 1.0)
        return (epsilon(size) * size * jnp.log(size) < _MOST_ROUNDING).all()

    def statistic(self, y: Array) -> Array:
        return jnp.zeros_like(y)

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return offset

    def split(self, y: Array) -> tuple[Array, Array]:
        """`moved`, and `log_prob` with the parameters that `moved` covers held constant."""
        from bregmi.noise.transformed import moving_ends

        # The score function misses the motion of a support, so that slope is made NaN.
        ends = [jnp.nan * end.sum() for end in _floats(self.law.support) + self.placing()]
        return jnp.zeros_like(y), sum(ends, self.log_prob(y) + moving_ends(self.law))

    def slopes_of(self, function: Callable[[Array], Array], y: Array) -> Array:
        return jnp.zeros_like(y)


def _floats(tree: Any) -> list[Array]:
    leaves = map(jnp.asarray, jax.tree.leaves(tree))
    return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]


class _Continuous(Family):
    """y = loc + scale · ε, or its exponential."""

    names: tuple[str, ...] = ("loc", "scale")

    def statistic(self, y: Array) -> Array:
        return jax.grad(lambda y: self.law.log_prob(y).sum())(y)

    def moved(self, y: Array) -> Array:
        return self.law.loc + self.law.scale * hold((y - self.law.loc) / self.law.scale)

    def split(self, y: Array) -> tuple[Array, Array]:
        rest = copy.copy(self.law)
        vars(rest).update({name: hold(getattr(rest, name)) for name in self.names})
        return self.moved(y), rest.log_prob(y)

    def slopes_of(self, function: Callable[[Array], Array], y: Array) -> Array:
        return jax.grad(function)(y)


class _Scaled(_Continuous):
    """y = ε / rate, as the intensity of speckle is."""

    names = ("rate",)

    def moved(self, y: Array) -> Array:
        return y * hold(self.law.rate) / self.law.rate


class _Counts(Family):
    """Log-probabilities are products of Poisson ones (Loader, 2000), and exact at any count."""

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return log_ratio(offset, value, origin)

    def _is_precise(self) -> Array:
        return jnp.array(True)

    def slopes_of(self, function: Callable[[Array], Array], y: Array) -> Array:
        # One count past the support is never seen, so a function need not be finite there.
        return jnp.where(self.law.support(y + 1), differences(function, y), 0)


class _Poisson(_Counts):
    """g = rate and v = 1."""

    def draw(self, law: Any, key: Array, u: Array) -> Array:
        return poisson_quantile(u, law.rate)

    def log_prob(self, y: Array) -> Array:
        return poisson_log_prob(y, self.law.rate + _LEAST)

    def statistic(self, y: Array) -> Array:
        return jnp.broadcast_to(self.law.rate + _LEAST, y.shape)

    def split(self, y: Array) -> tuple[Array, Array]:
        return self.statistic(y), jnp.zeros_like(y)


class _Binomial(_Counts):
    """g = (n − y) p / (1 − p) and v = (n − y) / (1 − p), for n gates."""

    def __init__(self, law: Any, m: int) -> None:
        super().__init__(law, m)
        if "logits" in law.arg_constraints:
            self.hit, self.miss = jax.nn.sigmoid(law.logits), jax.nn.sigmoid(-law.logits)
        else:
            self.hit, self.miss = law.probs, 1 - law.probs
        self.gates = jnp.asarray(getattr(law, "total_count", 1), jnp.result_type(self.hit))
        # A probability that has rounded to 1 stands for any that is within the rounding.
        least_miss = _LEAST if "logits" in law.arg_constraints else epsilon(self.hit) / 8
        self.hit, self.miss = self.hit + _LEAST, self.miss + least_miss

    def log_prob(self, y: Array) -> Array:
        logs = _binomial_log_prob(y, jnp.maximum(self.gates - y, 0), self.hit, self.miss)
        return jnp.where(y <= self.gates, logs, -jnp.inf)

    def statistic(self, y: Array) -> Array:
        return jnp.maximum(self.gates - y, 1e-9) * (self.hit / self.miss)

    def split(self, y: Array) -> tuple[Array, Array]:
        # A number of gates has no derivative, so that slope is made NaN.
        return -hold(self.gates - y) * jnp.log(self.miss), jnp.nan * self.gates + 0 * y


class _NegativeBinomial(_Counts):
    """g = (y + r) μ / (r + μ) and v = (y + r) / (r + μ), for mean μ and concentration r."""

    def __init__(self, law: Any, m: int) -> None:
        super().__init__(law, m)
        self.size = jnp.asarray(law.concentration, jnp.result_type(1.0 * law.rate))
        self.mean = self.size / law.rate + _LEAST

    def _log_prob(self, y: Array, mean: Array) -> Array:
        total = self.size + mean
        logs = _binomial_log_prob(y, self.size, mean / total, self.size / total)
        return logs - jnp.log1p(y / self.size)

    def _has_valid_parameters(self) -> Array:
        return ((self.size > 0) & (self.mean >= 0)).all()

    def log_prob(self, y: Array) -> Array:
        return self._log_prob(y, self.mean)

    def statistic(self, y: Array) -> Array:
        return (y + self.size) * (self.mean / (self.size + self.mean))

    def split(self, y: Array) -> tuple[Array, Array]:
        size = hold(self.size)
        return (y + size) * jnp.log1p(self.mean / size), self._log_prob(y, hold(self.mean))


def _binomial_log_prob(hits: Array, misses: Array, hit: Array, miss: Array) -> Array:
    total = hits + misses
    both = poisson_log_prob(hits, total * hit) + poisson_log_prob(misses, total * miss)
    return both - poisson_log_prob(total, total)


_FAMILIES = {
    _Continuous: "Normal StudentT Cauchy Laplace AsymmetricLaplace SoftLaplace Logistic Gumbel",
    _Scaled: "Gamma Exponential",
    _Poisson: "Poisson",
    _Binomial: "BinomialProbs BinomialLogits BernoulliProbs BernoulliLogits",
    _NegativeBinomial: (
        "GammaPoisson NegativeBinomial2 NegativeBinomialProbs NegativeBinomialLogits"
    ),
}


def family_of(law: Any, m: int) -> Family:
    """The rule for a distribution of `m` measurements."""
    import numpyro.distributions as dist

    if not isinstance(law, dist.Distribution):
        raise ValueError(f"likelihood must return a numpyro distribution, not {type(law).__name__}")
    if law.shape() != (m,):
        raise ValueError(f"likelihood must give {m} measurements, but it draws {law.shape()}")
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist
    if law.event_shape:
        raise ValueError(f"likelihood must have independent entries, unlike a {type(law).__name__}")
    for family, names in _FAMILIES.items():
        if type(law) in [getattr(dist, name) for name in names.split()]:
            return family(law, m)
    return Family(law, m)
