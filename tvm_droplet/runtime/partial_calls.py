"""Calls that leave something out: outputs, all but the last position, or what a state holds."""

# ruff: noqa: SLF001 (these calls are the other half of `State`)

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .carried import GROWS, Carried
from .dimensions import Dimension, Sizes, mentions, sizes_in
from .metadata import Signature
from .state import Native, Placed, Plan, State
from .tensors import Arrays, TensorSpec, as_arrays, empty_output, ordered_inputs, require_all

NO_STATE = (
    "this library has no state. That takes a model for a CPU whose outputs come back as inputs, "
    "and for a cache also a range of lengths from 0"
)


class Wish(NamedTuple):
    """What a caller wants of the outputs, which go by their positions."""

    returned: Sequence[int] | None  # by default all that no state holds
    destinations: Mapping[int, object]
    last_only: bool


def run_without_state(
    engine: Native, signature: Signature, feeds: Arrays, wish: Wish
) -> list[np.ndarray]:
    arrays = as_arrays(signature.inputs, feeds)
    numbers, sized = signature.sized(arrays.values()) if signature.dimensions else ((), signature)
    sizes = {x.name: size for x, size in zip(signature.dimensions, numbers, strict=True)}
    inputs = dict(enumerate(ordered_inputs(sized.inputs, arrays)))
    returned = wish.returned or range(len(signature.outputs))
    outputs = _arrays(_outputs(signature, sizes, returned, wish), wish)
    engine.step(inputs, outputs, sizes, None, wish.last_only)
    return [outputs[at] for at in returned]


def run_with_state(
    engine: Native, signature: Signature, feeds: Arrays, wish: Wish, state: State | None
) -> list[np.ndarray]:
    if not isinstance(state, State) or state._engine is not engine:
        raise InputError("the state must come from this library's new_state()")
    places = signature.input_places
    if not isinstance(feeds, Mapping) or not feeds.keys() <= places.keys():
        require_all(signature.inputs, feeds)
    given = {places[name]: signature.inputs[places[name]].array(x) for name, x in feeds.items()}
    shapes = [(at, array.shape) for at, array in given.items()]
    key = tuple(shapes), tuple(wish.returned or ()), tuple(wish.destinations), wish.last_only
    with state._turn:
        plan = state._latest
        if plan is None or plan.key != key:
            plan = _plan(signature, feeds, given, wish, state, key)
        inputs = {at: spec.checked(given[at]) for at, spec in plan.inputs.items()}
        outputs = _arrays(plan.outputs, wish)
        engine.step(inputs, outputs, plan.sizes, state._handle, wish.last_only)
        state._latest = plan
    return [outputs[at] for at in plan.returned]


def _plan(
    signature: Signature, feeds: Arrays, given: Placed, wish: Wish, state: State, key: Hashable
) -> Plan:
    carried = signature.carried
    assert carried is not None
    require_all(signature.inputs, feeds, carried.supplied)
    free = [at for at in range(len(signature.outputs)) if at not in carried.held_outputs]
    returned, sizes = wish.returned or free, _sizes(signature, carried, given, state)
    inputs = {at: signature.inputs[at].at(sizes) for at in given}
    outputs = _outputs(signature, sizes, returned, wish)
    # Equal shapes say nothing of the past's length, or of a switch.
    changing = [carried.past, *(spec.name for spec in signature.inputs if spec.holds)]
    specs = [*(signature.inputs[at] for at in inputs), *(signature.outputs[at] for at in outputs)]
    is_once = any(mentions(size, x) for spec in specs for size in spec.shown for x in changing if x)
    return Plan(None if is_once else key, sizes, inputs, outputs, returned)


def _sizes(signature: Signature, carried: Carried, given: Placed, state: State) -> Sizes:
    """Those of the whole call, which may be longer than one chunk."""
    specs = {at: signature.inputs[at] for at in given}
    declared = {spec.name: spec.shown for spec in specs.values()}
    shown = {spec.name: spec.shown_by(given[at]) for at, spec in specs.items()}
    found = sizes_in(_widened(signature, carried, state), declared, shown)
    sizes = {**(state._latest.sizes if state._latest else {}), **found}
    if carried.past:
        if not any(link.input in given for link in carried.links if link.kind == GROWS):
            sizes[carried.past] = state.length
        _require_room(sizes[carried.past], sizes.get(carried.new or "", carried.count), state)
        if carried.switch is not None:
            sizes[signature.inputs[carried.switch].name] = int(sizes[carried.past] > 0)
    if missing := [x.name for x in signature.dimensions if x.name not in sizes]:
        owner = next(spec.name for spec in signature.inputs if missing[0] in spec.shown)
        raise InputError(
            f"the state does not hold the input {owner!r} yet, so the call must give it"
        )
    return sizes


def _widened(signature: Signature, carried: Carried, state: State) -> list[Dimension]:
    """In chunks, a call may fill the whole context."""
    is_free = carried.takes_chunks and state.context
    return [
        replace(x, most=state.context) if is_free and x.name == carried.new else x  # type: ignore[arg-type]
        for x in signature.dimensions
    ]


def _require_room(length: int, count: int, state: State) -> None:
    if state.context is not None and length + count > state.context:
        raise InputError(
            f"the state is full: it has {length} of {state.context} positions, "
            f"and the call brings {count}"
        )


def _outputs(
    signature: Signature, sizes: Sizes, returned: Sequence[int], wish: Wish
) -> dict[int, TensorSpec]:
    specs = {at: signature.outputs[at].at(sizes) for at in (*returned, *wish.destinations)}
    if not wish.last_only:
        return specs
    if not ((carried := signature.carried) and carried.past):
        raise InputError("last_only is for a decoder whose caches have a range of lengths from 0")
    for at in specs:
        if carried.along[len(signature.inputs) + at] is not None:
            specs[at] = signature.outputs[at].at({**sizes, str(carried.new): 1})
    return specs


def _arrays(specs: Mapping[int, TensorSpec], wish: Wish) -> Placed:
    given = wish.destinations
    return {
        at: spec.destination(given[at])
        if at in given
        else empty_output(spec.fixed_shape, spec.numpy_dtype)
        for at, spec in specs.items()
    }
