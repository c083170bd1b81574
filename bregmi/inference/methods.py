"""The ways to compute a posterior, best first.

Each runs as `run(channel, prior, target) -> Conditioner`, under `jit`.
"""

import functools

from bregmi.inference.exact import gaussian_sources, poisson_atoms
from bregmi.inference.importance import importance, prior_draws
from bregmi.inference.interference import with_input_noise
from bregmi.inference.laplace import laplace
from bregmi.inference.nuts import nuts
from bregmi.inference.sensor import has_draws, has_latents
from bregmi.inference.support import Method, has_finite_rates, has_gaussian_output
from bregmi.inference.topics import has_topics, topics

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
