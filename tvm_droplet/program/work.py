"""What each step of a program computes and moves, for its profile."""

import functools
import math

import tvm
from tvm import tirx
from tvm.s_tir.analysis import estimate_tir_flops

from ..cpu.arithmetics import ARITHMETICS, INT8
from ..graph.origins import Ancestry, nodes_in_origin
from ..layers.catalogue import is_layer, layer_of
from ..loops.loop_nest import LoopNest, nests_of, nodes_of
from ..shapes.sizes import usual, vars_of
from .kernels import Kernel
from .program import Program
from .steps import Launch, Value, Weight, bytes_of


def flop_of(func: tirx.PrimFunc) -> float:
    if layer := layer_of(func):
        return layer.flop
    if vars_of(func):
        leaves = [nest for nest in nests_of(func) if isinstance(nest.block.body, tirx.BufferStore)]
        return float(sum(_steps(nest) * estimate_tir_flops(nest.block.body) for nest in leaves))
    return float(estimate_tir_flops(func.body)) if nests_of(func) else 0.0


def described(program: Program) -> list[dict[str, object]]:
    """A kernel has the nodes that lead to its result, and that no earlier one has."""
    taken: set[str] = set()
    entries: list[dict[str, object]] = []
    work_of = functools.cache(_work_of)  # a model launches most of its kernels many times
    narrowing_of = functools.cache(_narrowing_of)
    for step, calls in zip(program.launches, program.calls(), strict=True):
        nodes = _nodes(step.origin, program.ancestry, taken)
        flop, sizes, looks_up = work_of(step.kernel)
        is_weight = [isinstance(value.buffer.storage, Weight) for value in step.values]
        weights = sum(size for size, flag in zip(sizes, is_weight, strict=True) if flag)
        others = sum(sizes) - weights
        if looks_up:
            weights = min(weights, sizes[-1])  # it looks up a few rows
        if flop or weights:  # a mere move may be a part of the next one's node
            taken.update(nodes)
        entries.append(
            {"name": step.kernel.name, "nodes": nodes, "flop": flop}
            | {"weight_bytes": weights, "other_bytes": others, "calls": calls}
            | narrowing_of(step.kernel)
        )
    return entries


def values_that_tell_work(step: Launch) -> list[Value] | None:
    """Those whose bytes its time follows. A layer has none, for it reuses what it reads."""
    if (looks_up := _looks_up(step.kernel)) is None:
        return None
    return [x for x in step.values if not (looks_up and isinstance(x.buffer.storage, Weight))]


@functools.lru_cache(256)
def _looks_up(kernel: Kernel) -> bool | None:
    """Whether it takes rows from a table, unless it is a layer."""
    loads = nodes_of(kernel.func.body, tvm.ir.TensorLoad)
    return None if is_layer(kernel.func) else any(nodes_of(x.indices, type(x)) for x in loads)


def _work_of(kernel: Kernel) -> tuple[float, list[int], bool]:
    """Its arithmetic, the bytes of each parameter, and whether it looks rows up in a table."""
    func = kernel.func
    sizes = [int(bytes_of(list(map(usual, x.shape)), str(x.dtype))) for x in func.params]
    return flop_of(func), sizes, bool(_looks_up(kernel))


def _narrowing_of(kernel: Kernel) -> dict[str, object]:
    if (layer := layer_of(kernel.func)) is None or not layer.is_rounded:
        return {}
    # A file of few bits may itself ask for bytes, whose microkernel no tolerance offers.
    name = next((x for x in ARITHMETICS.values() if layer.microkernel in x.microkernels), INT8).name
    return {"narrowed": {"arithmetic": name, "group": layer.microkernel.group}}


def _steps(nest: LoopNest) -> int:
    return math.prod(usual(axis.dom.extent) for axis in nest.block.iter_vars)


def _nodes(origin: str, ancestry: Ancestry, taken: set[str]) -> list[str]:
    waiting = nodes_in_origin(origin)
    found = set(waiting)
    while waiting:
        earlier = set(ancestry.get(waiting.pop(), ())) - found - taken
        found |= earlier
        waiting += earlier
    return [name for name in ancestry if name and name in found]
