"""The ways to compute a posterior, best first.

Each runs as `run(channel, prior, target) -> Conditioner`, under `jit`.
"""

import functools

from bregmi.conditioners.gaussians import gaussian_sources, poisson_atoms
from bregmi.conditioners.importance import importance, prior_draws
from bregmi.conditioners.input_noise import with_input_noise
from bregmi.conditioners.laplace import laplace
from bregmi.conditioners.nuts import nuts
from bregmi.conditioners.topics import has_topics, topics
from bregmi.inference.sensor import has_draws, has_latents
from bregmi.inference.support import Method, has_finite_rates, has_gaussian_output

METHODS = (
    Method("exact", has_gaussian_output, gaussian_sources),
    Method("exact", has_finite_rates, poisson_atoms),
    Method("exact", has_topics, topics),
    Method("adaptive", has_latents, with_input_noise(functools.partial(importance, anneals=True))),
    Method("importance", has_latents, with_input_noise(importance)),
    Method("prior_draws", has_draws, with_input_noise(prior_draws)),
    Method("laplace", has_latents, with_input_noise(laplace), automatic=False),
    Method("wang", has_latents, with_input_noise(laplace), automatic=False),
    Method("nuts", has_latents, with_input_noise(nuts), automatic=False),
)
