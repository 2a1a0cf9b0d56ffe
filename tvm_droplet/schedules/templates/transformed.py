"""Winograd's convolution and Strassen's matmul, each with its transforms in one kernel."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from ..loop_nest import LoopNest
from ..registers import VectorUnit
from ..sizes import ceil_div
from .algorithms import STRASSEN, WINDOW, weighted_sum, winograd
from .blocked import Blocked
from .code import Code, Expr, Kind, index, shape_of, unravelled
from .formulas import Evaluation, Formulas, written
from .template import Settings
from .tiles import Rows, Tile, fetching, multiply, row_tiles

_LIGHT = 8  # instructions of an epilogue that is written out for each result


class _Transformed(Blocked):
    def __init__(self, formulas: Formulas, unit: VectorUnit, anchor: LoopNest) -> None:
        super().__init__(formulas, unit, anchor)
        self.sums = formulas.roles["planes"]
        self.planes = self.sums.extents[0]
        self.source = formulas.roles["gathered"].block.reads[0].source
        self.shape = shape_of(written(anchor))
        is_light = formulas.size_after(written(anchor)) <= _LIGHT
        self.storing = Kind.UNROLLED if is_light else Kind.SERIAL

    def locate(self, code: Code, row: Expr) -> Any:
        """A row as `forward` and `backward` take it."""
        return row

    @abstractmethod
    def forward(self, code: Code, row: Expr, step: Expr) -> Iterator[tuple[int, Expr]]:
        """An element of the operand in each plane."""

    @abstractmethod
    def backward(self, code: Code, sums: Sequence[Expr], row: Expr, column: Expr) -> None:
        """Put the results that come from one sum of each plane."""

    def prepares(self, settings: Settings) -> bool:
        return True

    def prepare(self, code: Code, settings: Settings, row: Expr, operand: Any, place: Expr) -> None:
        row = self.locate(code, row)
        for step in code.in_lanes(self.depth):
            for plane, value in self.forward(code, row, step):
                code.store(operand, (plane, place, step), value)

    def write_panel(
        self,
        code: Code,
        settings: Settings,
        operand: Any,
        offset: Expr,
        first: Expr,
        block: Rows,
        column: Expr,
        width: int,
    ) -> None:
        tallest, vectors = settings["tile"][0], width // self.lanes
        extents = [self.depth // self.group]
        ahead = fetching(code, self.weights, width * self.depth, block, settings, extents)
        kept, group = (
            code.scratch((block.most, self.planes, width), str(written(self.sums).dtype)),
            self.group,
        )
        with code.loop(self.planes) as plane:
            is_last = tirx.EQ(plane, index(self.planes - 1))
            following = column + tirx.Select(is_last, index(width), (plane + 1) * self.columns)

            def right(vector: int, steps: list[Expr]) -> Expr:
                at = plane, column // self.lanes + vector, steps[0]
                return self.weights[(*at, code.vector(0, self.lanes * group))]

            for number, start, rows in row_tiles(code, block, tallest):

                def left(row: int, steps: list[Expr], start: Expr = start) -> Expr:
                    at = code.vector(steps[0] * group, group) if group > 1 else steps[0]
                    return operand[plane, offset + start + row, at]

                shape = Tile(rows, vectors), extents, settings["unroll"]
                coming = ahead(following * self.depth, number)
                sums = multiply(code, *shape, left, right, coming, self.dot)
                with code.loops((rows, vectors), Kind.UNROLLED) as (row, vector):
                    lanes = code.vector(vector * self.lanes)
                    code.store(kept, (start + row, plane, lanes), sums[row, lanes])
        with code.loop(block.height) as row:
            located = self.locate(code, first + row)
            for lane in code.in_lanes(width):
                planes = [kept[row, plane, lane] for plane in range(self.planes)]
                self.backward(code, planes, located, column + lane)

    def results(self, code: Code, values: Sequence[Expr]) -> Any:
        """In a tensor, so that each is computed once, and a long epilogue can loop over them."""
        tensor = code.vectors(len(values), str(values[0].ty.dtype))
        for position, value in enumerate(values):
            code.store(tensor, (position, code.lane), value)
        return tensor


class Winograd(_Transformed):
    """A row is a square of the output. The image is padded to hold all of them."""

    def __init__(self, formulas: Formulas, unit: VectorUnit, anchor: LoopNest) -> None:
        super().__init__(formulas, unit, anchor)
        self._span = math.isqrt(self.planes)
        self._side = side = self._span - WINDOW + 1
        self._grid = [self.shape[0], *(ceil_div(size, side) for size in self.shape[1:3])]

    def locate(self, code: Code, row: Expr) -> Any:
        return code.place(row, self._grid)

    def forward(self, code: Code, row: Expr, step: Expr) -> Iterator[tuple[int, Expr]]:
        image, down, across = row
        evaluation, span = Evaluation(self.formulas), range(self._span)
        top, left = down * self._side, across * self._side
        pixels = [
            evaluation.value(self.source, (image, top + y, left + x, step))
            for y in span
            for x in span
        ]
        return enumerate(_both_sides(code, winograd(self._side).image, pixels))

    def backward(self, code: Code, sums: Sequence[Expr], row: Expr, column: Expr) -> None:
        side, (image, down, across) = self._side, row
        results = self.results(code, list(_both_sides(code, winograd(side).output, sums)))
        (_, height, width, _), top, left = self.shape, down * side, across * side
        with (
            code.loop(side, self.storing) as i,
            code.when(height % side == 0 or top + i < height),
            code.loop(side, self.storing) as j,
            code.when(width % side == 0 or left + j < width),
        ):
            self.put(code, (image, top + i, left + j, column), results[i * side + j, code.lane])


class Strassen(_Transformed):
    """A row is two of the matmul's, and a column is one from each half of its columns."""

    least_block = 192

    def forward(self, code: Code, row: Expr, step: Expr) -> Iterator[tuple[int, Expr]]:
        evaluation, last = Evaluation(self.formulas), math.prod(self.shape[:-1]) - 1
        values = [
            evaluation.value(self.source, [*unravelled(at, self.shape[:-1]), half + step])
            for at in (2 * row, 2 * row + 1 if last % 2 else tirx.min(2 * row + 1, index(last)))
            for half in (0, self.depth)
        ]
        kept = self.results(code, values)
        quarters = [kept[number, code.lane] for number in range(len(values))]
        return enumerate(weighted_sum(factors, quarters) for factors in STRASSEN.image)

    def backward(self, code: Code, sums: Sequence[Expr], row: Expr, column: Expr) -> None:
        results = self.results(code, [weighted_sum(f, sums) for f in STRASSEN.output])
        count = math.prod(self.shape[:-1])
        with code.loop(2, self.storing) as i, code.when(count % 2 == 0 or 2 * row + i < count):
            at = unravelled(2 * row + i, self.shape[:-1])
            with code.loop(2, Kind.UNROLLED) as j:
                self.put(code, [*at, j * self.columns + column], results[2 * i + j, code.lane])


def _both_sides(code: Code, matrix: np.ndarray, square: Sequence[Expr]) -> Iterator[Expr]:
    size = matrix.shape[1]
    columns = [[code.let(weighted_sum(f, square[x::size])) for f in matrix] for x in range(size)]
    for row in zip(*columns, strict=True):
        yield from (weighted_sum(factors, row) for factors in matrix)
