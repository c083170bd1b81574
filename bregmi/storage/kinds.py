"""The classes that files can hold. Channels and priors add themselves, by `saved_as`.

A kind's name and its fields' names are part of the format. If a class or field is renamed or
dropped, its entry here must go on accepting the old names; a new field needs a default.
"""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from bregmi import constraints
from bregmi.binary import BinaryDesign, LogisticLink, Micromirrors
from bregmi.channels import Channel, Simulation
from bregmi.core import checks
from bregmi.core.covariance import LowRank
from bregmi.core.saved_classes import OUTSIDE, SAVED_CLASSES, name_in_files
from bregmi.inference import Estimate
from bregmi.inference.methods import choose_method
from bregmi.inference.posteriors import Posterior, _Query
from bregmi.online import Experiment, OnlineSimulation
from bregmi.online.log import Log
from bregmi.online.rounds import Rounds, Stack
from bregmi.optimize.result import CODES, Checkpoint, Design, History, Run
from bregmi.priors import Prior

MAX_BATCH = 2**14


def _own_fields(obj: Any) -> dict[str, Any]:
    return {field.name: vars(obj)[field.name] for field in dataclasses.fields(obj)}


class Kind(NamedTuple):
    """`build(**fields(obj))` checks the fields and gives `obj`. A model's arrays live in JAX."""

    cls: type
    build: Callable[..., Any]
    is_model: bool
    fields: Callable[[Any], dict[str, Any]] = _own_fields


def _model(cls: type, field: str, rank: int) -> Kind:
    """A class whose constructor checks it. Axes of `field` beyond `rank` are those of `vmap`."""

    def build(**fields: Any) -> Any:
        shape = np.shape(operator.attrgetter(field)(SimpleNamespace(**fields)))
        batch = shape[: max(len(shape) - rank, 0)]
        if not batch:
            return cls(**fields)
        checks.as_count("the size of a batch", int(np.prod(batch)), high=MAX_BATCH)
        fields = jax.device_get(fields)
        members = [cls(**_member(fields, index)) for index in np.ndindex(batch)]

        def stack(*leaves: Any) -> Any:
            return jax.device_put(np.reshape(leaves, batch + leaves[0].shape))

        return jax.tree.map(stack, *members)

    return Kind(cls, build, True)


def _member(fields: dict[str, Any], index: tuple[int, ...]) -> dict[str, Any]:
    return jax.tree.map(lambda leaf: leaf[index] if isinstance(leaf, np.ndarray) else leaf, fields)


def _record(cls: type, check: Callable[[Any], None] = lambda _: None) -> Kind:
    """A result, whose fields must have their annotated types and pass `check`."""
    hints = typing.get_type_hints(cls)

    def build(**fields: Any) -> Any:
        record = cls(**fields)
        for field in dataclasses.fields(cls):
            if not _is_a(value := getattr(record, field.name), hints[field.name]):
                raise ValueError(f"{field.name} cannot be of type {type(value).__name__}")
        check(record)
        return record

    return Kind(cls, build, False)


def _is_a(value: Any, hint: Any) -> bool:
    if hint is jax.Array:
        return (
            isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind not in "US"
        )
    if typing.get_origin(hint) in (tuple, list, dict):
        return type(value) is typing.get_origin(hint)
    if options := typing.get_args(hint):
        return any(_is_a(value, option) for option in options)
    return hint is Any or isinstance(value, hint)


def _check_estimate(estimate: Estimate) -> None:
    for name in ("stderr", "lower", "upper"):
        checks.check_shape(name, getattr(estimate, name), estimate.value.shape)
    checks.require("stderr", estimate.stderr, lambda error: ~(error < 0), "not be negative")


def _estimate(**fields: Any) -> Estimate:
    """Older files hold `num_samples` as one integer, and no verdict."""
    if type(count := fields.get("num_samples")) is int:
        count = checks.as_count("num_samples", count, low=0, high=2**31 - 1)
        fields["num_samples"] = jax.device_put(np.full(np.shape(fields["value"]), count, np.int32))
    return _record(Estimate, _check_estimate).build(**fields)


def _run(**fields: Any) -> Run:
    """Older files have no `unresolved`."""
    never = jax.device_put(np.zeros(np.shape(fields["diverged"]), bool))
    return _record(Run).build(**{"unresolved": never} | fields)


def _check_design(design: Design) -> None:
    checks.require("code", design.code, lambda code: np.isin(code, CODES), "be known")
    steps, runs = design.history.objective.shape, design.checkpoint.runs.diverged.shape
    if not steps or design.checkpoint.history.objective.shape != steps + runs[-1:]:
        raise ValueError("history and checkpoint must have the same steps and restarts")
    if design.channel.phi.shape[:-2] != steps[:-1]:
        raise ValueError("channel and history must have the same batch axes")


def _check_binary(design: BinaryDesign) -> None:
    checks.check_shape("masks", design.masks, design.channel.phi.shape)
    checks.require("masks", design.masks, lambda masks: np.isin(masks, (0, 1)), "be 0 or 1")
    if design.times is not None:
        checks.check_shape("times", design.times, design.masks.shape[:-1])
        checks.check_nonnegative("times", design.times)


def _check_stack(stack: Stack) -> None:
    checks.check_shape("starts", stack.starts, stack.channels.phi.shape[:-2])
    if stack.starts.dtype.kind != "i" or not stack.starts.ndim:
        raise ValueError("starts must be a vector of integers")


def _posterior_fields(belief: Posterior) -> dict[str, Any]:
    """Its method is kept by name, and its devices are not kept."""
    fields = _own_fields(belief)
    query = {
        name: getattr(belief.query, name) for name in ("key", "channel", "prior", "y", "target")
    }
    del fields["query"]
    return fields | query | {"method": belief.method}


def _posterior(
    key: Any, channel: Any, prior: Any, y: Any, target: str, method: str, **summary: Any
) -> Posterior:
    chosen, channel = choose_method("conditioner", method, channel, prior, target)
    y = channel.as_measurements(y)
    query = _Query(checks.as_key(key), channel, prior, y, target, chosen, None)
    belief = _record(Posterior).build(**summary, query=query)
    checks.check_shape("mean", belief.mean, (*y.shape[:-1], prior.dimension))
    checks.check_shape("class_probs", belief.class_probs, (*y.shape[:-1], None))
    return belief


def _constraint(make: Callable[..., Any], *example: float) -> Kind:
    return Kind(type(make(*example)), make, True)


def _channel_or_prior(cls: type) -> Kind:
    return _model(cls, "phi", 2) if issubclass(cls, Channel) else _model(cls, "weights", 1)


def kind_named(name: str) -> Kind:
    if name in SAVED_CLASSES:
        return _channel_or_prior(SAVED_CLASSES[name])
    if name in _other_kinds():
        return _other_kinds()[name]
    if name.startswith(OUTSIDE):
        own = name.removeprefix(OUTSIDE)[:80]
        raise ValueError(f"it holds a class with saved_as = {own!r}; import its module first")
    raise ValueError(f"it holds a {name[:80]!r}, unknown to this release; upgrade bregmi")


def name_of(cls: type) -> str | None:
    """Its name in files, or None if they cannot hold it."""
    if issubclass(cls, Channel | Prior) and (name := name_in_files(cls)) is not None:
        return name
    return next((name for name, kind in _other_kinds().items() if kind.cls is cls), None)


@functools.cache  # and lazy, as making a constraint starts JAX's backend
def _other_kinds() -> dict[str, Kind]:
    return {
        "LowRank": _model(LowRank, "factors", 3),
        "Estimate": Kind(Estimate, _estimate, False),
        "Simulation": _record(Simulation),
        "Design": _record(Design, _check_design),
        "History": _record(History),
        "Design.checkpoint": _record(Checkpoint),
        "Design.checkpoint.runs": Kind(Run, _run, False),
        "Posterior": Kind(Posterior, _posterior, True, _posterior_fields),
        "BinaryDesign": _record(BinaryDesign, _check_binary),
        "LogisticLink": _model(LogisticLink, "channel.phi", 2),
        "Micromirrors": _model(Micromirrors, "exposure", 0),
        "Experiment": _model(Experiment, "channel.phi", 2),
        "Experiment.log": _record(Log),
        "Experiment.rounds": _model(Rounds, "phi", 2),
        "Experiment.rounds.stack": _record(Stack, _check_stack),
        "OnlineSimulation": _record(OnlineSimulation),
        "constraints.box": _constraint(constraints.box, 0, 1),
        "constraints.combine": Kind(
            type(constraints.combine([])),
            constraints.combine,
            True,
            lambda chain: {"constraints": chain.parts},
        ),
        "constraints.energy": _constraint(constraints.energy, 1),
        "constraints.nonnegative": _constraint(constraints.nonnegative),
        "constraints.orthonormal": _constraint(constraints.orthonormal),
        "constraints.photon_budget": _constraint(constraints.photon_budget),
        "constraints.unit_rows": _constraint(constraints.unit_rows),
    }
