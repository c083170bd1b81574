"""numpyro distributions as functions of standard normals, which lets proposals adapt to them.

Any scalar with a density has such a form, from its table of quantiles. Vectors are listed here,
along with the Gamma's relatives, whose small shapes put mass below the range of float32.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from bregmi.core.factor import factorize
from bregmi.priors.gamma import log_gamma_at, quantile_table
from bregmi.priors.quantiles import beta_quantile_function, quantile_function

# These have a continuous support, but part of their probability is not in a density.
_WITH_ATOMS = "Hurdle ZeroInflated Censored Masked Improper"


class Form(NamedTuple):
    """`prepare()` is a function from normals of this `shape` to one draw."""

    shape: tuple[int, ...]
    prepare: Callable[[], Partial]


def normal_form(law: Any) -> Form | None:
    """None for a distribution that is known only through its sampler."""
    import numpyro.distributions as dist

    # A subclass that brings its own sampler is another distribution.
    sampler = type(law).sample
    if isinstance(law, dist.Independent):
        return normal_form(law.base_dist)
    if isinstance(law, dist.ExpandedDistribution):
        base = normal_form(law.base_dist)
        kept = len(law.base_dist.batch_shape)
        return base and base._replace(shape=law.batch_shape + base.shape[kept:])
    # Folding is not one to one, which would give every posterior two modes.
    is_mapped = sampler is dist.TransformedDistribution.sample
    if is_mapped and not isinstance(law, dist.FoldedDistribution):
        inner = normal_form(law.base_dist)
        return inner and Form(
            inner.shape, lambda: Partial(_mapped, inner.prepare(), law.transforms)
        )
    if sampler is dist.GaussianCopula.sample and _has_density(margins := law.marginal_dist):
        return Form(
            law.shape(), lambda: Partial(_copula, quantile_function(margins), law.base_dist)
        )
    if sampler is dist.Beta.sample:
        return Form(
            law.batch_shape, lambda: beta_quantile_function(law.concentration1, law.concentration0)
        )
    if sampler is dist.CAR.sample and not law.is_sparse:
        return Form(
            law.shape(),
            lambda: Partial(_by_precision, law.loc, factorize(law.precision_matrix).whitener),
        )
    if sampler in _families():
        trailing, function, shapes = _families()[sampler]
        return Form(
            law.batch_shape + trailing(law),
            lambda: Partial(function, law, *(quantile_table(1.0 * each) for each in shapes(law))),
        )
    return Form(law.batch_shape, lambda: quantile_function(law)) if _has_density(law) else None


def _has_density(law: Any) -> bool:
    """Whether `law` is a scalar with a density on a support that numpyro can map to the line."""
    import numpyro.distributions as dist

    def is_plain(part: Any) -> bool:
        named = any(word in type(part).__name__ for word in _WITH_ATOMS.split())
        return not (named or isinstance(part, dist.Delta) or part.support.is_discrete)

    inner = getattr(law, "component_distributions", [getattr(law, "component_distribution", law)])
    if law.event_shape or type(law).log_prob is dist.Distribution.log_prob:
        return False
    try:
        dist.biject_to(law.support)
    except NotImplementedError:
        return False
    return all(map(is_plain, [law, *inner]))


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
        dist.MultivariateStudentT: (
            lambda d: (d.event_shape[0] + 1,),
            _multivariate_student,
            lambda d: [d.df / 2],
        ),
        dist.Levy: (event, _levy, lambda d: [jnp.full_like(1.0 * d.scale, 0.5)]),
        dist.GaussianRandomWalk: (event, _random_walk, none),
        dist.ProjectedNormal: (event, _projected_normal, none),
    }
    return {family.sample: entry for family, entry in families.items()}


def _mapped(base: Partial, transforms: list, normals: Array) -> Array:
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


def _multivariate_student(law: Any, table: Array, normals: Array) -> Array:
    spread = jnp.sqrt(law.df / 2) * jnp.exp(-log_gamma_at(table, normals[..., -1]) / 2)
    return _multivariate_normal(law, normals[..., :-1] * spread[..., None])


def _random_walk(law: Any, normals: Array) -> Array:
    return jnp.cumsum(normals, -1) * jnp.expand_dims(law.scale, -1)


def _projected_normal(law: Any, normals: Array) -> Array:
    x = law.concentration + normals
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-12)


def _copula(margins: Partial, correlated: Any, normals: Array) -> Array:
    return margins(_multivariate_normal(correlated, normals))


def _by_precision(loc: Array, whitener: Array, normals: Array) -> Array:
    return loc + jnp.einsum("...r,...rn->...n", normals, whitener)


def _levy(law: Any, table: Array, normals: Array) -> Array:
    return law.loc + law.scale / 2 * jnp.exp(-log_gamma_at(table, normals))
