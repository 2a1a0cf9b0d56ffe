"""The cycles that one stage spends on moving its tensors through the caches."""

import math
from typing import NamedTuple

import tvm

from ...cpu.cpu import Cpu
from ..loop_nest import LoopNest, uses
from .plan import Tiling, cut, inner_steps

_FIRST_SPEED, _SECOND_SPEED = 32, 16  # the bytes that each cache takes in per cycle
_WAY_BYTES = 4096  # rows this far apart compete for the same few lines of a cache
_RESTART_BYTES = 256  # what it costs to begin another run of adjacent memory


class _Tensor(NamedTuple):
    size: int  # in bytes
    element: int
    axes: frozenset[int]  # that cut it into parts; a window's do not
    along: int | None  # the axis of its last dimension, unless its layout follows the tiles


class Traffic:
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        self._nest, self._cpu = nest, cpu
        accesses = [*nest.block.reads, *nest.block.writes]
        self._tensors = [self._tensor(i, access) for i, access in enumerate(accesses)]

    def cycles(self, tiling: Tiling, dense: frozenset[int]) -> float:
        """Of all cores together. The `dense` operands are copied to suit the tiles."""
        loops, total = self.loops(tiling), 0.0
        first, second = self._cpu.caches.usable_first, self._cpu.caches.usable_second
        for capacity, speed in (first, _FIRST_SPEED), (second, _SECOND_SPEED):
            fitting = (
                i for i in range(len(loops)) if sum(self._parts(loops[i:], dense)) <= capacity
            )
            outermost = next(fitting, len(loops))
            for position, tensor in enumerate(self._tensors):
                # It also survives the first loop that does not fit, if that leaves it alone.
                outer = loops[:outermost]
                if outer and outer[-1][0] not in tensor.axes:
                    outer.pop()
                visits = math.prod(count for axis, count in outer if axis not in tensor.axes)
                run = tensor.size if position in dense else self._run(tensor, loops)
                total += tensor.size * visits * (1 + _RESTART_BYTES / run) / speed
            if sum(tensor.size for tensor in self._tensors) <= second * self._cpu.cores:
                break
        return total

    def loops(self, tiling: Tiling) -> list[tuple[int, int]]:
        """Each loop's axis and steps, the outermost first."""
        nest, reduced = self._nest, self._nest.long(self._nest.reduced)
        cuts = {i: cut(nest.extents[i], tiling.tile[i], tiling.jobs[i]) for i in tiling.order}
        lengths = [nest.extents[i] // tiling.jobs[i] for i in reduced]
        depths = inner_steps(lengths, tiling.depth)
        loops = [(i, tiling.jobs[i]) for i in reduced] + [(i, n[0]) for i, n in cuts.items()]
        loops += [(i, n // depth) for i, n, depth in zip(reduced, lengths, depths, strict=True)]
        loops += [(i, n[1]) for i, n in cuts.items()]
        loops += [*zip(reduced, depths, strict=True), *((i, n[2]) for i, n in cuts.items())]
        return [loop for loop in loops if loop[1] > 1]

    def _parts(self, inner: list[tuple[int, int]], dense: frozenset[int]) -> list[float]:
        """The room in a cache that these loops take for each tensor."""
        shares = [1 / extent for extent in self._nest.extents]
        for axis, count in inner:
            shares[axis] *= count
        parts = []
        for position, tensor in enumerate(self._tensors):
            parts.append(tensor.size * math.prod(min(shares[i], 1) for i in tensor.axes))
            if tensor.along is not None and position not in dense:
                row = self._nest.extents[tensor.along] * tensor.element
                parts[-1] *= max(math.gcd(row, _WAY_BYTES) / (row * shares[tensor.along]), 1)
        return parts

    def _run(self, tensor: _Tensor, loops: list[tuple[int, int]]) -> float:
        """The adjacent bytes that are touched before the prefetcher loses track of the row."""
        run, rows = tensor.element, 1
        for axis, count in reversed(loops):
            if axis == tensor.along:
                run *= count if rows <= 32 or run == tensor.element else 1
            elif axis in tensor.axes:
                rows *= count
        is_whole = tensor.along is None or run >= self._nest.extents[tensor.along] * tensor.element
        return tensor.size if is_whole else run

    def _tensor(self, position: int, access: tvm.ir.Node) -> _Tensor:
        nest, axes, along = self._nest, set(), None
        variables = {i: nest.block.iter_vars[i].var for i in nest.long(range(len(nest.extents)))}
        is_read = position < nest.operands
        for index in nest.indices(position)[0] if is_read else nest.block.body.indices:
            if used := [i for i, variable in variables.items() if uses(index, variable)]:
                along = max(used, key=nest.extents.__getitem__)
                axes.add(along)
        element = max(tvm.DataType(str(access.source.dtype)).bits // 8, 1)
        is_free = is_read and nest.is_repackable(position)
        size = element * math.prod(map(int, access.source.shape))
        return _Tensor(size, element, frozenset(axes), None if is_free else along)
