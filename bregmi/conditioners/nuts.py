"""numpyro's No-U-Turn sampler within each component, as a slow reference."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.conditioners.importance import from_proposal
from bregmi.conditioners.laplace import numpyro_model
from bregmi.conditioners.latents import LatentModel
from bregmi.priors import Prior

_WARM_UP, _DRAWS = 500, 2000


def nuts(channel: Channel, prior: Prior, target: str) -> Conditioner:
    """A chain gives no evidence, so the components are weighed by the default method."""
    from numpyro.infer import MCMC, NUTS, init_to_value

    model = LatentModel.of(channel, prior)
    shape, (weigh, width) = model.shape, from_proposal(channel, prior, target, anneals=True)

    def condition(key: Array, y: Array) -> Belief:
        chain_key, weight_key = jax.random.split(key)
        start = init_to_value(values={"latents": jnp.zeros(shape, y.dtype)})
        kernel = NUTS(lambda: numpyro_model(model, model.form.standardize(y)), init_strategy=start)
        chain = MCMC(kernel, num_warmup=_WARM_UP, num_samples=_DRAWS, progress_bar=False)
        chain.run(chain_key)
        x = model.signals(chain.get_samples()["latents"].swapaxes(0, 1))
        weighed = weigh(weight_key, y)
        logs = jnp.broadcast_to(jnp.log(weighed.component_probs / _DRAWS)[:, None], x.shape[:2])
        divergences = chain.get_extra_fields()["diverging"].sum()
        resolved = weighed.diagnostics()["resolved"]
        return WeightedSamples(
            x, logs, weighed.log_evidence, divergences=divergences, resolved=resolved
        )

    return Conditioner(condition, width + _DRAWS * shape[0] * (shape[1] + prior.dimension))
