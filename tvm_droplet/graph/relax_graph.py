"""Questions about the graph of a Relax module."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

import tvm
from tvm import relax, tirx

from ..shapes.sizes import usual
from .repeats import repeats_of

ELEMENTWISE, BROADCAST, FUSES_EPILOGUE, OPAQUE = 0, 1, 4, 8  # values of TVM's OpPatternKind
#: An attribute of a module: the types of its weights in the file, before any were widened.
WEIGHT_TYPES = "droplet.weight_types"
Node = TypeVar("Node")


def named(name: str, pattern: int = FUSES_EPILOGUE) -> dict[str, object]:
    """The keywords of ``call_te`` for a kernel's name, and for what TVM may fuse with it."""
    return {"primfunc_name_hint": name, "primfunc_attrs": {"op_pattern": pattern}}


def kernels(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    return {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}


def tensors_in(kind: tvm.ir.Type) -> Iterator[relax.TensorType]:
    for item in kind.fields if isinstance(kind, relax.TupleType) else ():
        yield from tensors_in(item)
    if isinstance(kind, relax.TensorType):
        yield kind


def has_graph(mod: tvm.IRModule) -> bool:
    return any(isinstance(func, relax.Function) for func in mod.functions.values())


def operator_of(call: relax.Call) -> str:
    return call.op.name.removeprefix("relax.") if isinstance(call.op, tvm.ir.Op) else ""


def operators_of(mod: tvm.IRModule) -> set[str]:
    return set(map(operator_of, _nodes(mod, relax.Call)))


def calls_of(mod: tvm.IRModule, operator: str) -> list[relax.Call]:
    return [call for call in _nodes(mod, relax.Call) if operator_of(call) == operator]


def call_counts(mod: tvm.IRModule, callers: tuple[str, ...] = ("main",)) -> Counter[str]:
    """How often one call of ``main`` calls each kernel, in the order of their first calls."""
    counts: Counter[str] = Counter()
    func = mod[callers[-1]]
    calls, repeats = _nodes(tvm.IRModule({"main": func}), relax.Call), repeats_of(func)
    named = [call.args[0] if operator_of(call) == "call_tir" else call.op for call in calls]
    for name, times in Counter(
        n.name_hint for n in named if isinstance(n, tvm.ir.GlobalVar)
    ).items():
        if repeats and repeats.is_open:  # it shows one step for all
            times *= usual(repeats.times or 1)
        if not isinstance(mod[name], relax.Function):
            counts[name] += times
        elif name not in callers:
            counts.update({k: n * times for k, n in call_counts(mod, (*callers, name)).items()})
    return counts


def constant_positions(mod: tvm.IRModule) -> dict[str, frozenset[int]]:
    """Where each kernel takes weights."""
    return {
        call.args[0].name_hint: frozenset(
            at for at, x in enumerate(call.args[1].fields) if isinstance(x, tvm.ir.GenericConst)
        )
        for call in calls_of(mod, "call_tir")
    }


def constant_bytes(mod: tvm.IRModule) -> int:
    types = [node.ty for node in _nodes(mod, tvm.ir.GenericConst)]
    tensors = [kind for kind in types if isinstance(kind, relax.TensorType)]
    return sum(math.prod(map(int, t.shape)) * tvm.DataType(str(t.dtype)).itemsize for t in tensors)


def _nodes(mod: tvm.IRModule, kind: type[Node]) -> list[Node]:
    nodes: list[Node] = []
    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(
                func, lambda node: nodes.append(node) if isinstance(node, kind) else None
            )
    return nodes
