"""`posterior`: what measurements say about the signal or the nuisance."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from bregmi.channels import Channel, raise_if_nan
from bregmi.core import checks
from bregmi.core.draws import flat_mesh, map_rows
from bregmi.core.numerics import common_precision, compiled
from bregmi.core.padding import move_to_front, with_padded_rows
from bregmi.core.pytree import Pytree, static, unchecked_replace
from bregmi.inference.methods import Method, choose_method
from bregmi.priors import Prior

UNRESOLVED = (
    "sampling cannot resolve the posterior of some y: it is too narrow, or has too many modes, for "
    "the draws to follow. Under jax.jit only those rows are NaN, and diagnostics['resolved'] marks "
    "them. A Discrete prior is always exact, and method='laplace' gives one mode"
)


class _Query(Pytree):
    key: Array
    channel: Channel
    prior: Prior
    y: Array
    target: str = static()
    method: Method = static()
    mesh: Mesh | None = static()


class Posterior(Pytree):
    """The posterior for each y; leading axes are those of `y`.

    Attributes:
        mean: (..., n), the reconstruction with the least squared error.
        class_probs: (..., num_classes).
        log_evidence: (...), log p(y).
        diagnostics: arrays (...) that the method reports, such as "ess"; empty if it is exact.
    """

    mean: Array
    class_probs: Array
    log_evidence: Array
    diagnostics: dict[str, Array]
    query: _Query

    @property
    def method(self) -> str:
        return self.query.method.name

    @property
    def covariance(self) -> Array:
        """(..., n, n), computed each time it is read."""
        return _evaluate(self.query, "covariance")

    def sample(self, key: Array, num_samples: int) -> Array:
        """Draws from the posterior, (num_samples, ..., n)."""
        return self.sample_with_labels(key, num_samples)[0]

    def sample_with_labels(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """`sample`, and the class of each draw, (num_samples, ...)."""
        count = checks.as_count("num_samples", num_samples)
        x, labels = _evaluate(self.query, "sample", checks.as_key(key), count)
        return move_to_front(x, -2), move_to_front(labels, -1)


def posterior(
    key: Array,
    channel: Channel,
    prior: Prior,
    y: ArrayLike,
    *,
    target: str = "signal",
    method: str = "auto",
    mesh: Mesh | None = None,
) -> Posterior:
    """The posterior of the signal, or of the nuisance, given measurements `y` of shape (..., m).

    Args:
        key: used only by methods that sample.
        target: "signal" or "class" for X and its class, "nuisance" for N and its class.
        method: "auto" picks the most accurate method that serves the problem.
        mesh: devices to spread the observations over.
    """
    chosen, channel = choose_method("conditioner", method, channel, prior, target)
    y = channel.as_measurements(y)
    query = _Query(checks.as_key(key), channel, prior, y, target, chosen, flat_mesh(mesh))
    mean, class_probs, log_evidence, diagnostics = _evaluate(query, "summary")
    result = Posterior(mean, class_probs, log_evidence, diagnostics, query)
    checks.require_true(diagnostics.get("resolved", True), UNRESOLVED)
    raise_if_nan(result.log_evidence, channel)
    return result


def _evaluate(query: _Query, statistic: str, key: Array | None = None, count: int = 1) -> Any:
    def of_rows(y: Array) -> Any:
        return _evaluate_rows(unchecked_replace(query, y=y), statistic, key, count)

    return with_padded_rows(of_rows, query.y)


@compiled("statistic", "count")
def _evaluate_rows(query: _Query, statistic: str, key: Array | None, count: int) -> Any:
    channel, prior, y = common_precision((query.channel, query.prior, query.y))
    condition, width = query.method.conditioner(channel, prior, query.target)
    source = channel.input_noise if query.target == "nuisance" else prior  # type: ignore[attr-defined]

    def one(row: tuple[Array, Array]) -> Any:
        index, observed = row
        belief = condition(jax.random.fold_in(query.key, index), observed)
        if statistic == "covariance":
            return belief.covariance()
        if key is not None:
            x, components = belief.sample(jax.random.fold_in(key, index), count)
            return x, source.labels[components]
        class_probs = source.sum_by_class(belief.component_probs)
        return belief.mean(), class_probs, belief.log_evidence, belief.diagnostics()

    width += prior.dimension * (prior.dimension if statistic == "covariance" else count)
    return map_rows(one, (jnp.arange(len(y)), y), width, query.mesh)
