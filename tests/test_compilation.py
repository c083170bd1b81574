"""Loops compile little, hold bounded memory, and never run a stale program."""

import contextlib
import gc
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.backend import get_backend
from numpy.testing import assert_allclose

import bregmi as bm
from bregmi.core import compilation
from bregmi.core.numerics import compiled
from bregmi.core.pytree import as_argument
from bregmi.sklearn import InformationProjection

KEY = jax.random.key(0)
ATOMS = bm.Discrete([0.5, 0.3, 0.2], [[1.0, 0], [0, 2], [1, 1]])
COUNTER = bm.PoissonChannel([[1, 0.2], [0.1, 0.8]], 0.1)
GAIN = 1.0


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def live_programs():
    gc.collect()
    return len(get_backend().live_executables())


@compiled()
def apply(function, x):
    return function(x)


def test_a_function_is_read_again_on_every_call(monkeypatch):
    table, settings = np.ones(2, np.float32), {"power": 1, "shift": 0.0}

    def function(x):
        inner = jax.lax.cond(x[0] > 0, lambda: table * x, lambda: x)
        return GAIN * jax.jit(lambda y: y + table)(inner) ** settings["power"] + settings["shift"]

    changes = [
        lambda: None,
        lambda: table.fill(3),
        lambda: settings.update(power=2),
        lambda: settings.update(shift=1.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
    ]
    for change in changes:
        change()
        assert_allclose(apply(as_argument(function), jnp.ones(2)), function(jnp.ones(2)))


def test_a_changed_derivative_rule_is_not_reused():
    def slope_of_identity(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        inside = apply(as_argument(jax.grad(identity)), 1.0)
        return inside, jax.grad(lambda x: apply(as_argument(identity), x))(1.0)

    assert [slope_of_identity(2.0), slope_of_identity(3.0)] == [(2, 2), (3, 3)]


def test_programs_are_freed(monkeypatch):
    for name in ("_PROGRAMS", "_USERS_PROGRAMS"):
        monkeypatch.setattr(compilation, name, compilation._Cache(2))
    double, counts = compiled()(lambda x: 2 * x), []
    for size in range(1, 8):
        double(np.ones(size))
        apply(as_argument(lambda x, size=size: size * x), 1.0)
        counts.append(live_programs())
    assert counts[-1] == counts[2]


def test_an_interrupt_waits_for_the_compiler():
    reached = []

    @compiled()
    def interrupted(x):
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
        return x

    with pytest.raises(KeyboardInterrupt):
        interrupted(1.0)
    assert reached and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_inline_functions_compile_once():
    def run(wanted):
        wanted = np.float32(wanted)
        return bm.design(
            KEY,
            lambda params: bm.GaussianChannel(jax.nn.relu(params), 1.0),
            None,
            params=np.ones((1, 2)),
            target=lambda key, channel: -((channel.phi - wanted) ** 2).sum(),
            constraint=lambda params: jnp.minimum(params, 5),
            monitor=lambda channel: channel.phi.sum(),
            optimizer=optax.sgd(0.1),
        )

    run([1, 2])
    with compilations() as events:
        assert_allclose(run([3, 7]).params, [[3, 5]], rtol=1e-5)
    assert not events


def test_batch_sizes_share_programs():
    with compilations() as events:
        for size in range(33, 65):
            y = COUNTER.sample(KEY, ATOMS.sample(KEY, size)[0])
            belief = bm.posterior(KEY, COUNTER, ATOMS, y)
            assert belief.sample(KEY, 2).shape == (2, size, 2) and belief.mean.shape == (size, 2)
            assert bm.simulate(KEY, COUNTER, ATOMS, num_samples=size).y.shape == (size, 2)
    assert len(events) <= 6


@pytest.mark.slow
def test_padding_changes_no_draw():
    mixture = bm.GaussianMixture([0.5, 0.5], [[0, 1], [1, 0]], [np.eye(2), [[2, 1], [1, 2]]])
    channel = bm.GaussianChannel([[1, 2]], 0.1, input_noise=mixture)

    def draws():
        simulation = bm.simulate(KEY, channel, mixture, num_samples=6)
        y = channel.sample(KEY, np.arange(12).reshape(2, 3, 2))
        return simulation, y, bm.posterior(KEY, channel, mixture, y).sample(KEY, 3)

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), draws(), jax.jit(draws)())


@pytest.mark.slow
def test_estimators_share_programs_between_row_counts():
    X, y = np.random.default_rng(0).gamma(2.0, size=(64, 4)), np.arange(64) % 2

    def use(rows):
        fitted = InformationProjection(2, channel="poisson", steps=2).fit(X[:rows], y[:rows])
        fitted.predict(X[:rows])
        bm.Discrete.fit(KEY, X[:rows], y[:rows])

    use(40)
    with compilations() as events:
        use(41)
        use(50)
    assert not events
