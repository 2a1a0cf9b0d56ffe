"""Relax has no loop. A function that only repeats another says so, and a program then has one.

Such a function takes its states, and then values that every step gets. It returns the last states,
and then each output of all steps, joined along the first axis. A step has the same signature.
"""

import json
from typing import NamedTuple

import tvm
from tvm import relax

from ..runtime.dimensions import from_json
from ..shapes.sizes import Extent, from_formula
from .origins import bindings_of, graphs_of

CONDITION = 1  # the position among the states, after the step's number
_KEY = "droplet.repeats"


class Repeats(NamedTuple):
    times: Extent | None  # `None` for no limit
    states: int
    is_conditional: bool = False

    @property
    def is_open(self) -> bool:
        """Whether only the call tells how often. The function's body is then only a sign."""
        return self.is_conditional or not isinstance(self.times, int)


def with_repeats(func: relax.Function, repeats: Repeats) -> relax.Function:
    return func.with_attr(_KEY, json.dumps(repeats, default=lambda size: size.formula))


def repeats_of(func: relax.Function) -> Repeats | None:
    if (noted := func.attrs.get(_KEY)) is None:
        return None
    times, *rest = json.loads(str(noted))
    return Repeats(None if times is None else from_formula(from_json(times)), *rest)


def has_open_loops(mod: tvm.IRModule) -> bool:
    """Such a graph is wrong on TVM's virtual machine."""
    return any((repeats := repeats_of(func)) and repeats.is_open for _, func in graphs_of(mod))


def step_of(mod: tvm.IRModule, name: str) -> str:
    """The function that this one repeats, maybe by way of others that do so fewer times."""
    while repeats_of(mod[name]):
        calls = (x.value for x in bindings_of(mod[name]) if isinstance(x.value, relax.Call))
        name = next(call.op.name_hint for call in calls if isinstance(call.op, tvm.ir.GlobalVar))
    return name
