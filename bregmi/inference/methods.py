"""The ways to compute a posterior, best first.

Each runs as `run(channel, prior, target) -> Conditioner`, under `jit`.
"""

from bregmi.inference.exact import gaussian_sources, poisson_atoms
from bregmi.inference.importance import importance, prior_draws
from bregmi.inference.sensor import has_draws, has_latents
from bregmi.inference.support import Method, has_finite_rates, has_gaussian_output

METHODS = (
    Method("exact", has_gaussian_output, gaussian_sources),
    Method("exact", has_finite_rates, poisson_atoms),
    Method("importance", has_latents, importance),
    Method("prior_draws", has_draws, prior_draws),
)
