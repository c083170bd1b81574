"""Priors as numpyro distributions."""

from typing import Any

import jax

from bregmi.core.numerics import common_dtype
from bregmi.priors.base import Prior


def to_numpyro(prior: Prior) -> Any:
    """The law of X as a numpyro mixture with events of shape (n,). It has no labels.

    Complex priors and singular covariances are refused. Atoms, topics and other laws that NUTS
    cannot explore give draws, but raise the reason when a sampler takes them as latent variables.
    """
    if not isinstance(prior, Prior) or common_dtype(prior).kind == "c":
        raise ValueError("prior must be a real bregmi prior; numpyro has no complex distributions")
    # A concrete prior keeps its checks inside a model that numpyro compiles.
    with jax.ensure_compile_time_eval():
        return prior.as_numpyro()
