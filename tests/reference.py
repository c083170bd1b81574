"""The problems of reference.json, whose exact answers come from enumeration or quadrature."""

import json
from pathlib import Path

import jax
import numpy as np

import bregmi as bm

CASES = {c["name"]: c for c in json.loads(Path(__file__).with_name("reference.json").read_text())}
_PRIORS = {
    "discrete": "Discrete",
    "gaussian_mixture": "GaussianMixture",
    "lognormal_mixture": "LogNormalMixture",
    "gamma_topics": "GammaTopics",
}


def names(*priors):
    """The information cases whose prior is of one of these kinds."""
    return [n for n, c in CASES.items() if c["prior"]["kind"] in priors and "prior_q" not in c]


def array(value):
    if isinstance(value, dict):
        return np.array(value["re"]) + 1j * np.array(value["im"])
    return np.array(value)


def prior_of(spec):
    if spec is None:
        return None
    fields = {name: array(value) for name, value in spec.items() if name != "kind"}
    return getattr(bm, _PRIORS[spec["kind"]])(**fields)


def problem(name):
    """The case's channel, prior and target."""
    case = CASES[name]
    spec, phi = case["channel"], array(case["phi"])
    if spec["kind"] == "poisson":
        channel = bm.PoissonChannel(phi, spec["dark_current"])
    else:
        noise = array(spec["noise_cov"]), array(spec["noise_mean"]), prior_of(spec["input_noise"])
        channel = bm.GaussianChannel(phi, *noise)
    return channel, prior_of(case["prior"]), case["target"]


def over_keys(function, count=32):
    """The mean of `function(key)` over keys, and its standard error."""
    draws = jax.jit(lambda keys: jax.lax.map(function, keys))(
        jax.random.split(jax.random.key(0), count)
    )
    draws = jax.tree.map(np.asarray, draws)
    stderr = jax.tree.map(lambda x: x.std(0, ddof=1) / count**0.5, draws)
    return jax.tree.map(lambda x: x.mean(0), draws), stderr


def assert_within(actual, expected, stderr, rounding=0.0):
    """Within five standard errors, plus `rounding` of the largest expected entry."""
    expected = np.asarray(expected)
    error = np.abs(np.asarray(actual) - expected)
    allowed = 5 * np.asarray(stderr) + rounding * np.abs(expected).max()
    assert np.all(error <= allowed), f"error {error} exceeds {allowed}; expected {expected}"
