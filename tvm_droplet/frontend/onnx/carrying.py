"""Confirm what a model carries from call to call, by running it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import InputError
from ...runtime.carried import GROWS, KEPT, REPLACED, Carried, Link
from ...runtime.dimensions import Formula, mentions
from ...runtime.metadata import Signature
from ...runtime.tensors import Arrays, TensorSpec
from ...verify.agreement import Tolerance, mismatch, model_tolerance
from ...verify.conversation import Conversation, Examples, Explicit, turns_of
from ...verify.reference import Reference, Run
from ..model import Carrying
from ..sized_checks import stretched
from .decoder import Roles

logger = logging.getLogger(__name__)

_WHOLE_NUMBERS = "bool", "int32", "int64"
_FIRST, _SECOND = 3, 2  # positions of the calls that it is tried on


def carrying_of(
    model: Signature,
    roles: Roles,
    ordinary: Reference,
    open_run: Callable[[], Run],
    unrounded: Run | None,
    given: Arrays,
    seed: int,
) -> Carrying | None:
    """`None` unless a state can stand for a caller who passes those outputs back in."""
    if (carried := _by_shapes(model, roles)) is None:
        return None
    run, examples = open_run(), partial(stretched, given)
    try:
        if (carried := _by_values(replace(model, carried=carried), run, examples)) is None:
            return None
        types = (spec.dtype for spec in (*model.inputs, *model.outputs))
        tolerance = max(model_tolerance(types), ordinary.tolerance)
        for tried in _with_batches(model, roles) if _has_chunks(model, carried) else ():
            if _chunks_agree(
                replace(tried, carried=carried), unrounded or run, examples, tolerance
            ):
                model, carried = tried, replace(carried, takes_chunks=True)
                break
        talk = Conversation.of(replace(model, carried=carried), ordinary, run, examples, seed)
    except InputError as error:
        logger.info("it gets no state, since it does not take its own outputs back: %s", error)
        return None
    logger.info("%s", _described(model, carried))
    return Carrying(carried, lambda reference: replace(talk, tolerance=reference.tolerance))


def require_carried(pairs: Mapping[str, str], model: Signature, carrying: Carrying | None) -> None:
    """Those that the user has asked for."""
    links = carrying.carried.links if carrying else ()
    for source, result in pairs.items():
        if not any(
            model.inputs[link.input].name == source and link.output is not None for link in links
        ):
            raise InputError(
                f"a state cannot pass {result!r} back as {source!r}: it must have the same type "
                "and shape, or else be that input with the new positions, whose range starts at 0"
            )


def _described(model: Signature, carried: Carried) -> str:
    first, *others = (repr(model.inputs[link.input].name) for link in carried.links)
    text = f"a state holds {first}" + (f" and {len(others)} more" if others else "")
    if context := carried.context(model.dimensions):
        text += f", for up to {context} positions"
        text += " (no call is cut into chunks)" if carried.new and not carried.takes_chunks else ""
    made = sorted(carried.supplied - {link.input for link in carried.links})
    return text + (
        f", and supplies {', '.join(repr(model.inputs[at].name) for at in made)}" if made else ""
    )


def _by_shapes(model: Signature, roles: Roles) -> Carried | None:
    inputs = {spec.name: at for at, spec in enumerate(model.inputs)}
    ranges = {x.name: x for x in model.dimensions if x.step == 1}
    sizes = {model.inputs[inputs[name]].shape[axis] for name, axis in roles.caches.items()}
    if not sizes:
        replaced, along = (
            tuple(_links(model, roles, None)),
            (None,) * (len(inputs) + len(model.outputs)),
        )
        return Carried(replaced, along=along) if replaced else None
    past = ranges.get(str(sizes.pop()))
    if sizes or not past or past.least or not roles.tokens:
        return None
    count = model.inputs[inputs[roles.tokens]].shape[1]
    new = ranges.get(str(count))
    if not (isinstance(count, int) or (new and new.least == 1 and new is not past)):
        return None

    def has_length(name: str | None, *lengths: Formula) -> bool:
        spec = model.inputs[inputs[name]] if name else None
        return spec is not None and spec.dtype in _WHOLE_NUMBERS and spec.shape[-1] in lengths

    has_mask = has_length(roles.mask, ("+", past.name, count), ("+", count, past.name))
    mask = inputs[str(roles.mask)] if has_mask else None
    positions = tuple(inputs[name] for name in roles.positions if has_length(name, count))
    switches = [at for at, spec in enumerate(model.inputs) if spec.holds and "cache" in spec.name]
    links = list(_links(model, roles, past.name))
    if sum(link.kind == GROWS for link in links) != len(roles.caches):
        return None
    for at, spec in enumerate(model.inputs):
        is_lasting = not _mentions(spec, past.name) and not (new and _mentions(spec, new.name))
        if (
            is_lasting
            and spec.name.startswith(("past", "encoder"))
            and all(x.input != at for x in links)
        ):
            links.append(Link(KEPT, at))
    linked = {x.input for x in links} | {
        len(inputs) + x.output for x in links if x.output is not None
    }
    tensors = enumerate((*model.inputs, *model.outputs))
    axes = tuple(
        _axis_of(spec, new.name) if new and at not in linked else None for at, spec in tensors
    )
    lengths = past.name, new.name if new else None, count if isinstance(count, int) else 0
    return Carried(tuple(links), *lengths, axes, mask, positions, next(iter(switches), None))


def _links(model: Signature, roles: Roles, past: str | None) -> Iterator[Link]:
    """Of the pairs whose types fit. Each tensor is in one at most."""
    inputs, outputs = ([spec.name for spec in side] for side in (model.inputs, model.outputs))
    taken = set[tuple[str, str]]()
    has_switch = past is not None and any(spec.holds for spec in model.inputs)
    for source, result in roles.pairs:
        at, to = inputs.index(source), outputs.index(result)
        old, new, axis = model.inputs[at], model.outputs[to], roles.caches.get(source)
        is_alike = old.dtype == new.dtype and len(old.shape) == len(new.shape)
        # A merged decoder's shapes also depend on its branch.
        is_alike &= axis is not None or has_switch or old.shape == new.shape
        if is_alike and taken.isdisjoint(ends := {("input", source), ("output", result)}):
            taken |= ends
            yield Link(REPLACED if axis is None else GROWS, at, to, axis)


def _by_values(model: Signature, run: Run, examples: Examples) -> Carried | None:
    """A cache must keep its past. What a later call leaves empty, or passes on, is kept."""
    carried = model.carried
    assert carried is not None
    if carried.past is None:
        return carried
    counts = [carried.count or 1] * 2
    seen = list[tuple[list[np.ndarray], list[np.ndarray]]]()

    def noting(inputs: Arrays) -> list[np.ndarray]:
        seen.append(([inputs[spec.name] for spec in model.inputs], run(inputs)))
        return seen[-1][1]

    state = Explicit(noting, model)
    for turn in turns_of(model, counts, examples, seed=0):
        state.step(*turn)
    links, ((_, first), (inputs, outputs)) = [], seen
    for link in carried.links:
        if link.output is not None:
            old, new = inputs[link.input], outputs[link.output]
            if link.axis is not None:
                lengths = old.shape[link.axis], new.shape[link.axis]
                if lengths != (counts[0], sum(counts)):
                    return None
                if not np.array_equal(new.take(range(counts[0]), link.axis), old, equal_nan=True):
                    return None
            elif first[link.output].shape != seen[0][0][link.input].shape:
                return None
            elif not new.size or np.array_equal(old, new):
                link = replace(link, kind=KEPT)
            elif new.shape != old.shape:
                return None
        links.append(link)
    return replace(carried, links=tuple(links))


def _with_batches(model: Signature, roles: Roles) -> list[Signature]:
    """The usual one, and the least: ONNX Runtime may take several new positions only in that."""
    batch = roles.label(roles.tokens, 0)
    least = (replace(x, usual=max(x.least, 1)) if x.name == batch else x for x in model.dimensions)
    return list(dict.fromkeys([model, replace(model, dimensions=tuple(least))]))


def _has_chunks(model: Signature, carried: Carried) -> bool:
    """Whether all that the caller gives and gets can be cut along the new positions."""
    if carried.new is None or carried.past is None:
        return False
    own = carried.supplied | {len(model.inputs) + at for at in carried.held_outputs}
    for at, spec in enumerate((*model.inputs, *model.outputs)):
        is_fixed = at < len(model.inputs) and not _mentions(spec, carried.new)
        if at not in own and (
            _mentions(spec, carried.past) or (carried.along[at] is None and not is_fixed)
        ):
            return False
    return True


def _chunks_agree(model: Signature, run: Run, examples: Examples, tolerance: Tolerance) -> bool:
    """They do not where a position sees later ones, or where a past allows only one new one."""
    carried = model.carried
    assert carried is not None
    (whole,) = turns_of(model, [_FIRST + _SECOND], examples, seed=0)
    axes = {spec.name: axis for spec, axis in zip(model.inputs, carried.along, strict=False)}

    def part(start: int, count: int) -> dict[str, np.ndarray]:
        places = range(start, start + count)
        return {
            x: a if axes[x] is None else a.take(places, axes[x]) for x, a in whole.feeds.items()
        }

    try:
        expected, state = Explicit(run, model).step(*whole), Explicit(run, model)
        parts = state.step(part(0, _FIRST), _FIRST), state.step(part(_FIRST, _SECOND), _SECOND)
    except InputError:
        return False
    growing = {link.output for link in carried.links if link.kind != KEPT}
    for at, axis in enumerate(carried.along[len(model.inputs) :]):
        if axis is not None or at in growing:
            joined = parts[1][at] if axis is None else np.concatenate([x[at] for x in parts], axis)
            if mismatch(joined, expected[at], tolerance):
                return False
    return True


def _axis_of(spec: TensorSpec, name: str) -> int | None:
    """The one that has this dimension, if no other axis depends on it."""
    axes = [at for at, size in enumerate(spec.shape) if mentions(size, name)]
    return axes[0] if len(axes) == 1 and spec.shape[axes[0]] == name else None


def _mentions(spec: TensorSpec, name: str) -> bool:
    return any(mentions(size, name) for size in spec.shape)
