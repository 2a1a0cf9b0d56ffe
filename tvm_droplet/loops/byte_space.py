"""A design space for any sum of products of bytes, on tensor intrinsics of our own.

The lanes run along the sum, so the operands need no packing. Each has a partial result.
"""

import functools
import re

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize, Schedule, TensorIntrin

from ..cpu.cpu import Cpu
from ..cpu.microkernels import PAIRS, for_bytes, implied_by
from ..cpu.microkernels.integer_dot import IntegerDot
from .inlining import inline_cheap_blocks
from .loop_nest import LoopNest, leaf_blocks, uses

_NAME = re.compile(r"droplet_(u?int8)_(u?int8)_as_(u?int8|int16)_in_(\d+)_with_(\w+)")
BYTES = {"int8", "uint8"}
_SIZES = 1, 2, 3, 4, 6


def byte_space(mod: tvm.IRModule, cpu: Cpu) -> Schedule | None:
    """If the kernel's one sum runs along adjacent bytes in both operands."""
    schedule = Schedule(mod, error_render_level="none")
    inline_cheap_blocks(schedule)
    sums = [b for b in leaf_blocks(schedule) if LoopNest(schedule.get(b)).reduced]
    if len(sums) != 1 or not _is_of_bytes(nest := LoopNest(schedule.get(sums[0]))):
        return None
    types, lanes = [str(factor.dtype) for factor in nest.factors], cpu.lanes()
    # An intrinsic's name has only the inputs' type, so this takes the microkernel that it implies.
    depth, dot = nest.extents[nest.reduced[-1]], implied_by(for_bytes(cpu).left)
    if types != [dot.left, "int8"] or depth % (lanes * dot.group):
        dot = PAIRS
    feature = dot.feature(lanes, cpu.features)
    if feature is None or depth % (lanes * dot.group) or len(nest.long(nest.spatial)) == 0:
        return None
    register(name := f"droplet_{types[0]}_{types[1]}_as_{dot.left}_in_{lanes}_with_{feature}")
    _tile(schedule, sums[0], nest, (lanes, dot.group), cpu.registers, name)
    return schedule


@functools.cache
def register(name: str) -> bool:
    """Whether it is ours. A record has only the name, so that says how to make the intrinsic."""
    if found := _NAME.fullmatch(name):
        left, right, form, lanes, feature = found.groups()
        dot = implied_by(form)
        assert isinstance(dot, IntegerDot)
        functions = _functions(left, right, dot, int(lanes), feature)
        TensorIntrin.register(name, *functions, override=True)
    return found is not None


def _is_of_bytes(nest: LoopNest) -> bool:
    is_plain = len(nest.factors) == nest.operands == 2 and nest.element_bits == 32
    if not is_plain or not BYTES.issuperset(str(factor.dtype) for factor in nest.factors):
        return False
    step = nest.block.iter_vars[nest.reduced[-1]].var
    loads = [load for operand in range(2) for load in nest.indices(operand)]
    is_last = all(at[-1].same_as(step) and not uses(at[:-1], step) for at in loads)
    return (
        is_last and str(nest.block.body.buffer.dtype) == "int32" and not nest.starts_from_its_output
    )


def _tile(
    schedule: Schedule,
    block: object,
    nest: LoopNest,
    vector: tuple[int, int],
    registers: int,
    name: str,
) -> None:
    loops, tiled = schedule.get_loops(block), nest.long(nest.spatial)[-2:]
    outer, inner = [loops[axis] for axis in nest.spatial if axis not in tiled], list[object]()
    for axis in tiled:
        sizes = [n for n in _SIZES if nest.extents[axis] % n == 0]
        # Fitted to the registers: a square of sums, and a row of each operand.
        odds = [n**3 if (n + 1) ** 2 <= registers + n + 5 else 1 for n in sizes]
        size = schedule.sample_categorical(sizes, [odd / sum(odds) for odd in odds])
        tiles, tile = schedule.split(loops[axis], [None, size])
        outer, inner = [*outer, tiles], [*inner, tile]
    schedule.reorder(*outer, *inner, *(loops[axis] for axis in nest.reduced))
    _, lanes, _ = schedule.split(loops[nest.reduced[-1]], [None, *vector])
    jobs = schedule.fuse(*outer)
    partial = schedule.rfactor(lanes, -1)
    schedule.compute_at(partial, jobs, preserve_unit_loops=True)
    _, lane, *rest = schedule.get_loops(partial)  # the partial results' axis is the first
    count = len(nest.spatial)
    rows, (*steps, group) = rest[:count], rest[count:]
    schedule.reorder(*steps, *rows, lane, group)
    schedule.parallel(jobs)
    for loop in rows:
        schedule.unroll(loop)
    start = schedule.decompose_reduction(partial, steps[0])
    schedule.vectorize(schedule.get_loops(start)[-1])
    schedule.tensorize(lane, name)


def _functions(
    left: str, right: str, dot: IntegerDot, lanes: int, feature: str
) -> list[tirx.PrimFunc]:
    """What it computes, and how."""
    length = lanes * dot.group

    def tensors() -> list[tirx.Var]:
        kinds = (length, left, "a"), (length, right, "b"), (lanes, "int32", "sums")
        return [tirx.decl_buffer((n,), dtype, name, offset_factor=1) for n, dtype, name in kinds]

    def function(parameters: list[tirx.Var], body: tirx.Stmt) -> tirx.PrimFunc:
        a, b, sums = (x[0 : int(x.shape[0])] for x in parameters)
        root = SBlockRealize([], True, SBlock([], [sums, a, b], [sums], "root", body))
        return tirx.PrimFunc(parameters, root)

    a, b, sums = described = tensors()
    axes = [tirx.IterVar((0, lanes), "lane", 0), tirx.IterVar((0, dot.group), "step", 2)]
    lane, at = axes[0].var, axes[0].var * dot.group + axes[1].var
    store = tirx.BufferStore(
        sums, sums[lane] + a[at].astype("int32") * b[at].astype("int32"), [lane]
    )
    reads = [sums[lane : lane + 1], a[at : at + 1], b[at : at + 1]]
    steps = [tvm.ir.Var(name, "int32") for name in "ik"]
    meaning = SBlockRealize(steps, True, SBlock(axes, reads, reads[:1], "update", store))
    for step, extent in zip(steps[::-1], (dot.group, lanes), strict=True):
        meaning = tirx.For(step, 0, extent, tirx.ForKind.SERIAL, meaning)
    a, b, sums = made = tensors()
    whole, results = tirx.Ramp(0, 1, length), tirx.Ramp(0, 1, lanes)
    value = dot.dot(sums[results], a[whole].astype(f"{dot.left}x{length}"), b[whole], [feature])
    return [function(described, meaning), function(made, tirx.BufferStore(sums, value, [results]))]
