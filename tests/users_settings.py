"""Run by test_users_jax.py on four devices: users' JAX settings must not change any result."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import bregmi as bm

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((2, 2), ("a", "b"))
KEY = jax.random.key(0)
rng = np.random.default_rng(0)
PHI, ROWS = rng.uniform(0.2, 1, (2, 4)), rng.gamma(2.0, size=(4, 4))
WEIGHTS, LABELS, Y = np.array([0.3, 0.3, 0.4, 0]), [0, 1, 1, 0], rng.poisson(4.0, (4, 2))
COVS = np.stack([0.1 * np.eye(4) + 0.05] * 4)


def build(name, rows):
    if name == "gaussians":
        return bm.GaussianMixture(WEIGHTS, rows, COVS, LABELS)
    if name == "atoms":
        return bm.Discrete(WEIGHTS, rows, LABELS)
    if name == "topics":
        return bm.GammaTopics(WEIGHTS, rows, 4.0, 4.0, LABELS)
    return bm.LogNormalMixture(WEIGHTS, rows / 4, COVS, LABELS)


def results(name, place=jnp.asarray, mesh=None):
    channel, prior = bm.PoissonChannel(PHI, 0.1), build(name, place(ROWS))
    if name == "gaussians":
        noise = bm.GaussianMixture([1.0], np.zeros((1, 4)), [0.1])
        channel = bm.GaussianChannel(PHI, 0.5, input_noise=noise)
    options = {"target": "class", "num_samples": 64, "mesh": mesh}

    def information(phi, prior=prior):
        return bm.mutual_information(KEY, channel.replace(phi=phi), prior, **options)

    belief = bm.posterior(KEY, channel, prior, place(Y), mesh=mesh)
    found = [jax.value_and_grad(information)(channel.phi), belief.mean]
    inside = jax.jit(jax.grad(lambda phi, rows: information(phi, build(name, rows))))
    found.append(inside(channel.phi, place(ROWS)))
    if name in ("atoms", "gaussians"):
        designed = bm.design(KEY, channel, prior, steps=5, **options)
        experiment = bm.Experiment(channel, prior, capacity=2).update(PHI, Y[0]).update(PHI, Y[1])
        found += [
            belief.sample(KEY, 2),
            bm.simulate(KEY, channel, prior, num_samples=4).y,
            channel.sample(KEY, place(ROWS)),
            prior.map(PHI).sample(KEY, 2),
            prior.class_weights,
            (designed.channel.phi, designed.estimate.resolved, len(designed.message)),
            experiment.propose(KEY, steps=3),
            bm.constraints.photon_budget()(place(ROWS)),
            bm.bregman_matrix(bm.bregman_generator(channel), ROWS[0], ROWS[1]),
        ]
    return jax.tree.leaves(found)


def sharded(array):
    return jax.device_put(jnp.asarray(array), NamedSharding(MESH, PartitionSpec("a")))


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_infs(),
        jax.debug_nans(),
    ):
        yield


name = sys.argv[1]
expected = results(name)
for setting, options in [
    (strict(), {}),
    (contextlib.nullcontext(), {"place": sharded}),
    (None, {"place": sharded, "mesh": MESH}),
]:
    with setting or jax.set_mesh(MESH):
        found = results(name, **options)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-3)
print("agree")
