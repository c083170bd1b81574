"""Which few linear measurements keep the most information?"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

# Names load on first use, so that the command line can answer --help or Ctrl-C before JAX starts.
if TYPE_CHECKING:
    from bregmi import constraints
    from bregmi.binary import BinaryDesign, LogisticLink, Micromirrors, design_binary, design_masks
    from bregmi.channels import (
        CameraChannel,
        Channel,
        GaussianChannel,
        LikelihoodChannel,
        PoissonChannel,
        Simulation,
        simulate,
    )
    from bregmi.core.covariance import LowRank
    from bregmi.inference import (
        Estimate,
        Posterior,
        estimate,
        mmse_matrix,
        mutual_information,
        posterior,
        variational_information,
    )
    from bregmi.online import Experiment, OnlineSimulation, simulate_online
    from bregmi.optimize import Design, History, design
    from bregmi.priors import (
        Discrete,
        GammaTopics,
        GaussianMixture,
        LogNormalMixture,
        Mixture,
        Prior,
        to_numpyro,
    )
    from bregmi.storage import load, save
    from bregmi.theory import (
        bregman_generator,
        bregman_matrix,
        bregman_risk,
        conditional_mean,
        curve_length,
        dual_bregman_matrix,
        expected_bregman,
        information_metric,
        legendre_conjugate,
        local_metric,
        mirror_descent,
        precedes,
        relative_entropy,
    )

__version__ = "0.1.0"

__all__ = [
    "BinaryDesign",
    "CameraChannel",
    "Channel",
    "Design",
    "Discrete",
    "Estimate",
    "Experiment",
    "GammaTopics",
    "GaussianChannel",
    "GaussianMixture",
    "History",
    "LikelihoodChannel",
    "LogNormalMixture",
    "LogisticLink",
    "LowRank",
    "Micromirrors",
    "Mixture",
    "OnlineSimulation",
    "PoissonChannel",
    "Posterior",
    "Prior",
    "Simulation",
    "bregman_generator",
    "bregman_matrix",
    "bregman_risk",
    "conditional_mean",
    "constraints",
    "curve_length",
    "design",
    "design_binary",
    "design_masks",
    "dual_bregman_matrix",
    "estimate",
    "expected_bregman",
    "information_metric",
    "legendre_conjugate",
    "load",
    "local_metric",
    "mirror_descent",
    "mmse_matrix",
    "mutual_information",
    "posterior",
    "precedes",
    "relative_entropy",
    "save",
    "simulate",
    "simulate_online",
    "to_numpyro",
    "variational_information",
]

_HOMES = (
    *("priors", "channels", "core.covariance", "inference"),
    *("optimize", "binary", "online", "storage", "theory"),
)


def _load(name: str) -> Any:
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})


if not TYPE_CHECKING:  # a type checker would take every misspelling for a name
    __getattr__ = _load
