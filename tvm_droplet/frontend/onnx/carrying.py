"""Confirm what a model carries from call to call, by running it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import InputError
from ...runtime.carried import KEPT, Carried, Link
from ...runtime.metadata import Signature
from ...runtime.tensors import Arrays
from ...shapes.ranges import values_at
from ...shapes.sizes import Size, value_at
from ...verify.agreement import Tolerance, mismatch, model_tolerance
from ...verify.conversation import Conversation, Examples, Explicit, turns_of
from ...verify.reference import Reference, Run
from ..model import Carrying
from ..sized_checks import stretched
from .decoder import Roles
from .links import can_be_cut, carried_by_shapes

logger = logging.getLogger(__name__)

_FIRST, _SECOND = 3, 2  # positions of the chunks that it is tried on


def carrying_of(
    model: Signature,
    roles: Roles,
    conditions: Sequence[Size],
    ordinary: Reference,
    open_run: Callable[[], Run],
    unrounded: Run | None,
    given: Arrays,
    seed: int,
) -> Carrying | None:
    """`None` unless a state can stand for a caller who passes those outputs back in.

    `conditions` are the formulas by which the sizes decide a branch.
    """
    if (carried := carried_by_shapes(model, roles)) is None:
        return None
    run, examples = open_run(), partial(stretched, given)
    types = (spec.dtype for spec in (*model.inputs, *model.outputs))
    tolerance = max(model_tolerance(types), ordinary.tolerance)
    try:
        if (carried := _confirmed(replace(model, carried=carried), run, examples)) is None:
            return None
        model = replace(model, carried=carried)
        differs_when_long = roles.rescales or _branches_when_long(model, conditions)
        if can_be_cut(model, carried) and not differs_when_long:
            agrees = partial(_chunks_agree, unrounded or run, examples, tolerance)
            if tried := next(filter(agrees, _with_batches(model, roles)), None):
                carried = replace(carried, takes_chunks=True)
                model = replace(tried, carried=carried)
        talk = Conversation.of(model, ordinary, run, examples, seed)
    except InputError as error:
        logger.info("it gets no state, since it does not take its own outputs back: %s", error)
        return None
    logger.info("%s", _described(model, carried))
    return Carrying(carried, lambda reference: replace(talk, tolerance=reference.tolerance))


def require_carried(pairs: Mapping[str, str], model: Signature, carrying: Carrying | None) -> None:
    """Those that the user has asked for."""
    links = carrying.carried.links if carrying else ()
    paired = {model.inputs[link.input].name for link in links if link.output is not None}
    for source, result in pairs.items():
        if source not in paired:
            raise InputError(
                f"a state cannot pass {result!r} back as {source!r}: it must have the same type "
                "and shape, or else be that input with the new positions, whose range starts at 0"
            )


def _described(model: Signature, carried: Carried) -> str:
    first, *others = (repr(model.inputs[link.input].name) for link in carried.links)
    text = f"a state holds {first}" + (f" and {len(others)} more" if others else "")
    if context := carried.context(model.dimensions):
        text += f", for up to {context} positions"
    if carried.new and not carried.takes_chunks:
        text += " (no call is cut into chunks)"
    if made := sorted(carried.supplied - {link.input for link in carried.links}):
        text += ", and supplies " + ", ".join(repr(model.inputs[at].name) for at in made)
    return text


def _confirmed(model: Signature, run: Run, examples: Examples) -> Carried | None:
    """By two calls."""
    carried = model.carried
    assert carried is not None
    if carried.past is None:
        return carried
    calls = list[tuple[list[np.ndarray], list[np.ndarray]]]()

    def noting(inputs: Arrays) -> list[np.ndarray]:
        calls.append(([inputs[spec.name] for spec in model.inputs], run(inputs)))
        return calls[-1][1]

    state, count = Explicit(noting, model), carried.count or 1
    for turn in turns_of(model, [count, count], examples, seed=0):
        state.step(*turn)
    (first_inputs, _), (inputs, outputs) = calls
    links: list[Link] = []
    for link in carried.links:
        if link.output is not None:
            old, new = inputs[link.input], outputs[link.output]
            if link.axis is not None:
                if not _has_grown(old, new, link.axis, count):
                    return None
            elif old.shape != first_inputs[link.input].shape:
                return None
            elif _stays(model.inputs[link.input].name, old, new):
                link = replace(link, kind=KEPT)
            elif new.shape != old.shape:
                return None
        links.append(link)
    return replace(carried, links=tuple(links))


def _has_grown(old: np.ndarray, new: np.ndarray, axis: int, count: int) -> bool:
    """From one call's positions to those of two, with the first as they were."""
    if (old.shape[axis], new.shape[axis]) != (count, 2 * count):
        return False
    return np.array_equal(new.take(range(count), axis), old, equal_nan=True)


def _stays(name: str, old: np.ndarray, new: np.ndarray) -> bool:
    """Left empty, or passed on. Any other than an encoder's may be equal by chance."""
    return not new.size or (("encoder" in name or "cross" in name) and np.array_equal(old, new))


def _branches_when_long(model: Signature, conditions: Sequence[Size]) -> bool:
    """As for other rotary tables. The first chunks of a long call would take the wrong way."""
    carried, usual = model.carried, {x.name: x.usual for x in model.dimensions}
    assert carried is not None
    lengths = [x for x in model.dimensions if x.name in (carried.past, carried.new)]
    short = values_at(model.dimensions, usual | {x.name: 1 for x in lengths})
    long = values_at(model.dimensions, usual | {x.name: x.most for x in lengths})
    return any(value_at(condition, short) != value_at(condition, long) for condition in conditions)


def _with_batches(model: Signature, roles: Roles) -> list[Signature]:
    """The usual one, and the least: ONNX Runtime may take several new positions only in that."""
    batch = roles.label(roles.tokens, 0)
    least = (replace(x, usual=max(x.least, 1)) if x.name == batch else x for x in model.dimensions)
    return list(dict.fromkeys([model, replace(model, dimensions=tuple(least))]))


def _chunks_agree(run: Run, examples: Examples, tolerance: Tolerance, model: Signature) -> bool:
    """They do not where a position sees later ones, or where a past allows only one new one."""
    carried = model.carried
    assert carried is not None
    (whole,) = turns_of(model, [_FIRST + _SECOND], examples, seed=0)
    axes = {spec.name: axis for spec, axis in zip(model.inputs, carried.along, strict=False)}

    def part(start: int, count: int) -> dict[str, np.ndarray]:
        places, feeds = range(start, start + count), whole.feeds.items()
        return {x: a if axes[x] is None else a.take(places, axes[x]) for x, a in feeds}

    try:
        expected, state = Explicit(run, model).step(*whole), Explicit(run, model)
        parts = state.step(part(0, _FIRST), _FIRST), state.step(part(_FIRST, _SECOND), _SECOND)
    except InputError:
        return False
    changing = {link.output for link in carried.links if link.kind != KEPT}
    for at, axis in enumerate(carried.along[len(model.inputs) :]):
        if axis is not None or at in changing:
            joined = parts[1][at] if axis is None else np.concatenate([x[at] for x in parts], axis)
            if mismatch(joined, expected[at], tolerance):
                return False
    return True
