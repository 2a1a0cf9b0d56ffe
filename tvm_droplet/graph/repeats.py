"""Relax has no loop. A function that only repeats another says so, and a program then has one.

Such a function takes its states, and then values that every step gets. It returns the last states,
and then each output of all steps, joined along the first axis. A step has the same signature.
"""

from typing import NamedTuple

import tvm
from tvm import relax

from .origins import bindings_of

_KEY = "droplet.repeats"


class Repeats(NamedTuple):
    times: int
    states: int


def with_repeats(func: relax.Function, repeats: Repeats) -> relax.Function:
    return func.with_attr(_KEY, list(repeats))


def repeats_of(func: relax.Function) -> Repeats | None:
    noted = func.attrs.get(_KEY)
    return None if noted is None else Repeats(*map(int, noted))


def step_of(mod: tvm.IRModule, name: str) -> str:
    """The function that this one repeats, maybe by way of others that do so fewer times."""
    while repeats_of(mod[name]):
        calls = (x.value for x in bindings_of(mod[name]) if isinstance(x.value, relax.Call))
        name = next(call.op.name_hint for call in calls if isinstance(call.op, tvm.ir.GlobalVar))
    return name
