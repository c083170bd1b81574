"""Every parameter's gradient, against autodiff of information computed from its definition."""

import numpy as np
import pytest
from quadrature import float_gradient, in_float64, information
from reference import assert_within, over_keys

import bregmi as bm

N = 3


def normal(rng, *shape, circular=False):
    real = rng.normal(size=shape)
    return (real + 1j * rng.normal(size=shape)) / 2**0.5 if circular else real


def source(rng, form, count, classes, circular=False):
    weights = rng.dirichlet(np.full(count, 8.0))
    labels = None if classes is None else np.arange(count) % classes
    means = normal(rng, count, N, circular=circular)
    if form == "atoms":
        return bm.Discrete(weights, means, labels)
    factors = 0.5 * normal(rng, count, N, 2, circular=circular)
    variances = rng.uniform(0.2, 0.8, (count, N))
    covs = {
        "full": factors @ factors.conj().swapaxes(1, 2) + 0.2 * np.eye(N),
        "diagonal": variances,
        "isotropic": variances[:, 0],
        "low_rank": bm.LowRank(factors, variances),
    }
    return bm.GaussianMixture(weights, means, covs[form], labels)


def gaussian(signal, nuisance=None, noise="full", circular=False):
    rng = np.random.default_rng(0)
    phi = 0.55 * normal(rng, 1 if circular else 2, N, circular=circular)
    noise_cov = {"full": [[0.6, 0.2], [0.2, 0.9]], "diagonal": [0.5, 0.8], "scalar": 0.6}[noise]
    nuisance = nuisance and source(rng, *nuisance, None, circular)
    return bm.GaussianChannel(phi, noise_cov, 0.3, nuisance), source(rng, *signal, circular)


def poisson(count, classes, dark_current):
    rng = np.random.default_rng(0)
    labels = None if classes is None else np.arange(count) % classes
    atoms = rng.uniform(0, 3, (count, N))
    prior = bm.Discrete(rng.dirichlet(np.full(count, 8.0)), atoms, labels)
    return bm.PoissonChannel(rng.uniform(0, 1, (2, N)), dark_current), prior


# Many components (over 8 for each class) and many atoms (over 128 entries) take other code paths.
PROBLEMS = {
    "one Gaussian each": lambda: gaussian(("full", 1, None), ("diagonal", 1), "diagonal"),
    "few components": lambda: gaussian(("full", 3, 2), ("low_rank", 2)),
    "many components": lambda: gaussian(("diagonal", 10, 2), ("isotropic", 2), "scalar"),
    "no input noise": lambda: gaussian(("low_rank", 3, None)),
    "few atoms": lambda: gaussian(("atoms", 4, 2), ("full", 1)),
    "many atoms": lambda: gaussian(("atoms", 70, 3)),
    "atoms in a mixture": lambda: gaussian(("atoms", 3, 2), ("full", 2)),
    "complex": lambda: gaussian(("full", 3, 2), ("low_rank", 2), "scalar", True),
    "complex atoms": lambda: gaussian(("atoms", 4, 2), None, "scalar", True),
    "few rates": lambda: poisson(4, 2, [0.3, 0.1]),
    "many rates": lambda: poisson(70, 3, 0.2),
}
CASES = [
    ("one Gaussian each", "signal"),
    ("few components", "signal"),
    ("few components", "class"),
    ("many components", "class"),
    ("many components", "nuisance"),
    ("no input noise", "signal"),
    ("few atoms", "class"),
    ("many atoms", "signal"),
    ("atoms in a mixture", "nuisance"),
    ("complex", "class"),
    ("complex atoms", "signal"),
    ("few rates", "signal"),
    ("many rates", "class"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), CASES)
def test_gradient_in_every_parameter(name, target):
    problem = PROBLEMS[name]()
    exact = in_float64(lambda p: information(*p, target), problem)

    def estimated(key):
        return float_gradient(
            lambda p: bm.mutual_information(key, *p, target=target, num_samples=4096), problem
        )

    (value, gradient), (value_error, errors) = over_keys(estimated)
    assert_within(value, exact[0], value_error + 1e-7, 1e-5)
    assert gradient.keys() == exact[1].keys()
    for leaf, expected in exact[1].items():
        assert errors[leaf].max() <= 0.03 * np.abs(expected).max() + 2e-5, f"{leaf} is too noisy"
        assert_within(gradient[leaf], expected, errors[leaf] + 2e-7, 1e-4)
