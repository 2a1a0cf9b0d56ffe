"""Let a program leave out the first positions of an output, as of the logits of a prompt."""

from collections.abc import Sequence
from dataclasses import replace

from ..loops.separable import is_separable_along
from ..shapes.sizes import Variable, size_of, vars_of
from .steps import Copy, Launch, Move, Step, Value, rewrite, uses_in


def with_last_positions(
    steps: Sequence[Step], outputs: Sequence[tuple[Copy, int]], new: Variable, skipped: Variable
) -> list[Step]:
    """The `outputs` are copied to the caller's memory, and have the `new` positions along an axis.

    A kernel that makes one position by position, as a vocabulary's matmul does, is given only the
    rows that are wanted.
    """
    uses, replaced = uses_in(steps), dict[Step, list[Step]]()
    count, first = size_of(new.var), size_of(skipped.var)

    def shortened(value: Value, like: Value | None = None) -> Value:
        shape = tuple(count - first if size == count else size for size in value.shape)
        return Value.new(shape, value.dtype, like.buffer.storage if like else None)

    for copy, axis in outputs:
        maker, *readers = (step for step, _ in uses[copy.source.buffer])
        result = shortened(copy.source, copy.destination)
        if readers != [copy] or not _goes_by_position(maker, copy.source, new):
            replaced[copy] = [Move(copy.source, result, axis, count - first, first=first)]
            continue
        assert isinstance(maker, Launch)
        moves, values = list[Step](), []
        for value in maker.values[:-1]:
            values.append(shortened(value) if count in value.shape else value)
            if count in value.shape:
                moves.append(
                    Move(value, values[-1], value.shape.index(count), count - first, first=first)
                )
        launch = replace(maker, values=[*values, result], sizes={new: count - first})
        replaced |= {maker: [*moves, launch], copy: []}
    return rewrite(steps, lambda step: replaced.get(step, [step]))


def _goes_by_position(step: Step, result: Value, new: Variable) -> bool:
    if not isinstance(step, Launch) or step.results != 1 or step.values[-1] != result:
        return False
    kernel, count = step.kernel, size_of(new.var)
    if any(kernel.places) or any(value.shape.count(count) > 1 for value in step.values):
        return False
    own = [var for var in vars_of(kernel.func) if var.name == new.name]
    return len(own) == 1 and is_separable_along(kernel.func, own[0])
