"""Winograd's convolution, with both of its transforms in one kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx

from ...cpu.cpu import Cpu
from ...loops.code import Code, Expr, Kind, Tensor, index, shape_of
from ...loops.formulas import Evaluation, Formulas, written
from ...loops.loop_nest import LoopNest
from ...shapes.sizes import Extent, ceil_div
from .blocked import Blocked
from .template import Settings
from .tiles import Rows, Tile, fetching, multiply, row_tiles
from .winograd_matrices import WINDOW, along_rows, image_transform, on_both_sides, output_transform
from .winograd_outliers import Contrast, direct_square

_LIGHT = 8  # instructions of an epilogue that is written out for each result


class _Square(NamedTuple):
    """Where its first output lies."""

    image: Expr
    top: Expr
    left: Expr


class _Operand(NamedTuple):
    planes: Tensor
    is_mild: Tensor  # for each square: whether its transform can be trusted


class Winograd(Blocked):
    """A row of its products is a square of the output. The image is padded to hold all of them."""

    def __init__(self, formulas: Formulas, cpu: Cpu, anchor: LoopNest) -> None:
        super().__init__(formulas, cpu, anchor)
        self.sums = formulas.roles["planes"]
        self.planes = self.sums.extents[0]
        self._image = formulas.roles["gathered"].block.reads[0].source
        self._span = math.isqrt(self.planes)
        self._side = self._span - WINDOW + 1
        batch, self._height, self._width, _ = shape_of(written(anchor))
        self._grid = [batch, ceil_div(self._height, self._side), ceil_div(self._width, self._side)]
        self._rounds = self.dot is None  # in integers it is exact

    def prepares(self, settings: Settings) -> bool:
        return True

    def new_operand(self, code: Code, rows: Extent) -> _Operand:
        return _Operand(super().new_operand(code, rows), code.scratch((rows,), "int8"))

    def prepare(
        self, code: Code, settings: Settings, row: Expr, operand: _Operand, place: Expr
    ) -> None:
        square, span = self._locate(code, row), range(self._span)
        contrast = Contrast(code, self._side) if self._rounds else None
        transform = image_transform(self._side, code.let)
        for channel in code.in_lanes(self.depth):
            columns = []
            for x in span:  # one at a time, or its pixels would not fit in the registers
                pixels = [code.let(self._pixel(square, y, x, channel)) for y in span]
                if contrast:
                    contrast.add(x, pixels)
                columns.append(list(map(code.let, transform(pixels))))
            for plane, value in enumerate(along_rows(transform, columns)):
                code.store(operand.planes, (plane, place, channel), value)
        if contrast:
            is_mild = contrast.is_mild(partial(self._has_output, square))
            code.store(operand.is_mild, [place], is_mild.astype("int8"))

    def write_panel(
        self,
        code: Code,
        settings: Settings,
        operand: _Operand,
        offset: Expr,
        first: Expr,
        block: Rows,
        column: Expr,
        width: int,
    ) -> None:
        sums = self._multiply_planes(code, settings, operand.planes, offset, block, column, width)
        with code.loop(block.height) as row:
            square = self._locate(code, first + row)
            for lane in code.in_lanes(width):
                planes = [sums[row, plane, lane] for plane in range(self.planes)]
                self._transform_back(code, planes, square, column + lane)
        if not self._rounds:
            return
        with (
            code.loop(block.height) as row,
            code.when(tirx.EQ(operand.is_mild[offset + row], tirx.const(0, "int8"))),
            code.loop(width // self.lanes) as vector,
        ):
            self._put_directly(code, self._locate(code, first + row), column // self.lanes + vector)

    def _multiply_planes(
        self,
        code: Code,
        settings: Settings,
        planes: Tensor,
        offset: Expr,
        block: Rows,
        column: Expr,
        width: int,
    ) -> Tensor:
        """The sums of a block and a panel, by row, plane and column."""
        tallest, vectors, group = settings["tile"][0], width // self.lanes, self.group
        extents = [self.depth // group]
        ahead = fetching(code, self.weights, width * self.depth, block, settings, extents)
        kept = code.scratch((block.most, self.planes, width), str(written(self.sums).dtype))
        with code.loop(self.planes) as plane:
            is_last = tirx.EQ(plane, index(self.planes - 1))
            following = column + tirx.Select(is_last, index(width), (plane + 1) * self.columns)

            def right(vector: int, steps: list[Expr]) -> Expr:
                at = plane, column // self.lanes + vector, steps[0]
                return self.weights[(*at, code.vector(0, self.lanes * group))]

            for number, start, rows in row_tiles(code, block, tallest):

                def left(row: int, steps: list[Expr], start: Expr = start) -> Expr:
                    at = code.vector(steps[0] * group, group) if group > 1 else steps[0]
                    return planes[plane, offset + start + row, at]

                shape = Tile(rows, vectors), extents, settings["unroll"]
                coming = ahead(following * self.depth, number)
                sums = multiply(code, *shape, left, right, coming, self.dot)
                with code.loops((rows, vectors), Kind.UNROLLED) as (row, vector):
                    lanes = code.vector(vector * self.lanes)
                    code.store(kept, (start + row, plane, lanes), sums[row, lanes])
        return kept

    def _transform_back(
        self, code: Code, planes: Sequence[Expr], square: _Square, column: Expr
    ) -> None:
        side = self._side
        values = list(on_both_sides(output_transform(side, code.let), planes, code.let))
        # In a tensor, so that each is computed once, and a long epilogue can loop over them.
        results = code.vectors(len(values), str(values[0].ty.dtype))
        for position, value in enumerate(values):
            code.store(results, (position, code.lane), value)
        is_light = self.formulas.size_after(written(self.anchor)) <= _LIGHT
        kind = Kind.UNROLLED if is_light else Kind.SERIAL
        with code.loops((side, side), kind) as (i, j), code.when(self._has_output(square, i, j)):
            at = square.image, square.top + i, square.left + j, column
            self.put(code, at, results[i * side + j, code.lane])

    def _put_directly(self, code: Code, square: _Square, strip: Expr) -> None:
        def plane(number: int, channel: Expr) -> Expr:
            return self.weights[number, strip, channel, code.vector(0)]

        side = self._side
        sums = direct_square(code, side, self.depth, partial(self._pixel, square), plane)
        with code.loops((side, side)) as (i, j), code.when(self._has_output(square, i, j)):
            for lane in code.in_tile(self.lanes):
                at = square.image, square.top + i, square.left + j, strip * self.lanes + lane
                self.put(code, at, sums[i, j, lane])

    def _locate(self, code: Code, row: Expr) -> _Square:
        image, down, across = code.place(row, self._grid)
        return _Square(image, down * self._side, across * self._side)

    def _pixel(self, square: _Square, y: Expr, x: Expr, channel: Expr) -> Expr:
        at = square.image, square.top + y, square.left + x, channel
        return Evaluation(self.formulas).value(self._image, at)

    def _has_output(self, square: _Square, i: Expr, j: Expr) -> Expr | bool:
        """The last squares may reach beyond the image."""
        axes = (square.top + i, self._height), (square.left + j, self._width)
        limits = [at < index(size) for at, size in axes if size % self._side != 0]
        return tirx.all(*limits) if limits else True
