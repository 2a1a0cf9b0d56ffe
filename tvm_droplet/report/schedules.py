"""A kernel and its best schedule, for people: its tensors, the plan in words, and its loops."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx
from tvm.s_tir import SBlockRealize
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..layers.knob import in_words
from ..loops.loop_nest import nodes_of
from ..loops.nests import words as nest_words
from ..loops.nests.notes import nest_plan_of
from ..loops.nests.stages import Nest
from ..loops.plans.stages import stages_of
from ..runtime.tensors import format_shape
from ..search.plans import words
from ..search.plans.sketch import plan_of
from ..search.templates import settings_of
from ..verify.parameters import names_of

_MOST_LINES = 120
_KINDS = {
    tirx.ForKind.PARALLEL: "shared among the cores",
    tirx.ForKind.VECTORIZED: "a vector",
    tirx.ForKind.UNROLLED: "written out",
    tirx.ForKind.THREAD_BINDING: "on the GPU's threads",
}


class Argument(NamedTuple):
    name: str
    shape: str
    dtype: str
    is_written: bool
    size: int  # in bytes


class Explained(NamedTuple):
    sentences: list[str]
    loops: str


def arguments_of(func: tirx.PrimFunc) -> list[Argument]:
    written = {store.buffer for store in nodes_of(func.body, tirx.BufferStore)}
    found = []
    for name, tensor in zip(names_of(func), func.params, strict=True):
        if tirx.is_buffer_var(tensor) and all(isinstance(n, tirx.IntImm) for n in tensor.shape):
            shape, size = list(map(int, tensor.shape)), int(tensor.dtype.itemsize)
            size *= math.prod(shape)
            found.append(
                Argument(name, format_shape(shape), str(tensor.dtype), tensor in written, size)
            )
    return found


def explained(record: TuningRecord) -> Explained:
    mod = record.workload.mod
    if settings := settings_of(record.trace):
        return Explained([f"A layer's own loops, with {in_words(settings)}."], "")
    if nest_plan := nest_plan_of(record.trace):
        nest = Nest.of(mod["main"])
        lines = nest_words.outline(nest, nest_plan)
        return Explained(nest_words.sentences(nest, nest_plan), "\n".join(lines))
    if (plan := plan_of(record.trace)) and len(stages := stages_of(mod)) == len(plan):
        sentences = [words.sentence(x.nest, own) for x, own in zip(stages, plan, strict=True)]
    else:
        sentences = ["A schedule from MetaSchedule's design spaces, or the default one."]
    (func,) = record.as_measure_candidate().sch.mod.functions.values()
    lines = list(_outline(func.body, ""))
    return Explained(
        sentences, "\n".join(lines[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES))
    )


def _outline(node: tirx.Stmt, indent: str) -> Iterator[str]:
    """Loops of one step are left out."""
    if isinstance(node, tirx.SeqStmt):
        for inner in node.seq:
            yield from _outline(inner, indent)
    elif isinstance(node, tirx.For) and getattr(node.extent, "value", None) != 1:
        remark = f"  # {_KINDS[node.kind]}" if node.kind in _KINDS else ""
        yield f"{indent}for {node.loop_var.name} in range({node.extent}):{remark}"
        yield from _outline(node.body, indent + "  ")
    elif isinstance(node, SBlockRealize) and not nodes_of(node.block.body, SBlockRealize):
        yield f"{indent}{node.block.name_hint}"
    elif isinstance(node, SBlockRealize):
        yield from _outline(node.block.body, indent)
    elif hasattr(node, "body"):
        yield from _outline(node.body, indent)
