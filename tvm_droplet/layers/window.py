"""The loops that depthwise convolutions and pooling share, in vectors of channels."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import tvm
from tvm import te, tirx

from ..cpu.cpu import Cpu
from ..loops.code import Code, Tensor, index, shape_of
from ..loops.formulas import Evaluation, Formulas, role, substituted, written
from ..loops.loop_nest import nodes_of, uses
from ..loops.tiles import Rows, row_tiles
from ..shapes.sizes import Extent, ceil_div, usual, varies
from .knob import CountKnob, Knob, Settings, nearest
from .layer import Layer
from .sliding import Sliding

WIDEST_WINDOW = 15  # a row of it is written out
_SMALL = 9  # a window of up to so many pixels is written out whole
_USUAL_PIXELS, _MOST_PIXELS = 7, 14  # in registers; more take longer to compile, and are no faster

#: Takes the indices of an element and its value.
Sink = Callable[[Sequence[tirx.Expr], tirx.Expr], None]


def over_window(
    sliding: Sliding,
    x: te.Tensor,
    combine: Callable[[tirx.Expr, list[tirx.IterVar]], tirx.Expr],
    term: Callable[[tirx.Expr, Sequence[tirx.Expr]], tirx.Expr],
) -> te.Tensor:
    """The formula. `term` takes a pixel's value, and its place in the window with its channel."""
    window = sliding.axes()

    def element(n: tirx.Var, i: tirx.Var, j: tirx.Var, c: tirx.Var) -> tirx.Expr:
        return combine(term(x(n, *sliding.pixel((i, j), window), c), (*window, c)), window)

    return te.compute(sliding.shape, element, **role(Window.role))


class Window(Layer):
    """Its anchor has the axes (batch, y, x, channel), and sums over (y, x) in the window."""

    role = "window"

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        anchor = self.anchor
        self.shape = shape_of(written(anchor))
        self._window = [anchor.extents[axis] for axis in anchor.reduced]
        self._formula = anchor.block.body.value
        column = anchor.block.iter_vars[2].var
        loads = nodes_of(self._formula.b, tvm.ir.TensorLoad)
        self._column = next((x.indices[2] for x in loads if uses(x.indices, column)), None)

    def make_knobs(self) -> list[Knob]:
        width = int(self.shape[2])
        most = min(width, self.cpu.registers - 2, _MOST_PIXELS)
        counts = {ceil_div(width, pixels) for pixels in range(min(most, 2), most + 1)}
        options = sorted({ceil_div(width, count) for count in counts})
        return [CountKnob("pixels", options, nearest(options, _USUAL_PIXELS))]

    @property
    def operand(self) -> Tensor | None:
        """Unless the windows overlap, and would make each pixel several times."""
        source = self.anchor.block.reads[0].source
        return source if usual(math.prod(shape_of(source))) >= self.anchor.iterations else None

    @property
    def measure(self) -> Extent:
        return self.shape[2]

    def write(self, code: Code, settings: Settings) -> None:
        rows = self.shape[0] * self.shape[1]
        is_large = self.cpu.is_worth_threads(self.anchor.iterations, 1) or varies(self.shape)
        with code.jobs(rows) if is_large else code.loops([rows]) as (row,):
            self.write_row(code, row, settings, lambda at, value: self.put(code, at, value))

    def write_row(self, code: Code, row: tirx.Expr, settings: Settings, sink: Sink) -> None:
        """One of the rows of all images."""
        image_row = code.place(row, self.shape[:2])
        for first, count in self._runs(code, settings["pixels"]):
            for channel in code.in_lanes(self.shape[3]):
                places = [[*image_row, first + pixel, channel] for pixel in range(count)]
                for at, value in zip(places, self._results(code, places), strict=True):
                    sink(at, value)

    def _runs(self, code: Code, pixels: int) -> Iterator[tuple[tirx.Expr, int]]:
        """The first pixel and the length of each. A width that varies ends in single pixels."""
        if not varies([width := self.shape[2]]):
            yield from (tile[1:] for tile in row_tiles(code, Rows.of(int(width)), pixels))
            return
        with code.loop(width // pixels) as run:
            yield run * pixels, pixels
        with code.loop(width % pixels) as pixel:
            yield width // pixels * pixels + pixel, 1

    def _results(self, code: Code, places: list[list[tirx.Expr]]) -> list[tirx.Expr]:
        if isinstance(self._formula, tirx.Max) and self._column is not None:
            return self._maxima(code, places)
        results = code.vectors(len(places))
        for pixel in range(len(places)):
            code.store(results, (pixel, code.lane), self.anchor.block.init.value)
        steps = self._steps(len(places))
        with code.loop(self._window[0], self._kind_of_rows) as y:
            evaluation = Evaluation(self.formulas)
            for pixel, x in steps:
                term = evaluation.of(self.anchor, self._formula.b, [*places[pixel], y, x])
                total = type(self._formula)(results[pixel, code.lane], term)
                code.store(results, (pixel, code.lane), total)
        return [results[pixel, code.lane] for pixel in range(len(places))]

    def _maxima(self, code: Code, places: list[list[tirx.Expr]]) -> list[tirx.Expr]:
        """Windows that overlap share their columns' maxima, which pays for keeping a NaN."""
        results, height = code.vectors(len(places)), self._window[0]

        def term(pixel: int, y: tirx.Expr, x: int) -> tirx.Expr:
            return Evaluation(self.formulas).of(
                self.anchor, self._formula.b, [*places[pixel], y, x]
            )

        for _, group in itertools.groupby(self._steps(len(places)), self._read_column):
            steps, column, at = list(group), code.vectors(1), (0, code.lane)
            pixel, x = steps[0]
            code.store(column, at, term(pixel, 0, x))
            if height > 1:
                with code.loop(height - 1, self._kind_of_rows) as y:
                    code.store(column, at, _larger(column, at, term(pixel, y + 1, x)))
            for pixel, x in steps:
                own = pixel, code.lane
                code.store(results, own, _larger(results, own, column[at]) if x else column[at])
        return [results[pixel, code.lane] for pixel in range(len(places))]

    @property
    def _kind_of_rows(self) -> tirx.ForKind:
        is_small = math.prod(self._window) <= _SMALL
        return tirx.ForKind.UNROLLED if is_small else tirx.ForKind.SERIAL

    def _steps(self, pixels: int) -> list[tuple[int, int]]:
        """Each pixel with each column of its window."""
        steps = itertools.product(range(pixels), range(self._window[1]))
        return sorted(steps, key=self._read_column)

    def _read_column(self, step: tuple[int, int]) -> int:
        """The steps that read one pixel follow each other, so that it needs a register briefly."""
        if self._column is None:
            return step[1]
        column = substituted(self.anchor, self._column, [0, 0, step[0], 0, 0, step[1]])
        return int(tvm.sym.Analyzer().simplify(column))


def _larger(tensor: Tensor, at: Sequence[tirx.Expr], value: tirx.Expr) -> tirx.Expr:
    """With the indices as a store has them, by which `verify.nan` knows a running maximum."""
    return tirx.Max(tensor[tuple(map(index, at))], value)
