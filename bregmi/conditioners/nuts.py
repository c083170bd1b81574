"""numpyro's No-U-Turn sampler within each component, as a slow reference."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.conditioners.importance import WeightedSamples, importance, latent_shape
from bregmi.conditioners.laplace import model
from bregmi.conditioners.proposal import decode_all
from bregmi.inference.sensor import sensor_of
from bregmi.priors import Prior

_WARM_UP, _DRAWS = 500, 2000


def nuts(channel: Channel, prior: Prior, target: str) -> Conditioner:
    """A chain gives no evidence, so the components are weighed by the default method."""
    from numpyro.infer import MCMC, NUTS, init_to_value

    sensor, frame = sensor_of(channel)
    decode, shape = prior.decoder(), latent_shape(prior)
    weigh, width = importance(channel, prior, target, anneals=True)

    def condition(key: Array, y: Array) -> Belief:
        chain_key, weight_key = jax.random.split(key)
        start = init_to_value(values={"latents": jnp.zeros(shape, y.dtype)})
        kernel = NUTS(lambda: model(sensor, decode, shape, frame(y)), init_strategy=start)
        chain = MCMC(kernel, num_warmup=_WARM_UP, num_samples=_DRAWS, progress_bar=False)
        chain.run(chain_key)
        x = decode_all(decode, chain.get_samples()["latents"].swapaxes(0, 1))
        weighed = weigh(weight_key, y)
        logs = jnp.log(weighed.component_probs / jnp.where(prior.weights > 0, prior.weights, 1))
        divergences = chain.get_extra_fields()["diverging"].sum()
        logs = jnp.broadcast_to(logs[:, None], x.shape[:2])
        return WeightedSamples(prior, x, logs, weighed.log_evidence, divergences=divergences)

    return condition, width + _DRAWS * shape[0] * (shape[1] + prior.dimension)
