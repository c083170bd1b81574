"""What the next rows of a Gaussian channel tell, given the last, for Gaussian mixtures.

Given y, Z = X + N is a mixture with one Gaussian for each pair of components. Only its law under
the new rows is formed, so no n×n matrix is. The class's information is that mixture's. For X,

    I(X; Y′ | y) = I(Z; Y′ | y) − E I(N; Y′ | y, X),

where knowing X leaves the same problem for N alone, with y − ΦX observed; and likewise for N.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.gaussians import GaussianPairs
from bregmi.conditioners.push import Source, locations
from bregmi.core import covariance
from bregmi.core.numerics import adjoint
from bregmi.core.pytree import Pytree, assemble, static, unchecked_replace
from bregmi.core.settings import precise
from bregmi.inference import mutual_information, posterior
from bregmi.priors import GaussianMixture

# Posterior draws of the target for each step's second term.
_DRAWS = 4


class Predictor(Pytree):
    """Past rows in a white frame. Arrays over pairs are (noise components, signal components)."""

    sources: tuple[Source, Source | None]
    crosses: tuple[Array | None, ...]  # of each Gaussian source with the past measurements
    phi: Array
    noise_cov: Array
    pairs: GaussianPairs

    @classmethod
    def of(cls, past: GaussianChannel, source: Source, other: Source | None) -> "Predictor":
        pairs = GaussianPairs.of(past, source, other)
        phi = pairs.frame @ past.phi
        crosses = tuple(
            covariance.cross(each.covs, phi) if isinstance(each, GaussianMixture) else None
            for each in (source, other)
        )
        noise_cov = pairs.frame @ past.noise_matrix @ adjoint(pairs.frame)
        return cls((source, other), crosses, phi, noise_cov, pairs)

    def predict(self, phi: Array, y: Array) -> GaussianMixture:
        """The law of `phi` @ Z given `y`, up to a shift, labelled by the class of the signal."""
        (log_joint, white), whitener = self.pairs.observe(y), self.pairs.factor.whitener

        means, cross = jnp.zeros((), white.dtype), jnp.zeros((1, 1, len(phi), len(y)), white.dtype)
        for axis, (source, own) in enumerate(zip(self.sources, self.crosses, strict=True)):
            if source is not None:
                centred = locations(source) - source.weights @ locations(source)
                means += jnp.expand_dims(centred @ phi.T, axis)
            if own is not None:
                cross += jnp.expand_dims(phi @ own, axis)
        white_gain = cross @ adjoint(whitener)
        means += (white_gain * white[..., None, :]).sum(-1)

        # Joseph's form, a sum of squares: subtracting what y explains could leave it negative.
        gain = white_gain @ whitener
        unexplained = phi - gain @ self.phi
        covs = gain @ self.noise_cov @ adjoint(gain)
        for axis, source in enumerate(self.sources):
            if isinstance(source, GaussianMixture):
                covs += _push_pairs(source, unexplained, 1 - axis)

        first, pairs = self.sources[0], log_joint.shape
        return assemble(
            GaussianMixture,
            weights=jax.nn.softmax(log_joint.ravel()),
            labels=jnp.tile(first.labels, pairs[0]),
            num_classes=first.num_classes,
            means=means.reshape(-1, len(phi)),
            covs=jnp.broadcast_to(covs, pairs + covs.shape[2:]).reshape(-1, *covs.shape[2:]),
            guard=None,
        )


def _push_pairs(source: GaussianMixture, rows: Array, axis: int) -> Array:
    """Push each covariance through its own `rows`, whose `axis` runs over the components."""
    shape = source.weights.shape
    covs = jax.tree.map(lambda x: jnp.broadcast_to(x, x.shape or shape)[:, None], source.covs)
    over_others = jax.vmap(lambda cov, own: covariance.push(cov, own)[0], (None, 0))
    return jax.vmap(over_others, (0, axis), axis)(covs, rows)


class NextInformation(Pytree):
    """A target for `design`: weighted information from new rows, given the measurements `y`."""

    weights: dict[str, Array]
    y: Array
    both: Predictor
    # By target: the other source, if any, and draws of y less the target's part.
    others: dict[str, tuple[Predictor, Array]]
    num_samples: int = static()

    @classmethod
    def of(
        cls,
        key: Array,
        past: GaussianChannel,
        prior: Source,
        y: Array,
        weights: dict[str, Array],
        num_atoms: int,
        num_samples: int,
    ) -> "NextInformation":
        others = {}
        for name, other in (("signal", past.input_noise), ("nuisance", prior)):
            if name in weights and other is not None:
                if len(other.weights) == 1:  # then only its mean depends on what is observed
                    rests = y[None]
                else:
                    draws = posterior(key, past, prior, y, target=name).sample(key, num_atoms)
                    rests = y - draws @ past.phi.T
                others[name] = Predictor.of(past, other, None), rests
        return cls(weights, y, Predictor.of(past, prior, past.input_noise), others, num_samples)

    @precise
    def __call__(self, key: Array, channel: GaussianChannel) -> Array:
        phi = channel.phi
        direct = unchecked_replace(
            channel, phi=jnp.eye(len(phi), dtype=phi.dtype), input_noise=None
        )

        def information(key: Array, law: GaussianMixture, target: str, count: int) -> Array:
            return mutual_information(key, direct, law, target=target, num_samples=count)

        def about_other(key: Array, other: Predictor, rests: Array) -> Array:
            def one(key: Array) -> Array:
                pick_key, draw_key = jax.random.split(key)
                law = other.predict(phi, jax.random.choice(pick_key, rests))
                return information(draw_key, law, "signal", -(-self.num_samples // _DRAWS))

            return jax.vmap(one)(jax.random.split(key, min(_DRAWS, len(rests)))).mean()

        law, terms = self.both.predict(phi, self.y), []
        total_key, other_key = jax.random.split(key)
        for name, weight in self.weights.items():
            target = "class" if name == "class" else "signal"
            term = information(total_key, law, target, self.num_samples)
            if name in self.others:
                term -= about_other(other_key, *self.others[name])
            terms.append(weight * term)
        return jnp.stack(terms).sum()
