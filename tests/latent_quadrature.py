"""Information and posteriors of small continuous priors, from the definition on a grid."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp


def lognormal_nodes(prior, nodes=10):
    """Signals (K, Q, n) and the log of their probabilities (K, Q), by Gauss-Hermite."""
    z, w = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=prior.dimension)))
    roots = jnp.stack([jnp.linalg.cholesky(cov) for cov in prior.covs])
    x = jnp.exp(prior.means[:, None] + z[grid] @ roots.mT)
    return x, jnp.log(prior.weights / prior.weights.sum())[:, None] + np.log(w / w.sum())[grid].sum(
        1
    )


def topic_nodes(prior):
    t = np.linspace(-7, 4, 120)
    shape, rate = prior.shape[..., None], prior.rate[..., None]
    logs = jax.nn.log_softmax(shape * t - rate * np.exp(t))
    x = np.exp(t)[:, None] * prior.profiles[:, None]
    return x, jnp.log(prior.weights / prior.weights.sum())[:, None] + logs


def log_likelihoods(channel, x, y):
    rates = x @ channel.phi.T + channel.dark_current
    return jnp.log(rates) @ y.T - rates.sum(-1, keepdims=True) - gammaln(y + 1).sum(-1)


def information(channel, prior, nodes, target, most=45):
    x, log_prior = nodes(prior)
    y = np.array(list(itertools.product(range(most), repeat=len(channel.phi))), float)
    likelihood = log_likelihoods(channel, x, y)
    joint = log_prior[..., None] + likelihood
    if target == "class":
        given = logsumexp(joint, 1)
        same = (prior.labels[:, None] == prior.labels).astype(float)
        class_weights = same @ jnp.exp(logsumexp(log_prior, 1))
        shift = given.max(0)
        likelihood = (jnp.log(same @ jnp.exp(given - shift) / class_weights[:, None]) + shift)[
            :, None
        ]
    return (jnp.exp(joint) * (likelihood - logsumexp(joint, (0, 1)))).sum()


def posterior(channel, x, log_prior, y):
    """The mean, covariance, component probabilities and log-evidence."""
    joint = np.asarray(log_prior + log_likelihoods(channel, x, np.array([y], float))[..., 0], float)
    probs = np.exp(joint - joint.max())
    evidence, probs = np.log(probs.sum()) + joint.max(), probs / probs.sum()
    flat = np.asarray(x, float).reshape(probs.size, -1)
    covariance = np.cov(flat.T, aweights=probs.ravel(), bias=True)
    return probs.ravel() @ flat, covariance, probs.sum(1), evidence
