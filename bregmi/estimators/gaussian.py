"""The closed-form rule of the Gaussian channel, on the m-dimensional model.

Y is the sum of a signal with components A and a noise with components B, so

    I(signal; Y) = E ½ log det(I + N_B⁻¹ S_A) + I(A, B; Y) − I(B; noise).

The first term is a formula, and is all there is for one Gaussian of each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.push import Components, Source, project, roles
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import diagonals, epsilon, select, symmetric
from bregmi.estimators.atoms import atom_information
from bregmi.estimators.labels import LabelInformation, Term
from bregmi.estimators.mixtures import mixture_information
from bregmi.estimators.result import Estimate, standard_error, unbiased
from bregmi.noise import GaussianNoise
from bregmi.priors import Discrete

Model = tuple[Components, Components]


class _Options(NamedTuple):
    plan: Plan
    num_classes: int | None  # None asks for the signal
    atoms: bool


def gaussian_information(
    key: Array, channel: GaussianChannel, prior: Source, target: str, plan: Plan
) -> Estimate:
    source, interference = roles(channel, prior, target)
    signal, noise, noise_factor, _, _, valid = project(
        channel, source, interference, one_sided=True
    )
    if jnp.iscomplexobj(signal.means):
        signal, noise = _as_real(signal), _as_real(noise)
        noise_factor = factorize(jax.lax.stop_gradient(noise.covs))
    by_class = target == "class"
    gain, paired = jnp.ones((), signal.means.dtype), jnp.array(False)
    if len(signal.weights) * len(noise.weights) > 1:
        signal, gain, paired = _lift_weak_signal(
            signal, noise_factor.precision, len(noise.weights), by_class
        )
    labels = source.given_labels if by_class else None
    options = _Options(plan, source.num_classes if by_class else None, isinstance(source, Discrete))
    value, stderr = _rule((signal, noise), (key, labels, paired, noise_factor), options)
    scale = jnp.where(valid & jnp.isfinite(value), 1 / gain, jnp.nan)
    is_formula = len(signal.weights) * len(noise.weights) == 1
    return unbiased(value * scale, stderr * scale, num_samples=0 if is_formula else None)


def _as_real(components: Components) -> Components:
    """Circular complex components as real ones in twice the dimension."""
    weights, means, covs = components
    blocks = jnp.block([[covs.real, -covs.imag], [covs.imag, covs.real]])
    return Components(weights, jnp.concatenate([means.real, means.imag], -1), blocks / 2)


def _lift_weak_signal(
    signal: Components, precisions: Array, noises: int, by_class: bool
) -> tuple[Components, Array, Array]:
    """An equivalent signal whose information survives rounding and sampling error.

    Weak information is linear in the signal's power, so the signal is amplified by `gain`. To
    second order it depends on the covariance alone, so against a noise mixture the signal becomes
    one Gaussian, whose two mixture terms can then be `paired` on the same draws.
    """
    weights, means, covs = signal
    # Σ_b N_b⁻¹ bounds each term, and spares a pass over all pairs of components.
    bound = precisions.sum(0)
    power = jax.lax.stop_gradient(((means @ bound) * means).sum(-1) + (bound * covs).sum((1, 2)))
    # An empty component must not hide a weak signal, nor overflow when it is amplified.
    power = (power * jnp.where(weights > 0, 1, 1e-20)).max()
    paired = jnp.array(False)
    least = epsilon(means) * 8
    if not by_class and noises > 1:
        least, paired = epsilon(means) ** 0.5 * 4, power < 0.05 * noises**0.5
        centred = means - weights @ means
        shared = covs[0] if len(covs) == 1 else jnp.tensordot(weights, covs, 1)
        total = shared + (centred.T * weights) @ centred
        first = jnp.zeros_like(weights).at[0].set(1)
        weights, means, covs = select(paired, Components(first, 0 * means, total[None]), signal)
    # With no power there is nothing to amplify; if it is NaN, so is the result.
    gain = jnp.where((power > 1e-36) & (power < least), least / power, 1)
    return Components(weights, means * jnp.sqrt(gain), covs * gain), gain, paired


def _pairs(fast: Components, slow: Components) -> Components:
    """Every component of one mixture added to every one of another, whose index runs slowest."""
    m = fast.means.shape[1]
    covs = slow.covs[:, None] + fast.covs
    if covs.shape[:2] != (1, 1):
        covs = jnp.broadcast_to(covs, (len(slow.weights), len(fast.weights), m, m))
    return Components(
        jnp.outer(slow.weights, fast.weights).ravel(),
        (slow.means[:, None] + fast.means).reshape(-1, m),
        covs.reshape(-1, m, m),
    )


@closed_form
def _rule(model: Model, constants: Any, options: _Options) -> tuple[Array, Array, Model]:
    signal, noise = model
    key, labels, paired, noise_factor = constants
    plan, num_classes, atoms = options
    signals, noises = len(signal.weights), len(noise.weights)
    # For classes the noise's index runs fastest, so that each signal component fills a tile.
    by_class = num_classes is not None
    output, to_model = jax.vjp(lambda s, n: _pairs(n, s) if by_class else _pairs(s, n), *model)
    factor = noise_factor if atoms and noises == 1 else factorize(output.covs)
    terms = []
    # Both mixture terms take the same control, or paired draws would not cancel.
    controlled = signals * noises > 8
    if not by_class and not (atoms and noises == 1):
        terms.append(_log_determinants(signal, noise, factor, noise_factor))
    if noises > 1 and by_class:
        labels = jnp.repeat(jnp.arange(signals) if labels is None else labels, noises)
    if signals * noises > 1:
        estimator = LabelInformation(
            output.weights, labels, num_classes or 0, noises if by_class else 1
        )
        term = _label_information(key, plan, estimator, output, factor, controlled)
        terms.append(term._replace(gradient=to_model(term.gradient)))
    if noises > 1 and not by_class:
        # The noise alone is as hard to integrate but far cheaper, so it gets more draws.
        more = min(round((2 * signals) ** 0.5), 8)
        repeat = jnp.where(paired, more, 1)
        estimator = LabelInformation(noise.weights, None, 0)
        term = _label_information(
            key, plan.times(more), estimator, noise, noise_factor, controlled, repeat
        )
        gradient = jax.tree.map(jnp.zeros_like, signal), jax.tree.map(jnp.negative, term.gradient)
        terms.append(Term(-term.replicates, term.stderr_floor, gradient))
    if not terms:
        zero = 0 * factor.half_logdet[0]
        return zero, zero, jax.tree.map(jnp.zeros_like, model)
    total = jax.tree.map(lambda first, *rest: sum(rest, first), *terms)
    value = total.replicates.mean() + 0 * factor.half_logdet.sum()  # NaN if there is no density
    hidden = total.stderr_floor * jnp.where(paired, value, 1)
    stderr = standard_error(total.replicates, hidden) if signals * noises > 1 else 0 * value
    return value, stderr, total.gradient


def _label_information(
    key: Array,
    plan: Plan,
    estimator: LabelInformation,
    mixture: Components,
    factor: Factor,
    controlled: bool,
    repeat: Array | None = None,
) -> Term:
    if len(mixture.covs) > 1:
        return mixture_information(key, plan, estimator, mixture, factor, repeat, controlled)
    # Components that share a covariance are atoms in white noise.
    whitener = factor.whitener[0]
    means = mixture.means @ whitener.T
    term = atom_information(key, plan, GaussianNoise(), estimator, means, repeat)
    weights_gradient, means_gradient = term.gradient
    # Information is unchanged by a linear map of y, which ties this slope to that in the means.
    cov_gradient = -whitener.T @ symmetric(means.T @ means_gradient) @ whitener / 2
    gradient = Components(weights_gradient, means_gradient @ whitener, cov_gradient[None])
    return Term(term.replicates, term.stderr_floor, gradient)


def _log_determinants(
    signal: Components, noise: Components, factor: Factor, noise_factor: Factor
) -> Term:
    """E ½ log det(I + N_B⁻¹ S_A), with its relative accuracy kept however small it is."""
    m = signal.means.shape[1]
    shape = (len(noise.weights), len(signal.weights)) if len(factor.root) > 1 else (1, 1)
    precisions, noise_precisions = factor.precision.reshape(*shape, m, m), noise_factor.precision
    ratios = factor.half_logdet.reshape(shape) - noise_factor.half_logdet[:, None]
    # The trapezoid rule on ∫ tr((N + tS)⁻¹S) dt is right to third order.
    trapezoid = ((precisions + noise_precisions[:, None]) * signal.covs).sum((2, 3)) / 4
    weak = jnp.abs(trapezoid) < 3 * epsilon(ratios) ** (1 / 3)
    ratios = jnp.where(weak, trapezoid + 0 * ratios, ratios)
    ratios = jnp.broadcast_to(ratios, (len(noise.weights), len(signal.weights)))

    # One covariance that all components share takes all of their weight.
    rows, columns = (
        w if size > 1 else jnp.ones(1, w.dtype)
        for w, size in zip((noise.weights, signal.weights), shape, strict=True)
    )
    weighted = precisions * jnp.outer(rows, columns)[..., None, None] / 2
    # C⁻¹ − N⁻¹ = −C⁻¹ S N⁻¹, which does not cancel.
    covs = jnp.broadcast_to(signal.covs, precisions.shape[1:])
    noise_slope = -symmetric(jnp.einsum("baij,ajk->bik", weighted, covs) @ noise_precisions)
    gradient = tuple(
        Components(slope, jnp.zeros_like(part.means), _sum_to(cov_slope, part.covs))
        for part, slope, cov_slope in (
            (signal, noise.weights @ ratios, weighted.sum(0)),
            (noise, ratios @ signal.weights, noise_slope),
        )
    )
    # A pivot far below its diagonal entry is a difference of large, rounded numbers.
    loss = ((factor.root**2).sum(-1) / diagonals(factor.root) ** 2 - 1).sum(-1).reshape(shape)
    rounding = epsilon(ratios) * (rows @ jnp.where(weak, 0, loss) @ columns)
    return Term((noise.weights @ ratios @ signal.weights)[None], rounding, gradient)


def _sum_to(slopes: Array, covs: Array) -> Array:
    return slopes if len(slopes) == len(covs) else slopes.sum(0, keepdims=True)
