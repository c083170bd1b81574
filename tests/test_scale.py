"""Compilation, memory, sharding and accelerators."""

import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import bregmi as bm
from bregmi.core import covariance

KEY = jax.random.key(0)


def mixture(rng, count, n, covs=None):
    roots = rng.normal(size=(count, n, n)) / n**0.5 if covs is None else None
    covs = roots @ roots.mT if covs is None else covs
    means, labels = rng.normal(size=(count, n)) / 2, rng.permutation(count) % 2
    return bm.GaussianMixture(rng.dirichlet(np.full(count, 9)), means, covs, labels)


def random_problem(kind, seed=0, count=6, m=2, n=5):
    rng = np.random.default_rng(seed)
    phi, level = rng.uniform(size=(m, n)), rng.uniform(0.1, 1)
    if kind == "mixture":
        return bm.GaussianChannel(phi - 0.5, level, 0, mixture(rng, 3, n)), mixture(rng, count, n)
    atoms = bm.Discrete.fit(KEY, rng.uniform(size=(count, n)), rng.permutation(count) % 2)
    return (bm.PoissonChannel if kind == "poisson" else bm.GaussianChannel)(phi, level), atoms


def gradient(channel, prior, **options):
    def information(phi):
        return bm.mutual_information(KEY, channel.replace(phi=phi), prior, **options)

    return jax.value_and_grad(information)(channel.phi)


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, _seconds, **details):
        if "/compile/" in event and "trace" not in event:
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


def test_the_compilation_counter_counts():
    with pytest.raises(AssertionError), no_compilation():
        jax.jit(lambda x: x + 1)(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["poisson", "mixture"])
def test_new_values_compile_nothing(kind):
    def everything(seed):
        key, (channel, prior) = jax.random.key(seed), random_problem(kind, seed)
        gradient(channel, prior, target="class")
        bm.estimate(key, channel, prior, target="class")
        y = bm.simulate(key, channel, prior, num_samples=7).y
        bm.posterior(key, channel, prior, y).sample(key, 3)
        bm.design(key, channel, prior, target="class", steps=5 + 150 * seed)
        options = {"target": {"class": 1.5 + seed}, "constraint": bm.constraints.energy(1 + seed)}
        if kind == "poisson":
            options |= {"optimizer": optax.adam(0.01), "monitor": lambda c: c.phi.sum()}
            bm.design(key, channel, prior, steps=9, **options)

    everything(0)
    with no_compilation():
        everything(1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["poisson", "atoms", "mixture"])
def test_compiled_and_stepwise_results_agree_on_large_arrays(kind):
    """jax 0.10 miscompiles some fused sums, but only past 16,384 entries."""
    channel, prior = random_problem(kind, count=2046, m=3 if kind == "mixture" else 10, n=12)
    y = bm.simulate(KEY, channel, prior, num_samples=130).y

    def results():
        belief = bm.posterior(KEY, channel, prior, y)
        slopes = [gradient(channel, prior, target=t, num_samples=128) for t in ("signal", "class")]
        return belief.mean, belief.log_evidence, slopes

    compiled = results()
    with jax.disable_jit():
        stepwise = results()
    for a, b in zip(jax.tree.leaves(compiled), jax.tree.leaves(stepwise), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3 * np.abs(b).max())


def working_memory(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators take larger chunks")
def test_memory_does_not_grow_with_draws_or_observations():
    channel, prior = random_problem("poisson", count=20000, m=8)
    few, many = (
        working_memory(lambda c, p, n=n: gradient(c, p, num_samples=n), channel, prior)
        for n in (20000, 2000000)
    )
    assert many < 1.1 * few < 5e8
    few, many = (
        working_memory(lambda y: bm.posterior(KEY, channel, prior, y).mean, np.ones((n, 8)))
        for n in (1000, 100000)
    )
    assert many - few < 100000 * 200


@pytest.mark.parametrize("form", ["diagonal", "low_rank"])
def test_structured_covariances_form_no_square_matrix(form):
    rng, n = np.random.default_rng(0), 20000
    covs = np.ones((4, n)) if form == "diagonal" else bm.LowRank(rng.normal(size=(4, n, 3)), 1)
    prior = mixture(rng, 4, n, covs)
    channel = bm.GaussianChannel(rng.normal(size=(3, n)), 1, 0, prior)

    def everything(channel, prior):
        belief = bm.posterior(
            KEY, channel, prior, bm.simulate(KEY, channel, prior, num_samples=2).y
        )
        return gradient(channel, prior), belief.mean, belief.sample(KEY, 2)

    assert f"{n}x{n}" not in jax.jit(everything).lower(channel, prior).as_text()


def test_factors_pushed_in_blocks_give_the_dense_result():
    rng, n = np.random.default_rng(0), 30000
    factors, phi = rng.normal(size=(6, n, 24)).astype("f4"), rng.normal(size=(2, n)).astype("f4")
    pushed, slope = jax.vjp(lambda phi: covariance.push(bm.LowRank(factors), phi), phi)
    product = phi @ factors
    np.testing.assert_allclose(pushed, product @ product.mT, rtol=1e-3, atol=10)
    expected = 2 * (product @ factors.mT).sum(0)
    np.testing.assert_allclose(slope(pushed * 0 + np.eye(2))[0], expected, rtol=1e-3, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("kind", ["poisson", "mixture"])
def test_a_design_exports_with_exact_products_and_no_host_calls(kind, platform):
    def run(channel, prior):
        return bm.design(KEY, channel, prior, target={"signal": 1, "class": 1}).channel.phi

    problem = random_problem(kind, count=80)
    text = jax.export.export(jax.jit(run), platforms=[platform])(*problem).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text and "f64" not in text


def run_sharded(*argument_lists):
    script = [sys.executable, str(Path(__file__).with_name("sharded.py"))]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*script, *each], **options) for each in argument_lists]
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0 and "agree" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_simulated_devices(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_sharded([])


@pytest.mark.slow
def test_two_processes_on_loopback(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    run_sharded([port, "0"], [port, "1"])
