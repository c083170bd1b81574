"""Priors as numpyro distributions."""

from typing import Any

import jax.numpy as jnp

from bregmi.core import covariance
from bregmi.core.numerics import common_dtype
from bregmi.priors.base import Prior
from bregmi.priors.discrete import Discrete
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.lognormal import LogNormalMixture
from bregmi.priors.mixture import Mixture
from bregmi.priors.topics import GammaTopics


def to_numpyro(prior: Prior) -> Any:
    """The law of X as a numpyro mixture with events of shape (n,). It has no labels.

    numpyro's normals need covariances that are real and not singular.
    """
    import numpyro.distributions as dist

    if not isinstance(prior, Prior) or common_dtype(prior).kind == "c":
        raise ValueError("prior must be a real bregmi prior; numpyro has no complex distributions")
    mixing = dist.Categorical(prior.weights / prior.weights.sum())
    if isinstance(prior, Mixture) and isinstance(prior.distributions, tuple):
        laws = [_as_vector(law, ()) for law in prior.distributions]
        return dist.MixtureGeneral(mixing, laws, support=dist.constraints.real_vector)
    return dist.MixtureSameFamily(mixing, _components(prior))


def _components(prior: Prior) -> Any:
    import numpyro.distributions as dist

    if isinstance(prior, Discrete):
        return dist.Delta(prior.atoms, event_dim=1)
    if isinstance(prior, LogNormalMixture):
        return dist.TransformedDistribution(
            _components(prior.logarithm), dist.transforms.ExpTransform()
        )
    if isinstance(prior, GaussianMixture):
        covs, n = prior.covs, prior.dimension
        if isinstance(covs, covariance.LowRank):
            diagonal = covariance.square_roots(covs, n)[1] ** 2
            return dist.LowRankMultivariateNormal(prior.means, covs.factors, diagonal)
        if covs.ndim == 3:
            return dist.MultivariateNormal(prior.means, covs)
        return dist.Normal(prior.means, jnp.sqrt(covariance.variances(covs, n))).to_event(1)
    if isinstance(prior, GammaTopics):
        from bregmi.priors.ray import Ray

        return Ray(dist.Gamma(prior.shape, prior.rate).expand(prior.weights.shape), prior.profiles)
    if isinstance(prior, Mixture):
        return _as_vector(prior.distributions, prior.weights.shape)
    raise ValueError(f"a {type(prior).__name__} has no numpyro form")


def _as_vector(law: Any, batch: tuple[int, ...]) -> Any:
    import numpyro.distributions as dist

    if law.shape() == batch:
        reshape = dist.transforms.ReshapeTransform((1,), ())
        return dist.TransformedDistribution(law, reshape)
    return law if law.event_shape else law.to_event(1)
