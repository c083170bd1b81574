"""What a user with a table would write in place of bregmi's estimators."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline

DARK = 0.1


def predictions(X, y, X_test, m, photons=None, repeats=4):
    """End-to-end training of Φ and a network of two layers of 128: a guess for each setting.

    Filters are a softmax over each column, trained on 2√(rate + 3/8) in unit noise for 300, 3,000
    or 12,000 steps. A free Φ takes 300 or 3,000 steps, with three levels of noise in the rows.
    """
    is_light, is_value = photons is not None, y.dtype.kind == "f"
    if is_light:
        X, X_test = (rows * photons / X.sum(1).mean() for rows in (X, X_test))
    else:
        X, X_test = ((rows - X.mean(0)) / X.std(0).mean() for rows in (X, X_test))
    targets = (y - y.mean(0)) / y.std(0) if is_value else y
    sizes = m, 128, 128, y.shape[1] if is_value else int(y.max()) + 1
    settings = ((300, 3000, 12000), (0.0,)) if is_light else ((300, 3000), (0.0, 0.03, 0.7))
    rng = np.random.default_rng(1)
    for steps, noise in itertools.product(*settings):
        phi, layers, seen = _end_to_end(X, targets, steps, noise, sizes, is_light)
        Y = np.tile(X_test @ np.asarray(phi, float).T, (repeats, 1, 1))
        Y = 2 * np.sqrt(rng.poisson(Y + DARK) + 3 / 8) if is_light else Y
        outputs = np.asarray(_decode(layers, Y, seen))
        yield outputs * y.std(0) + y.mean(0) if is_value else outputs.argmax(-1)


def _decode(layers, Y, seen):
    """The network on `Y`, whitened as the measurements `seen` would be."""
    covariance = jnp.atleast_2d(jnp.cov(seen.T)) * (1 + 1e-5 * jnp.eye(seen.shape[1]))
    h = (Y - seen.mean(0)) @ jnp.linalg.inv(jnp.linalg.cholesky(covariance)).T
    for depth, (matrix, bias) in enumerate(layers):
        h = (jax.nn.gelu(h) if depth else h) @ matrix + bias
    return h


@functools.partial(jax.jit, static_argnums=(4, 5))
def _end_to_end(X, targets, steps, noise, sizes, is_light):
    keys = jax.random.split(jax.random.key(0), 5)
    shapes = itertools.pairwise(sizes)
    layers = [
        (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[1]))
        for key, shape in zip(keys, shapes, strict=False)
    ]
    free = (0.5 if is_light else 0.01) * jax.random.normal(keys[3], (sizes[0], X.shape[1]))
    constrain = functools.partial(jax.nn.softmax, axis=0) if is_light else jnp.asarray

    def sense(key, free, rows):
        phi, normals = constrain(free), jax.random.normal(key, (len(rows), sizes[0]))
        if is_light:
            return 2 * jnp.sqrt(rows @ phi.T + DARK + 3 / 8) + normals
        return rows @ phi.T + noise * normals @ jnp.linalg.cholesky(phi @ phi.T).T

    def loss(params, step):
        choice, draw = jax.random.split(jax.random.fold_in(keys[4], step))
        batch = jax.random.choice(choice, len(X), (256,))
        Y = sense(draw, params[0], X[batch])
        outputs = _decode(params[1], Y, Y)
        if targets.ndim == 2:
            return optax.squared_error(outputs, targets[batch]).mean()
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets[batch]).mean()

    adam, rates = optax.scale_by_adam(), (0.1 if is_light else 3e-3, 5e-3)

    def advance(step, carry):
        directions, state = adam.update(jax.grad(loss)(carry[0], step), carry[1])
        share = (1 + jnp.cos(jnp.pi * step / steps)) / 2
        moved = zip(carry[0], rates, directions, strict=True)
        return tuple(optax.tree.add_scale(p, -share * r, d) for p, r, d in moved), state

    free, layers = jax.lax.fori_loop(
        0, steps, advance, ((free, layers), adam.init((free, layers)))
    )[0]
    return constrain(free), layers, sense(keys[3], free, X)


def linear_reconstruction(X, X_test, m, photons=None):
    """The Wiener decoder's guess, behind PCA or the filters that minimise its error."""
    if photons is None:
        pca = PCA(m).fit(X)
        return pca.inverse_transform(pca.transform(X_test))
    gain = photons / X.sum(1).mean()
    mean, covariance, adam = gain * X.mean(0), np.cov(gain * X.T), optax.adam(0.1)

    def wiener(logits):
        phi = jax.nn.softmax(logits, 0)
        cross = phi @ covariance
        decoder = jnp.linalg.solve(cross @ phi.T + jnp.diag(phi @ mean + DARK), cross)
        return jnp.log(np.trace(covariance) - (cross * decoder).sum()), (phi, decoder)

    def advance(_, carry):
        updates, state = adam.update(jax.grad(wiener, has_aux=True)(carry[0])[0], carry[1])
        return carry[0] + updates, state

    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        start = jnp.asarray(rng.normal(0, 0.5, (m, len(mean))))
        logits = jax.lax.fori_loop(0, 3000, advance, (start, adam.init(start)))[0]
        phi, decoder = map(np.asarray, wiener(logits)[1])
    counts = rng.poisson(gain * X_test @ phi.T + DARK)
    return ((counts - phi @ mean - DARK) @ decoder + mean) / gain


def tuned_pls(X, y, groups, X_test):
    search = GridSearchCV(PLSRegression(), {"n_components": range(1, 26)}, cv=GroupKFold(5))
    return search.fit(X, y, groups=groups).predict(X_test)


def lda_variants(X, y, X_test):
    """A guess from each: plain, shrunk, and on 5, 10 or 20 principal components."""
    variants = [LDA(), *(LDA("lsqr", shrinkage=share) for share in ("auto", 0.01))]
    variants += [make_pipeline(PCA(count), LDA()) for count in (5, 10, 20)]
    return [variant.fit(X, y).predict(X_test) for variant in variants]
