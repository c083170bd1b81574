"""Run by test_scale.py: sharded results must equal single-device ones.

With no arguments it simulates four devices. With a port and a rank, it is one of two processes.
"""

import sys

import jax
import numpy as np
from reference import problem

import bregmi as bm

jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
if sys.argv[1:]:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
assert jax.device_count() == 4
key = jax.random.key(0)


def results(name, mesh):
    channel, prior, target = problem(name)
    if "lognormal" in name:  # too bright for prior draws, so each draw gets its own particles
        channel = channel.replace(phi=300 * channel.phi)
    options = {"target": target, "num_samples": 1001, "mesh": mesh}

    def information(phi):
        return bm.mutual_information(key, channel.replace(phi=phi), prior, **options)

    y = bm.simulate(key, channel, prior, num_samples=11).y
    found = [jax.value_and_grad(information)(channel.phi)]
    if "atoms" in name:
        designed = bm.design(key, channel, prior, steps=20, **options)
        found += [designed.channel.phi, designed.estimate.value, designed.estimate.stderr]
    return [*found, bm.posterior(key, channel, prior, y, mesh=mesh).mean]


NAMES = ["poisson_atoms_dark_class", "gaussian_gmm_signal"]
CONTINUOUS = ["poisson_topics_dark_class", "poisson_lognormal_2d_signal"]
for name in NAMES if sys.argv[1:] else NAMES + CONTINUOUS:
    sharded, single = results(name, jax.make_mesh((2, 2), ("a", "b"))), results(name, None)
    assert len(sharded[0][0].sharding.device_set) == 4
    for a, b in zip(jax.tree.leaves(sharded), jax.tree.leaves(single), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def flops(mesh):
    channel, prior, _ = problem("gaussian_gmm_signal")
    run = jax.jit(lambda k: bm.mutual_information(k, channel, prior, num_samples=4096, mesh=mesh))
    return run.lower(key).compile().cost_analysis()["flops"]


assert flops(jax.make_mesh((4,), ("a",))) < 0.3 * flops(None)
print("agree")
