"""Gradients of information without the closed forms, written to be as fast and exact as we can.

They share the library's push through Φ and its factorisation, so only the estimators differ.
Each maps (key, phi) to an estimate of the information whose `jax.grad` is unbiased.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bregmi.core import covariance
from bregmi.core.factor import factorize


def _stratified(key, weights, count):
    u = (jnp.arange(count) + jax.random.uniform(key)) / count
    return (u[:, None] >= jnp.cumsum(weights)[:-1]).sum(1)


def _log_joint(key, weights, means, covs, count):
    """log w_k N_k(y), (draws, K), at stratified, antithetic, reparameterised draws."""
    m = means.shape[1]
    pick_key, normal_key = jax.random.split(key)
    root, whitener, half_logdet = factorize(covs)
    own = _stratified(pick_key, weights, count // 2)
    offsets = jnp.einsum("dij,dj->di", root[own], jax.random.normal(normal_key, (count // 2, m)))
    y = jnp.concatenate([means[own] + offsets, means[own] - offsets])
    shift = (whitener @ means[..., None])[..., 0]
    constant = jnp.log(weights) - half_logdet
    if len(weights) <= m:  # whitening is then cheaper than m² features
        z = (y @ whitener.reshape(-1, m).T).reshape(len(y), -1, m) - shift
        return constant - (z * z).sum(-1) / 2
    precision = whitener.mT @ whitener
    quadratic = (y[:, None] * y[..., None]).reshape(len(y), -1)
    features = jnp.concatenate([quadratic, y, jnp.ones((len(y), 1))], 1)
    linear = (whitener.mT @ shift[..., None])[..., 0]
    constant -= (shift * shift).sum(1) / 2
    coefficients = [-precision.reshape(len(weights), -1) / 2, linear, constant[:, None]]
    return features @ jnp.concatenate(coefficients, 1).T


def _push(mixture, phi):
    means = (mixture.means - mixture.weights @ mixture.means) @ phi.T
    return mixture.weights, means, covariance.push(mixture.covs, phi)


def tuned_autodiff(channel, prior, target, count, noise_factor=1):
    """Pathwise autodiff in measurement space: stratified, antithetic, densities as one product.

    `noise_factor` gives the cheap entropy of the noise that many times the draws.
    """

    def entropy(key, mixture, count):
        return -jax.nn.logsumexp(_log_joint(key, *mixture, count), axis=1).mean()

    def information(key, phi):
        m = len(phi)
        w, means, covs = _push(prior, phi)
        if channel.input_noise is None:
            v, shifts, noise = jnp.ones(1), jnp.zeros((1, m)), channel.noise_matrix[None]
        else:
            v, shifts, noise = _push(channel.input_noise, phi)
            noise += channel.noise_matrix
        output = (
            jnp.outer(v, w).ravel(),
            (shifts[:, None] + means).reshape(-1, m),
            (noise[:, None] + covs).reshape(-1, m, m),
        )
        if target == "class":
            members = jax.nn.one_hot(jnp.tile(prior.labels, len(v)), prior.num_classes)
            probs = jax.nn.softmax(_log_joint(key, *output, count)) @ members
            return (probs * jnp.log((probs + 1e-30) / (output[0] @ members + 1e-30))).sum(1).mean()
        if len(v) == 1:
            return entropy(key, output, count) - (jnp.linalg.slogdet(noise[0])[1] + m) / 2
        return entropy(key, output, count) - entropy(key, (v, shifts, noise), count * noise_factor)

    return information


def score_function(channel, prior, target, count):
    """The score-function gradient for counts: stratified, with a baseline, posterior-averaged."""

    def information(key, phi):
        pick_key, count_key = jax.random.split(key)
        rates = prior.atoms @ phi.T + channel.dark_current + 1e-9  # a dead row has no score
        fixed = jax.lax.stop_gradient(rates)
        u = (jnp.arange(count) + jax.random.uniform(pick_key)) / count
        own = jnp.searchsorted(jnp.cumsum(prior.weights)[:-1], u)
        y = jax.random.poisson(count_key, fixed[own]).astype(rates.dtype)
        # Centred on the mean rate, which keeps float32 rounding out of the comparison.
        centre = prior.weights @ fixed
        logs = jnp.log(rates / centre)
        likelihood = (y - centre) @ logs.T + (centre * logs - (rates - centre)).sum(1)
        joint = jax.lax.stop_gradient(likelihood) + jnp.log(prior.weights)
        probs = jax.nn.softmax(joint)
        if target == "class":
            members = jax.nn.one_hot(prior.labels, prior.num_classes)
            gain = jnp.log((probs @ members + 1e-30) / (prior.weights @ members)) @ members.T
        else:
            gain = jax.nn.log_softmax(joint) - jnp.log(prior.weights)
        value = (probs * gain).sum(1).mean()
        surrogate = (probs * (gain - value) * likelihood).sum(1).mean()
        return value + surrogate - jax.lax.stop_gradient(surrogate)

    return information


def coutts_as_printed(rng, channel, prior, count):
    """∇I(X;Y) by Coutts et al., eq 6 to 8 and 16 to 25, in NumPy, vectorised over the draws."""
    noise = channel.input_noise
    phi = np.asarray(channel.phi, float)
    w, chi, omega = (np.asarray(x, float) for x in (prior.weights, prior.means, prior.covs))
    s, mu, gamma = (np.asarray(x, float) for x in (noise.weights, noise.means, noise.covs))
    lam = np.asarray(channel.noise_matrix, float)

    def draw(weights, means, covs):
        sizes = rng.multinomial(count, weights / weights.sum())
        roots = np.linalg.cholesky(covs)
        parts = zip(sizes, means, roots, strict=True)
        rows = [mean + rng.normal(size=(size, len(mean))) @ root.T for size, mean, root in parts]
        return rng.permutation(np.concatenate(rows))

    def log_normal(residuals, cov):
        distances = (residuals @ np.linalg.inv(cov) * residuals).sum(1)
        return -(distances + np.linalg.slogdet(cov)[1]) / 2

    def normalise(logs, axis):
        weights = np.exp(logs - logs.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    x = draw(w, chi, omega)
    y = (x + draw(s, mu, gamma)) @ phi.T + rng.multivariate_normal(0 * lam[0], lam, count)
    lam_inverse, omega_inverse = np.linalg.inv(lam), np.linalg.inv(omega)
    given_x, given_y, log_given_x, log_given_y = [], [], [], []
    for k in range(len(s)):
        sigma = phi @ gamma[k] @ phi.T + lam
        pull = phi.T @ np.linalg.inv(sigma)
        logs, means = [], []
        for o in range(len(w)):
            residuals = y - (chi[o] + mu[k]) @ phi.T
            logs.append(np.log(w[o] * s[k]) + log_normal(residuals, sigma + phi @ omega[o] @ phi.T))
            cov = np.linalg.inv(pull @ phi + omega_inverse[o])  # eq 19
            means.append(((y - phi @ mu[k]) @ pull.T + omega_inverse[o] @ chi[o]) @ cov)  # eq 21
        x_hat = np.einsum("od,odn->dn", normalise(np.array(logs), 0), np.array(means))  # eq 25
        gamma_inverse = np.linalg.inv(gamma[k])
        cov = np.linalg.inv(gamma_inverse + phi.T @ lam_inverse @ phi)
        given_x.append(((x + mu[k]) @ gamma_inverse + y @ lam_inverse @ phi) @ cov)  # eq 7
        given_y.append(((x_hat + mu[k]) @ gamma_inverse + y @ lam_inverse @ phi) @ cov)  # eq 8
        log_given_x.append(np.log(s[k]) + log_normal(y - (x + mu[k]) @ phi.T, sigma))
        log_given_y.append(np.logaddexp.reduce(logs, 0))
    difference = np.einsum("kd,kdn->dn", normalise(np.array(log_given_x), 0), np.array(given_x))
    difference -= np.einsum("kd,kdn->dn", normalise(np.array(log_given_y), 0), np.array(given_y))
    return lam_inverse @ phi @ difference.T @ difference / count  # eq 6
