"""Which of a program's outputs need each step, so that a call can leave the others out."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .steps import Argument, If, Launch, Loop, Once, Step, Value, walk

#: A set of outputs, with a bit for each.
Outputs = int


def needs_of(steps: Sequence[Step], inputs: int, outputs: int) -> dict[Step, Outputs]:
    """For the steps that can be left out: all but those in a loop or in the setting up."""
    needs: dict[Step, Outputs] = {}
    wanted: defaultdict[Hashable, Outputs] = defaultdict(int)
    wanted |= {Argument(inputs + number): 1 << number for number in range(outputs)}

    def visit(block: Sequence[Step]) -> Outputs:
        of_block = 0
        for step in (step for step in reversed(block) if not isinstance(step, Once)):
            if isinstance(step, If):
                own, read = visit(step.otherwise) | visit(step.then), list(step.values)
            else:
                parts, own = list(walk([step])), 0
                read = [value for part in parts for value in part.values]
                for value in (value for part in parts for value in _written(part)):
                    own |= wanted[_memory(value)]
                own = own or (1 << outputs) - 1  # it is there for something else, as a listener is
            for value in read:
                wanted[_memory(value)] |= own
            needs[step] = own
            of_block |= own
        return of_block

    visit(steps)
    return needs


def _written(step: Step) -> Sequence[Value]:
    if isinstance(step, If | Loop | Once):
        return ()
    return step.values[-(step.results if isinstance(step, Launch) else 1) :]


def _memory(value: Value) -> Hashable:
    """Several buffers may stand for one argument."""
    storage = value.buffer.storage
    return storage if isinstance(storage, Argument) else value.buffer
