"""Mirror descent, in place of Wang et al., eq 36."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from bregmi.core import checks
from bregmi.theory.bregman import Generator
from bregmi.theory.duality import inverse_gradient


def mirror_descent(
    learning_rate: optax.ScalarOrSchedule,
    *,
    generator: Generator | None = None,
    weight: ArrayLike = 1.0,
) -> optax.GradientTransformation:
    """x⁺ = argmin ⟨g, x⟩ + ⟨W, D_F(x, x_t)⟩ / η, for each array x of the parameters.

    Without a generator this is the multiplicative update x⁺ = x_t exp(−ηg) of F = x log x. Each
    entry then keeps its sign, so a Poisson Φ stays non-negative, and an entry of 0 stays 0.

    Args:
        learning_rate: η, a number or an optax schedule.
        generator: F, a function of one array. The step is then found by Newton's method, and is
            NaN if there is none, which `design` reports as a divergence.
        weight: W, which broadcasts to the value of F. ⟨W, F⟩ must be strictly convex.
    """
    if not callable(learning_rate):
        checks.check_nonnegative("learning_rate", checks.as_array("learning_rate", learning_rate))
    if generator is not None and not callable(generator):
        raise ValueError(f"generator must be a function or None, not {type(generator).__name__}")
    weight = checks.as_array("weight", weight, real=True)
    if generator is None:
        checks.require("weight", weight, lambda w: w > 0, "be positive without a generator")

    def change(x: Array, step: Array) -> Array:
        if jnp.iscomplexobj(x):
            raise ValueError("mirror_descent needs real parameters, but they are complex")
        if generator is None:
            return x * jnp.expm1(-jnp.sign(x) * step / weight).astype(x.dtype)

        def potential(point: Array) -> Array:
            return (weight * generator(point)).sum()

        return inverse_gradient(potential, jax.grad(potential)(x) - step, x) - x

    def at_rate(learning_rate: Any) -> optax.GradientTransformation:
        def update(gradient: Any, params: Any) -> Any:
            if params is None:
                raise ValueError("mirror_descent needs params in its update")
            return jax.tree.map(lambda x, g: change(x, learning_rate * g), params, gradient)

        return optax.stateless(update)

    # This takes a schedule too, and keeps the rate in the state that saved designs hold.
    return optax.inject_hyperparams(at_rate)(
        learning_rate if callable(learning_rate) else 1.0 * learning_rate
    )
