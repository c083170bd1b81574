"""The camera's closed-form gradient against a score function, on 500 USPS digits as atoms.

The rival is stratified over the atoms, averaged over the posterior, and has a baseline.
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import first_and_later, table

import bregmi as bm
from bregmi import datasets

DRAWS = 500


@jax.jit
def ours(key, channel, prior):
    def information(phi):
        return bm.mutual_information(key, channel.replace(phi=phi), prior, num_samples=DRAWS)

    return jax.grad(information)(channel.phi)


@jax.jit
def score_function(key, channel, prior):
    y = channel.sample(key, jnp.resize(prior.atoms, (DRAWS, prior.dimension)))

    def surrogate(phi):
        rates = channel.replace(phi=phi).rates(prior.atoms)
        logs = channel.noise_model().log_likelihood(y, rates[:, None])
        held = jax.nn.log_softmax(jax.lax.stop_gradient(logs), 0)
        probs, gains = jnp.exp(held), held + jnp.log(len(logs))
        return (probs * (gains - (probs * gains).sum(0).mean()) * logs).sum(0).mean()

    return jax.grad(surrogate)(channel.phi)


def compare(channel, prior, keys=24):
    """For ours and the rival: the time of a call, the mean gradient and its variance."""
    results = []
    for gradient in (ours, score_function):
        seconds = first_and_later(lambda g=gradient: g(jax.random.key(0), channel, prior), 3)[1]
        runs = np.array([gradient(jax.random.key(i), channel, prior) for i in range(keys)])
        results.append((seconds, runs.mean(0), runs.var(0, ddof=1).sum()))
    (_, mean, variance), (_, other, other_variance) = results
    assert ((mean - other) ** 2).sum() < 4 * (variance + other_variance) / keys
    return results


def main():
    atoms = datasets.load("usps").X[:DRAWS]
    prior, rows = bm.Discrete.fit(None, atoms), []
    phi = np.random.default_rng(0).gamma(0.3, size=(6, atoms.shape[1]))
    for counts, read_noise, full_well in [
        (1, 0.3, None),
        (1, 2, None),
        (8, 0.3, None),
        (8, 2, None),
        (8, 1, 10),
    ]:
        scaled = phi * counts / (atoms @ phi.T).mean()
        channel = bm.CameraChannel(scaled, 0.1, read_noise=read_noise, full_well=full_well)
        (seconds, _, variance), (rival_seconds, _, rival_variance) = compare(channel, prior)
        times = f"{1000 * seconds:.0f} / {1000 * rival_seconds:.0f}"
        rows.append(
            [counts, read_noise, full_well or "none", times, f"{rival_variance / variance:.0f}×"]
        )
    print(table(["Counts", "Read noise", "Full well", "ms, ours / rival", "Less variance"], rows))


if __name__ == "__main__":
    main()
