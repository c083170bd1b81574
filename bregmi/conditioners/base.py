"""What an inference method knows after one observation."""

from collections.abc import Callable

from jax import Array


class Belief:
    """The posterior given one y. It lives inside compiled code, where unused parts cost nothing.

    Attributes:
        log_evidence: log p(y).
        component_probs: (K,), the posterior of the prior's components.
    """

    log_evidence: Array
    component_probs: Array

    def mean(self, mask: Array | None = None) -> Array:
        """E[X | y], (n,); with a (K,) `mask`, also given that the component is one of those."""
        raise NotImplementedError

    def covariance(self) -> Array:
        """Cov[X | y], (n, n)."""
        raise NotImplementedError

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Draws of X given y, (num_samples, n), and the component of each."""
        raise NotImplementedError

    def diagnostics(self) -> dict[str, Array]:
        return {}


# A method prepares, once, a map from (key, y) to a belief, and says how many numbers that holds.
Conditioner = tuple[Callable[[Array, Array], Belief], int]
