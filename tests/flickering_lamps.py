"""A user's own prior, in one file."""

import jax

import bregmi as bm


class FlickeringLamps(bm.Prior):
    """One of the `spectra`, times a brightness that is uniform from 0.5 to 1.5."""

    spectra: jax.Array

    latent_dimension = 1
    saved_as = "example.FlickeringLamps"

    @property
    def dimension(self):
        return self.spectra.shape[-1]

    def transform(self, normals):
        return self.spectra * (0.5 + jax.scipy.special.ndtr(normals))
