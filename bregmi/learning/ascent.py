"""AdamW in compiled loops, several at a time."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from bregmi.core.numerics import compiled

T = TypeVar("T")

_CHUNK = 500  # steps between looks at Ctrl-C and the progress bar
_WARM_UP = 20


class Pace(NamedTuple):
    rate: float
    decay: float


class Job(NamedTuple):
    """A pytree with `loss(params, step)`, and for each entry of the dict `params` its pace."""

    objective: Any
    params: dict[str, Any]
    paces: dict[str, Pace]
    steps: int


def _optimizer(paces: dict[str, Pace], steps: Any) -> optax.GradientTransformation:
    def share(step: Array) -> Array:
        return jnp.minimum((step + 1) / _WARM_UP, 1) * (1 + jnp.cos(jnp.pi * step / steps)) / 2

    parts = {
        name: optax.chain(optax.add_decayed_weights(pace.decay), optax.scale(-pace.rate))
        for name, pace in paces.items()
    }
    by_name = optax.partition(parts, {name: name for name in paces})
    return optax.chain(optax.scale_by_adam(b2=0.98), by_name, optax.scale_by_schedule(share))


@compiled()
def _initial_state(paces: dict[str, Pace], params: Any) -> Any:
    return _optimizer(paces, 1).init(params)


@compiled()
def _advance(job: Job, state: Any, first: Any, last: Any) -> tuple[Any, Any]:
    optimizer = _optimizer(job.paces, job.steps)

    def step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        updates, state = optimizer.update(
            jax.grad(job.objective.loss)(params, number), state, params
        )
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(first, last, step, (job.params, state))


def on_device(tree: Any) -> Any:
    """In float32, whatever JAX's setting, and on the caller's default device in any thread."""

    def single(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        return np.asarray(leaf, np.int32 if np.asarray(leaf).dtype.kind in "iu" else np.float32)

    return jax.device_put(jax.tree.map(single, tree), jax.device_put(0).device)


class Workers:
    """Threads that run a fit's ascents side by side, as one is too small to fill two cores."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        self._stop = threading.Event()
        self._bar = tqdm(total=0, desc="fit", unit="step", disable=None, leave=False, delay=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        self._bar.close()

    def map(self, function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
        return list(self._pool.map(function, *arguments))

    def descend(self, jobs: list[Job]) -> list[dict[str, Any]]:
        """The final parameters of each of the `jobs`, which have the same shapes."""
        self._bar.total += sum(job.steps for job in jobs)
        jobs = on_device(jobs)
        states = [_initial_state(job.paces, job.params) for job in jobs]
        _advance(jobs[0], states[0], *on_device((0, 0)))  # compiles once, where Ctrl-C is held
        return self.map(self._descend, jobs, states)

    def _descend(self, job: Job, state: Any) -> dict[str, Any]:
        steps = int(job.steps)
        for first in range(0, steps, _CHUNK):
            if self._stop.is_set():
                break
            span = np.array([first, min(first + _CHUNK, steps)], np.int32)
            limits = jax.device_put(tuple(span), job.steps.device)  # type: ignore[attr-defined]
            params, state = jax.block_until_ready(_advance(job, state, *limits))
            job = job._replace(params=params)
            self._bar.update(int(span[1]) - first)
        params = jax.device_get(job.params)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
            raise ValueError("the ascent diverged; check X for extreme values, and its units")
        return params
