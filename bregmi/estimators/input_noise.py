"""Information about one of two added sources, where the signal's prior is continuous.

For a target T that is X or N, I(T;Y) = h(Y) − h(Y with T held at zero). Each entropy is that of the
Gaussian noise plus the information about all that is not in it. The two take the same random
numbers, so their errors cancel as the target gets weak, and a small leak keeps its accuracy.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.conditioners.input_noise import in_measurements, needs_joint
from bregmi.core.draws import Plan
from bregmi.core.factor import factorize
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import pilot_key
from bregmi.estimators.result import Estimate, standard_error
from bregmi.estimators.sampled import Control
from bregmi.priors import Prior

# The harder entropy's bias must be under this share of a rough value of the difference, or under
# the floor, in nats. A tighter one refuses more problems. The other entropy is not judged.
_MOST_BIAS, _BIAS_FLOOR = 0.1, 1e-3


def with_input_noise(method: Callable[..., tuple[Estimate, Array]]) -> Callable[..., Estimate]:
    """Extend a sampling method to mixtures of input noise, and to the nuisance."""

    def run(key: Array, channel: Any, prior: Prior, target: str, plan: Plan) -> Estimate:
        if not needs_joint(channel, target):
            return method(key, channel, prior, target, plan, Control())[0]
        if target == "class":
            return method(key, *in_measurements(channel, prior), target, plan, Control())[0]
        rough = _as_if_gaussian(*jax.lax.stop_gradient((channel, prior)), target)
        tolerance = jnp.fmax(_MOST_BIAS * rough, _BIAS_FLOOR)
        # The harder problem comes first, and picks the sampler for both.
        scales = (0, 1) if target == "nuisance" else (1, 0)
        # Negating Φ mirrors a Gaussian nuisance, which cancels the noise that is linear in it.
        signs = (1, -1) if len(channel.input_noise.weights) == 1 else (1,)
        one = Plan(-(-plan.per_replicate // len(signs)), 1, plan.mesh)

        def entropy(turn: Array, run: tuple[Array, ...]) -> tuple[Array, tuple[Estimate, Array]]:
            key, sign, scale = run
            mirrored = unchecked_replace(channel, phi=sign * channel.phi)
            direct, sources = _with_target_scaled(mirrored, prior, target, scale)
            control = Control(tolerance, jnp.where((scale == scales[0]) & (sign > 0), -1, turn))
            information, turn = method(key, direct, sources, "signal", one, control)
            return turn, (information, -direct.standard_form().log_jacobian)

        replicate, *factors = np.array(
            list(itertools.product(range(plan.replicates), signs, scales))
        ).T
        runs = jax.random.split(key, plan.replicates)[replicate], *jnp.array(factors, rough.dtype)
        results = jax.lax.scan(entropy, jnp.zeros((), int), runs)[1]
        terms, entropies = jax.tree.map(lambda leaf: leaf.reshape(-1, len(signs), 2).T, results)
        return _difference(terms, entropies, scales.index(1))

    return run


def _with_target_scaled(channel: Any, prior: Prior, target: str, scale: Array) -> tuple[Any, Prior]:
    """The problem with the target times 0 or 1, and with no mixture of input noise."""
    noise = channel.input_noise
    if target == "nuisance":
        means, covs = jax.tree.map(lambda leaf: scale * leaf, (noise.means, noise.covs))
        channel = unchecked_replace(
            channel, input_noise=unchecked_replace(noise, means=means, covs=covs)
        )
    if len(noise.weights) == 1:
        return channel, prior
    wide, joint = in_measurements(channel, prior)
    is_target = (jnp.arange(joint.dimension) < prior.dimension) & (target == "signal")
    return unchecked_replace(wide, phi=wide.phi * jnp.where(is_target, scale, 1)), joint


def _as_if_gaussian(channel: Any, prior: Prior, target: str) -> Array:
    """The information if each source were one Gaussian with its covariance."""

    def covariance(source: Prior) -> Array:
        seen = source.sample_each(pilot_key(), 256) @ channel.phi.T
        seen -= source.weights @ seen.mean(1)
        return jnp.einsum("k,ksi,ksj->ij", source.weights, seen, seen) / 256

    signal, noise = covariance(prior), covariance(channel.input_noise)
    rest = channel.noise_matrix + (noise if target == "signal" else signal)
    logs = factorize(jnp.stack([channel.noise_matrix + signal + noise, rest])).half_logdet
    return logs[0] - logs[1]


def _difference(terms: Estimate, noise_entropies: Array, whole: int) -> Estimate:
    """Of terms (2, signs, replicates), the row `whole` has the target.

    Noise below zero is cut, but not its slope.
    """

    def less(first: Array, second: Array) -> Array:
        return (
            first[whole] - second[1 - whole] + (noise_entropies[whole] - noise_entropies[1 - whole])
        )

    values = less(terms.value, terms.value).mean(0)
    value = values.mean()
    return Estimate(
        value - jax.lax.stop_gradient(jnp.minimum(value, 0)),
        standard_error(jax.lax.stop_gradient(values)),
        jnp.maximum(less(terms.lower, terms.upper).mean(), 0),
        jnp.maximum(less(terms.upper, terms.lower).mean(), 0),
        jnp.min(jnp.asarray(terms.ess)),
        num_samples=jnp.asarray(terms.num_samples)[0].sum(),
        is_resolved=jnp.asarray(terms.is_resolved)[0].all(),
    )
