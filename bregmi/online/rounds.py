"""Rounds of any channels as one channel, in buffers of fixed size.

Rounds are independent given the signal, so their log-likelihoods add. Each keeps its own channel,
whose settings therefore need no meaning here. Rounds of one shape form a stack, for `vmap`.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from bregmi.channels import Channel, StandardForm
from bregmi.core.numerics import compiled
from bregmi.core.pytree import Pytree, assemble, unchecked_replace
from bregmi.noise import NoiseModel

_UNUSED = -1


class Stack(Pytree):
    """Rounds of m rows. One that starts at row s has slot s // m, which no other can want.

    Attributes:
        channels: their leaves run over the slots. An unused slot holds a copy of some round.
        starts: the first row of each slot's round, or −1.
    """

    channels: Channel
    starts: Array

    @classmethod
    def empty(cls, channel: Channel, capacity: int) -> "Stack":
        slots = max(capacity // len(channel.phi), 1)
        channels = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots, *x.shape)), channel)
        return cls(channels, jnp.full(slots, _UNUSED, jnp.int32))

    @property
    def first(self) -> Channel:
        return jax.tree.map(lambda leaf: leaf[0], self.channels)

    @property
    def rows(self) -> Array:
        """Of each slot, (slots, m); all −1 if it is unused."""
        starts = self.starts[:, None]
        return jnp.where(starts < 0, _UNUSED, starts + jnp.arange(self.channels.phi.shape[1]))

    def fits(self, channel: Channel) -> bool:
        def layout(tree: Channel) -> Any:
            return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

        return layout(self.first) == layout(channel)

    def with_round(self, start: Array, channel: Channel) -> "Stack":
        slot = start // len(channel.phi)
        return jax.tree.map(lambda all, one: all.at[slot].set(one), self, Stack(channel, start))


class Rounds(Channel):
    """`phi` holds the rows of all rounds in order. Rows that are in no round have likelihood 1."""

    stacks: tuple[Stack, ...]

    @classmethod
    @compiled("cls", "capacity")
    def empty(cls, channel: Channel, capacity: int) -> "Rounds":
        """Room for `capacity` rows. More rounds like `channel` will not change its shapes."""
        phi = jnp.zeros((capacity, channel.phi.shape[1]), channel.phi.dtype)
        return assemble(cls, phi=phi, stacks=(Stack.empty(channel, capacity),))

    @property
    def is_linear(self) -> bool:
        return False

    def padded(self, rows: int, dtype: Any) -> Self:
        def longer(stack: Stack) -> Stack:
            empty = Stack.empty(stack.first, rows)
            return jax.tree.map(lambda new, old: new.at[: len(old)].set(old), empty, stack)

        phi = jnp.pad(self.phi, ((0, rows - len(self.phi)), (0, 0)))
        return unchecked_replace(self, phi=phi, stacks=tuple(map(longer, self.stacks)))

    def with_rows(self, start: Array, rows: Channel) -> Self:
        _check_settings(rows)
        stacks = self.stacks
        if not any(stack.fits(rows) for stack in stacks):
            stacks += (Stack.empty(rows, len(self.phi)),)
        stacks = tuple(s.with_round(start, rows) if s.fits(rows) else s for s in stacks)
        return unchecked_replace(self._with_blocks(start, phi=rows.phi), stacks=stacks)

    def standard_form(self, signed: bool = False) -> StandardForm:
        """Its means are those of each round's standard form, and y stays as it was read."""
        forms = [jax.vmap(lambda c: c.standard_form(signed))(s.channels) for s in self.stacks]
        rows = [stack.rows for stack in self.stacks]
        entries, capacity = jnp.concatenate([each.ravel() for each in rows]), len(self.phi)
        places = jnp.where(entries < 0, capacity, entries)
        order = jnp.full(capacity, _UNUSED).at[places].set(jnp.arange(len(places)), mode="drop")
        noise = _RoundsNoise(forms, rows, order)
        return StandardForm(
            Partial(_RoundsNoise.means, noise), jnp.zeros((), self.phi.dtype), noise
        )

    def explain_nan(self) -> str:
        return self.stacks[0].channels.explain_nan()


def _check_settings(channel: Channel) -> None:
    """A setting for each row may have another length, which would broadcast or fail much later."""
    m, n = channel.phi.shape

    def means(channel: Channel) -> Array:
        form = channel.standard_form()
        means = form.means(jnp.zeros(n, channel.phi.dtype))
        form.noise.log_likelihood(means, means)
        return means

    problem = f"the channel's settings do not suit a round of {m} rows; give update this round's"
    try:
        shape = jax.eval_shape(means, channel).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"{problem} ({error})") from error
    if shape != (m,):
        raise ValueError(f"{problem} (its means have shape {shape})")


class _RoundsNoise(NoiseModel):
    """The part of a noise model that posteriors use.

    Attributes:
        forms, rows: for each stack, its standard forms and `Stack.rows`.
        order: for each row, its place among all the entries of `rows`, or −1.
    """

    forms: list[StandardForm]
    rows: list[Array]
    order: Array

    @property
    def width(self) -> int:  # type: ignore[override]
        return sum(forms.noise.width for forms in self.forms)

    def means(self, x: Array) -> Array:
        return self._by_row(lambda form: form.means(x))

    def log_likelihood(self, y: Array, means: Array) -> Array:
        return self._sum(lambda f, y, mu: f.noise.log_likelihood(f.standardize(y), mu), y, means)

    def log_constant(self, y: Array) -> Array:
        return self._sum(lambda f, y: f.log_constant(f.standardize(y)), y)

    def is_valid(self, means: Array) -> Array:
        return self._sum(lambda f, mu: ~f.noise.is_valid(mu), means) == 0

    def is_possible(self, y: Array, means: Array) -> Array:
        return self._sum(lambda f, y, mu: ~f.noise.is_possible(f.standardize(y), mu), y, means) == 0

    def floored(self, means: Array, typical: Array) -> Array:
        typical = jnp.broadcast_to(typical, means.shape)
        return self._by_row(lambda f, mu, typical: f.noise.floored(mu, typical), means, typical)

    def link(self, means: Array, origin: Array) -> Array:
        return self._by_row(lambda f, mu, origin: f.noise.link(mu, origin), means, origin)

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        def both(form: StandardForm, y: Array, means: Array) -> Array:
            terms = form.noise.working_terms(form.standardize(y), means)
            return jnp.stack(jnp.broadcast_arrays(*terms))

        slope, curvature = self._by_row(both, y, means)
        return slope, curvature

    def _each(self, function: Callable[..., Array], axis: int, *vectors: Array) -> list[Array]:
        """`function(form, *vectors)` on each round's own rows, with a stack's slots on `axis`."""
        results = []
        for forms, rows in zip(self.forms, self.rows, strict=True):
            # The selection keeps a NaN in the slope of an unused slot from reaching any row.
            parts = [jnp.where(rows < 0, 1, vector[..., rows]) for vector in vectors]
            results.append(jax.vmap(function, (0, *[-2] * len(parts)), axis)(forms, *parts))
        return results

    def _sum(self, function: Callable[..., Array], *vectors: Array) -> Array:
        terms = jnp.concatenate(self._each(function, -1, *vectors), -1)
        is_used = jnp.concatenate([rows[:, 0] >= 0 for rows in self.rows])
        return jnp.where(is_used, terms, 0).sum(-1)

    def _by_row(self, function: Callable[..., Array], *vectors: Array) -> Array:
        parts = [part.reshape(*part.shape[:-2], -1) for part in self._each(function, -2, *vectors)]
        return jnp.where(self.order < 0, 0, jnp.concatenate(parts, -1)[..., self.order])
