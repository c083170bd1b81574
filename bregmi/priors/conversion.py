"""Priors as numpyro distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core import checks, covariance
from bregmi.core.numerics import common_dtype
from bregmi.priors.base import Prior
from bregmi.priors.discrete import Discrete
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.lognormal import LogNormalMixture
from bregmi.priors.mixture import Mixture
from bregmi.priors.topics import GammaTopics

_SINGULAR = (
    "covs must not be singular, as numpyro's normals need a density in every direction; add a "
    "small variance to their diagonals, or draw with prior.sample"
)


def to_numpyro(prior: Prior) -> Any:
    """The law of X as a numpyro mixture with events of shape (n,). It has no labels.

    Complex priors and singular covariances are refused. Atoms, topics and other laws that NUTS
    cannot explore give draws, but raise the reason when a sampler takes them as latent variables.
    """
    import numpyro.distributions as dist

    from bregmi.priors.supports import Component, SupportedMixture, joint_support

    if not isinstance(prior, Prior) or common_dtype(prior).kind == "c":
        raise ValueError("prior must be a real bregmi prior; numpyro has no complex distributions")
    # A concrete prior keeps its checks inside a model that numpyro compiles.
    with jax.ensure_compile_time_eval():
        mixing = dist.Categorical(prior.weights / prior.weights.sum())
        if not isinstance(prior, Mixture):
            return SupportedMixture(mixing, *_components_and_support(prior))
        laws, n = prior.distributions, prior.dimension
        if isinstance(laws, tuple):
            components = [Component(law, (), n) for law in laws]
            return dist.MixtureGeneral(mixing, components, support=joint_support(laws, n))
        batched = Component(laws, prior.weights.shape, n)
        return SupportedMixture(mixing, batched, joint_support([laws], n))


def _components_and_support(prior: Prior) -> tuple[Any, Any]:
    import numpyro.distributions as dist

    from bregmi.priors.ray import Ray
    from bregmi.priors.supports import Refusal

    positive = dist.constraints.independent(dist.constraints.positive, 1)
    if isinstance(prior, Discrete):
        return dist.Delta(prior.atoms, event_dim=1), Refusal("atoms have no density")
    if isinstance(prior, GaussianMixture):
        return _normals(prior), dist.constraints.real_vector
    if isinstance(prior, LogNormalMixture):
        exp = dist.transforms.ExpTransform()
        return dist.TransformedDistribution(_normals(prior.logarithm), exp), positive
    if isinstance(prior, GammaTopics):
        rays = Ray(dist.Gamma(prior.shape, prior.rate).expand(prior.weights.shape), prior.profiles)
        refusal = Refusal("topics lie on rays, which have no density among several features")
        return rays, positive if prior.dimension == 1 else refusal
    raise ValueError(f"a {type(prior).__name__} has no numpyro form")


def _normals(prior: GaussianMixture) -> Any:
    import numpyro.distributions as dist

    covs, n = prior.covs, prior.dimension
    if isinstance(covs, covariance.LowRank):
        diagonal = covariance.own_variances(covs, n)
        known = checks.concrete(diagonal)
        if known is None or known.all():
            return dist.LowRankMultivariateNormal(prior.means, covs.factors, diagonal)
        # numpyro's low-rank normal divides by the diagonal. Factors may still fill its zeros.
        if (known == 0).sum(1).max() > covs.factors.shape[-1]:
            raise ValueError(_SINGULAR)
        covs = covariance.dense(covs, n)
    if _is_singular(covs):
        raise ValueError(_SINGULAR)
    if covs.ndim == 3:
        return dist.MultivariateNormal(prior.means, covs)
    return dist.Normal(prior.means, jnp.sqrt(covariance.variances(covs, n))).to_event(1)


def _is_singular(covs: Array) -> bool:
    """Whether concrete variances or full matrices are singular to rounding, in any units."""
    values = checks.concrete(covs)
    if values is None:
        return False
    variances = np.diagonal(values, axis1=1, axis2=2) if values.ndim == 3 else values
    if values.ndim < 3 or not variances.all():
        return not variances.all()
    scale = np.sqrt(variances.astype(float))
    least = np.linalg.eigvalsh(values / scale[:, None] / scale[..., None]).min()
    return bool(least < 4 * np.finfo(values.dtype).eps * values.shape[-1] ** 0.5)
