"""Split a reduction's vectors into powers of two.

LLVM keeps a vector in registers from one loop iteration to the next only if it fits into one, or
its length is a power of two; any other it takes apart into scalars and puts together again, every
time. So a tile of 24 or 28 floats runs several times slower than it could, unless its whole
reduction is unrolled, which takes seconds to compile. As pieces of 16 + 8 (+ 4) it has neither
fault.

Only stock primitives are used, so a TVM without this package replays the trace.
"""

from tvm.s_tir import SBlock, SBlockRealize, Schedule
from tvm.tirx import For, ForKind, Var

from ..loops.loop_nest import STRUCTURE, LoopNest, nodes_of
from ..loops.registers import is_power_of_two

MARK = "LoopPartition"  # the instruction by which a split trace is known


def split_odd_vectors(schedule: Schedule) -> None:
    split: list[tuple[Var, int]] = []  # each tensor of accumulators, and its vectors' length
    for loop in nodes_of(schedule.mod["main"].body, For):
        if loop.kind != ForKind.VECTORIZED or not isinstance(loop.body, SBlockRealize):
            continue
        block, width = loop.body.block, int(loop.extent)
        if is_power_of_two(width) or loop.annotations:
            continue
        # The accumulators' initial store too: LLVM takes seconds over many odd ones in a row.
        if STRUCTURE in block.annotations:
            split.append((block.writes[0].source, width))
            _split(schedule, block, width)
        # And their last load: LLVM would join the pieces to suit it, in every iteration.
        elif any(r.source.same_as(t) and width == n for r in block.reads for t, n in split):
            _split(schedule, block, width)


def _split(schedule: Schedule, block: SBlock, width: int) -> None:
    pieces = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    handle = schedule.get_sblock(str(block.name_hint))
    vector = schedule.get_loops(handle)[-1]
    if LoopNest(block).reduced:
        # `vectorize` refuses a reduction whose initial store has been split off, though this loop
        # was a vector already. A partition hides the block in an opaque one; one half is empty.
        _, pair = schedule.split(schedule.add_unit_loop(handle), [None, 2])
        schedule.loop_partition(pair, [1, None])
    for piece in schedule.loop_partition(vector, [*pieces[:-1], None]):
        schedule.vectorize(piece)
