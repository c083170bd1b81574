"""Train an Equinox encoder to carry a digit's class through four noisy channel uses.

Run `python examples/encoder.py`; it needs `pip install equinox`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

import bregmi as bm

USES, NOISE, CLASSES, BATCH = 4, 0.1, 10, 128
CHANNEL = bm.GaussianChannel(np.eye(USES), NOISE)
OPTIMIZER = optax.adamw(3e-3, weight_decay=0.1)


def with_unit_power(codes, reference):
    """The power constraint: `reference` is sent with a mean square of 1 in each channel use."""
    centre = reference.mean(0)
    return (codes - centre) / jnp.sqrt(((reference - centre) ** 2).mean())


def as_prior(codes, labels):
    return bm.Discrete(np.full(len(codes), 1 / len(codes)), codes, labels, num_classes=CLASSES)


def loss(encoder, key, images, labels):
    codes = jax.vmap(encoder)(images)
    batch = as_prior(with_unit_power(codes, codes), labels)
    return -bm.mutual_information(
        key, CHANNEL, batch, target="class", method="leave_one_out", num_samples=512
    )


@eqx.filter_jit
def train_step(encoder, state, key, images, labels):
    gradient = eqx.filter_grad(loss)(encoder, key, images, labels)
    updates, state = OPTIMIZER.update(gradient, state, eqx.filter(encoder, eqx.is_array))
    return eqx.apply_updates(encoder, updates), state


def score(key, encode, train, test):
    """Information and accuracy on held-out images, decoded with the training images' codes."""
    known = encode(train[0])
    prior = as_prior(with_unit_power(known, known), train[1])
    codes = with_unit_power(encode(test[0]), known)
    received = CHANNEL.sample(key, np.tile(codes, (10, 1, 1)))
    guesses = bm.posterior(key, CHANNEL, prior, received).class_probs.argmax(-1)
    held_out = as_prior(codes, test[1])
    nats = bm.mutual_information(key, CHANNEL, held_out, target="class", method="leave_one_out")
    return float(nats), float((guesses == test[1]).mean())


def main(steps=600):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=0.3, stratify=y, random_state=0)
    init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    encoder = eqx.nn.MLP(64, USES, width_size=64, depth=1, key=init_key)
    state = OPTIMIZER.init(eqx.filter(encoder, eqx.is_array))
    rng = np.random.default_rng(0)
    for key in jax.random.split(train_key, steps):
        rows = rng.choice(len(X), BATCH, replace=False)
        encoder, state = train_step(encoder, state, key, X[rows], y[rows])

    encoders = {"PCA": PCA(USES).fit(X).transform, "trained": jax.vmap(encoder)}
    scores = {name: score(test_key, f, (X, y), (X_test, y_test)) for name, f in encoders.items()}
    for name, (nats, accuracy) in scores.items():
        print(f"{name:8} {nats:.2f} of {np.log(CLASSES):.2f} nats, accuracy {accuracy:.3f}")
    return scores


if __name__ == "__main__":
    main()
