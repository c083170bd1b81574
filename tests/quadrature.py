"""Information from its definition, on a grid of outputs, written for autodiff.

It serves two real measurements or one complex one, and shares no code with the library.
"""

import jax
import jax.numpy as jnp
import numpy as np

import bregmi as bm

_AXIS = np.linspace(-13, 13, 105)
OUTPUTS = np.stack(np.meshgrid(_AXIS, _AXIS), -1).reshape(-1, 2)
CELL = (_AXIS[1] - _AXIS[0]) ** 2
COUNTS = np.indices((36, 36)).reshape(2, -1).T


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def float_gradient(function, tree):
    """The value of `function(tree)`, and its gradient in each floating-point leaf by name."""
    value, gradient = jax.value_and_grad(function, allow_int=True)(tree)
    named = jax.tree.leaves_with_path(gradient)
    return value, {jax.tree_util.keystr(path): leaf for path, leaf in named if is_float(leaf)}


def in_float64(function, tree):
    """`float_gradient` in double precision, as NumPy arrays."""
    with jax.enable_x64(True):
        wide = jax.tree.map(
            lambda x: np.asarray(x, np.result_type(x.dtype, float)) if is_float(x) else x, tree
        )
        return jax.tree.map(np.asarray, jax.jit(lambda t: float_gradient(function, t))(wide))


def _dense(covs, n):
    if isinstance(covs, bm.LowRank):
        diagonal = covs.diagonal * jnp.ones(len(covs.factors) if covs.diagonal.ndim == 0 else ())
        return covs.factors @ covs.factors.mT.conj() + _dense(diagonal, n)
    if covs.ndim == 3:
        return (covs + covs.mT.conj()) / 2
    return covs.reshape(len(covs), -1, 1) * jnp.eye(n)


def _pushed(source, phi):
    m, n = phi.shape
    if source is None:
        return jnp.ones(1), jnp.zeros((1, m)), jnp.zeros((1, m, m))
    weights = source.weights / source.weights.sum()
    if isinstance(source, bm.Discrete):
        return weights, source.atoms @ phi.T, jnp.zeros((len(weights), m, m))
    return weights, source.means @ phi.T, phi @ _dense(source.covs, n) @ phi.T.conj()


def _densities(means, covs):
    """The mass that each Gaussian gives each cell of the grid."""
    if jnp.iscomplexobj(means):
        covs = covs.real * jnp.eye(2) / 2
        means = jnp.concatenate([means.real, means.imag], -1)
    u, v = (OUTPUTS[:, i] - means[..., i, None] for i in range(2))
    a, b, c = (covs[..., i, j, None] for i, j in ((0, 0), (0, 1), (1, 1)))
    det = a * c - b * b
    return (
        CELL * jnp.exp(-(c * u * u - 2 * b * u * v + a * v * v) / det / 2) / (2 * np.pi * det**0.5)
    )


def _entropy(mass):
    return -(mass * jnp.log(mass + 1e-100)).sum()


def _about_groups(joint, labels, count):
    """I(G; Y) from the joint mass of components and outputs."""
    joint = jax.nn.one_hot(labels, count, axis=0) @ joint
    return _entropy(joint.sum(0)) + _entropy(joint.sum(1)) - _entropy(joint)


def information(channel, prior, target):
    if isinstance(channel, bm.PoissonChannel):
        rates = prior.atoms @ channel.phi.T + channel.dark_current
        mass = jnp.exp(jax.scipy.stats.poisson.logpmf(COUNTS, rates[:, None]).sum(-1))
        joint = mass * (prior.weights / prior.weights.sum())[:, None]
        if target == "signal":
            return _about_groups(joint, jnp.arange(len(joint)), len(joint))
        return _about_groups(joint, prior.labels, prior.num_classes)

    noise = _dense(channel.noise_cov[None], len(channel.phi))
    signal, nuisance = _pushed(prior, channel.phi), _pushed(channel.input_noise, channel.phi)
    pairs = _densities(
        signal[1][:, None] + nuisance[1] + channel.noise_mean,
        signal[2][:, None] + nuisance[2] + noise,
    )
    joint = jnp.einsum("a,b,aby->ay", signal[0], nuisance[0], pairs)
    if target == "class":
        return _about_groups(joint, prior.labels, prior.num_classes)
    weights, means, covs = nuisance if target == "signal" else signal
    rest = weights @ _densities(means + 0 * channel.phi[0, 0], covs + noise)
    return _entropy(joint.sum(0)) - _entropy(rest)
