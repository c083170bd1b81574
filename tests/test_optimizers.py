"""Each optax optimiser reaches the optimum, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from test_design import KEY, gaussian, water_filling

import bregmi as bm

COMMON = {
    "adam": optax.adam(0.01),
    "noisy_sgd": optax.noisy_sgd(0.05, key=0),
    "MultiSteps": optax.MultiSteps(optax.adam(0.03), 3),
    "sign_sgd": optax.sign_sgd(0.01),
}
OTHERS = {
    "lbfgs": optax.lbfgs(),
    "adafactor": optax.adafactor(0.02),
    "rprop": optax.rprop(0.02),
    "momo": contrib.momo(lower_bound=-5.0),
    "polyak_sgd": optax.polyak_sgd(f_min=-5.0),
    "muon": contrib.muon(0.02),
    "prodigy": contrib.prodigy(),
    "schedule_free": contrib.schedule_free_adamw(0.02),
    "plateau": optax.chain(optax.adam(0.02), contrib.reduce_on_plateau()),
    "warm_up": optax.adam(optax.warmup_cosine_decay_schedule(0, 0.05, 20, 300)),
}


@pytest.mark.parametrize(
    "name", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_an_optimizer_reaches_the_optimum(name):
    result = bm.design(KEY, *gaussian(), optimizer=(COMMON | OTHERS)[name])
    np.testing.assert_allclose(result.estimate.value, water_filling(), rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("lookahead", optax.chain(optax.clip(1), optax.lookahead(optax.sgd(0.1), 5, 0.5))),
        ("momo", contrib.momo()),
        ("momo_adam", contrib.momo_adam()),
        ("polyak_sgd", optax.polyak_sgd()),
        ("sophia", contrib.sophia(0.01)),
        ("dpsgd", contrib.dpsgd(0.1, 1.0, 0.1, 0)),
        ("sam", contrib.sam(optax.sgd(0.1), optax.sgd(0.01))),
    ],
)
def test_the_rest_are_refused_by_name(name, optimizer):
    with pytest.raises(ValueError, match=name):
        bm.design(KEY, *gaussian(), optimizer=optimizer)


def test_a_refusal_under_jit_is_a_divergence():
    result = jax.jit(lambda: bm.design(KEY, *gaussian(), optimizer=contrib.momo()))()
    assert result.status == "diverged"


def test_unused_state_changes_no_step():
    idle = optax.GradientTransformation(lambda _: jnp.ones(()), lambda g, state, _: (g, state))
    plain, with_state = (
        bm.design(KEY, *gaussian(), optimizer=optimizer, steps=5).channel.phi
        for optimizer in (optax.sgd(0.5), optax.chain(idle, optax.sgd(0.5)))
    )
    np.testing.assert_allclose(plain, with_state, atol=1e-6)


def test_a_random_optimizer_is_saved_and_resumed(tmp_path):
    def run(**options):
        return bm.design(KEY, *gaussian(), optimizer=COMMON["noisy_sgd"], steps=9, **options)

    bm.save(tmp_path / "paused", run(pause_at=4))
    np.testing.assert_array_equal(run(resume=bm.load(tmp_path / "paused")).history, run().history)
