"""What a program does for a model that carries values from call to call."""

from collections.abc import Sequence

from ..runtime.carried import GROWS, Carried
from ..runtime.dimensions import Dimension
from ..shapes.ranges import variables_of
from ..shapes.sizes import Variable
from .caches import Cache, with_growing_caches
from .last_positions import with_last_positions
from .steps import Argument, Copy, If, Step, Value, rewrite, uses_in, walk


def copied_outputs(carried: Carried | None, inputs: int) -> set[int]:
    """The positions among the arguments of those that `with_carrying` expects from a `Copy`."""
    if carried is None:
        return set()
    growing = (x.output for x in carried.links if x.kind == GROWS and x.output is not None)
    along = (at for at, axis in enumerate(carried.along) if at >= inputs and axis is not None)
    return {*(inputs + output for output in growing), *along}


def with_carrying(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    carried: Carried,
    dimensions: Sequence[Dimension],
) -> list[Step]:
    """Two more sizes follow those of the dimensions: see `runtime.h`."""
    if (context := carried.context(dimensions)) is None:
        return list(steps)
    count = len(inputs)
    steps = _from_their_branches(steps, copied_outputs(carried, count))
    caches = [
        Cache(inputs[link.input], _copies_to(steps, count + link.output), link.axis)
        for link in carried.links
        if link.axis is not None and link.output is not None
    ]
    steps = with_growing_caches(steps, caches, Variable(len(dimensions), 0, context, context))
    names = [x.name for x in dimensions]
    if carried.new is None:
        return steps
    new = variables_of(dimensions)[names.index(carried.new)]
    outputs = [
        (copy, axis)
        for position, axis in enumerate(carried.along)
        if position >= count and axis is not None
        for copy in _copies_to(steps, position)
    ]
    return with_last_positions(
        steps, outputs, new, Variable(len(dimensions) + 1, 0, 0, new.most - 1)
    )


def _copies_to(steps: Sequence[Step], position: int) -> list[Copy]:
    copies = (step for step in walk(steps) if isinstance(step, Copy))
    return [copy for copy in copies if copy.destination.buffer.storage == Argument(position)]


def _from_their_branches(steps: Sequence[Step], positions: set[int]) -> list[Step]:
    """Where a branch's result is only passed on, each side copies straight to the caller's."""
    uses, dropped = uses_in(steps), set[Step]()
    sides = (side for step in steps if isinstance(step, If) for side in (step.then, step.otherwise))
    endings = {step for side in sides for step in side if isinstance(step, Copy)}
    for last in (copy for position in positions for copy in _copies_to(steps, position)):
        others = [step for step, _ in uses[last.source.buffer] if step is not last]
        if others and all(x in endings and x.values[-1] == last.source for x in others):
            last.source.buffer.storage = last.destination.buffer.storage
            dropped.add(last)
    return rewrite(steps, lambda step: [] if step in dropped else [step])
