"""numpyro distributions as functions of standard normals, which lets proposals adapt to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from bregmi.core.numerics import epsilon
from bregmi.priors.gamma import log_gamma_at, quantile_table

_BY_QUANTILE = (
    "AsymmetricLaplace Cauchy Exponential Gompertz Gumbel HalfCauchy HalfNormal Laplace Logistic "
    "SoftLaplace Uniform"
)


class Form(NamedTuple):
    """`prepare()` is a function from normals of this `shape` to one draw."""

    shape: tuple[int, ...]
    prepare: Callable[[], Partial]


def normal_form(law: Any) -> Form | None:
    """None for a distribution that is known only through its sampler."""
    import numpyro.distributions as dist

    if isinstance(law, dist.Independent | dist.ExpandedDistribution | dist.TransformedDistribution):
        if (base := normal_form(law.base_dist)) is None:
            return None
        if isinstance(law, dist.Independent):
            return base
        if isinstance(law, dist.ExpandedDistribution):
            return base._replace(
                shape=law.batch_shape + base.shape[len(law.base_dist.batch_shape) :]
            )
        if type(law).sample is not dist.TransformedDistribution.sample:
            return None
        return Form(base.shape, lambda: Partial(_transformed, base.prepare(), law.transforms))
    # A subclass that brings its own sampler is another distribution.
    known = _families().get(type(law).sample)
    if known is None:
        return None
    trailing, function, shapes = known
    return Form(
        law.batch_shape + trailing(law),
        lambda: Partial(function, law, *(quantile_table(1.0 * each) for each in shapes(law))),
    )


@functools.cache
def _families() -> dict[Callable, tuple[Callable, Callable, Callable]]:
    """By sampler: the normals for one event, the draw, and the shapes of any Gamma variables."""
    import numpyro.distributions as dist

    def event(law: Any) -> tuple:
        return law.event_shape

    def none(law: Any) -> tuple:
        return ()

    families: dict[Any, tuple[Callable, Callable, Callable]] = {
        dist.Normal: (event, _normal, none),
        dist.Delta: (event, _delta, none),
        dist.MultivariateNormal: (event, _multivariate_normal, none),
        dist.LowRankMultivariateNormal: (
            lambda d: (sum(d.cov_factor.shape[-2:]),),
            _low_rank,
            none,
        ),
        dist.Gamma: (event, _gamma, lambda d: [d.concentration]),
        dist.Dirichlet: (event, _dirichlet, lambda d: [d.concentration]),
        dist.Beta: (lambda _: (2,), _beta, lambda d: [d.concentration1, d.concentration0]),
        dist.StudentT: (lambda _: (2,), _student, lambda d: [d.df / 2]),
    }
    families |= {getattr(dist, name): (event, _quantile, none) for name in _BY_QUANTILE.split()}
    return {family.sample: entry for family, entry in families.items()}


def _transformed(base: Partial, transforms: list, normals: Array) -> Array:
    return functools.reduce(lambda x, transform: transform(x), transforms, base(normals))


def _normal(law: Any, normals: Array) -> Array:
    return law.loc + normals * law.scale


def _delta(law: Any, normals: Array) -> Array:
    return law.v + 0 * normals


def _multivariate_normal(law: Any, normals: Array) -> Array:
    return law.loc + jnp.einsum("...r,...nr->...n", normals, law.scale_tril)


def _low_rank(law: Any, normals: Array) -> Array:
    own, shared = jnp.split(normals, law.event_shape, -1)
    shared = jnp.einsum("...r,...nr->...n", shared, law.cov_factor)
    return law.loc + own * jnp.sqrt(law.cov_diag) + shared


def _gamma(law: Any, table: Array, normals: Array) -> Array:
    return jnp.exp(log_gamma_at(table, normals)) / law.rate


def _dirichlet(law: Any, table: Array, normals: Array) -> Array:
    return jax.nn.softmax(log_gamma_at(table, normals))


def _beta(law: Any, first: Array, second: Array, normals: Array) -> Array:
    return jax.nn.sigmoid(
        log_gamma_at(first, normals[..., 0]) - log_gamma_at(second, normals[..., 1])
    )


def _student(law: Any, table: Array, normals: Array) -> Array:
    spread = jnp.sqrt(law.df / 2) * jnp.exp(-log_gamma_at(table, normals[..., 1]) / 2)
    return law.loc + normals[..., 0] * spread * law.scale


def _quantile(law: Any, normals: Array) -> Array:
    least = epsilon(normals)
    return law.icdf(jnp.clip(jax.scipy.special.ndtr(normals), least, 1 - least))
