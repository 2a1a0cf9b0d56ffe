"""Winograd's convolution (Lavin and Gray, 2016), with both of its transforms in one kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ..cpu import microkernels
from ..cpu.arithmetics import INT8, INT16, INT16_DIRECT, Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.microkernels import FLOAT32, PAIRS, Microkernel
from ..cpu.tiles import Tile
from ..graph.choices import Decision, SiteKey
from ..graph.patterns import Graph, whole_numbers
from ..graph.relax_graph import named
from ..loops.code import Code, Kind, Tensor, index, shape_of, unravelled
from ..loops.formulas import Evaluation, Formulas, role, written
from ..loops.tiles import Ahead, multiply, row_tiles
from ..shapes.sizes import Extent, ceil_div, usual, value_at
from . import convolution
from .assembly import padded
from .blocked import Blocked, Operand, Panel, product_role
from .context import Context
from .knob import Settings
from .operands import Floats, Operands, int32
from .sliding import Sliding
from .winograd_matrices import (
    WINDOW,
    along_rows,
    image_transform,
    on_both_sides,
    output_transform,
    transformed_weights,
    weighted_sum,
    winograd,
    winograd_gain,
)
from .winograd_outliers import Contrast, direct_square

DIRECT = "direct"
_SIDES = {"Winograd 2x2": 2, "Winograd 4x4": 4}  # larger squares lose too many digits
# In multiply-adds: fetching a weight that is in no cache, and transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 16, 20
_LEAST_GAIN = 1.2  # the estimate is rough, and the transformed weights take more room
_HOPELESS = 1.6  # times the estimate of the best, from which on an algorithm is not even timed
# In integers, larger squares would not fit 16 bits, and the weights' only fractions are quarters.
_EXACT, _FRACTION_BITS = "Winograd 2x2", 2
_FEWEST_SQUARES = _FEWEST_CHANNELS = 32  # in integers; below, its transforms cost what it saves


class _Square(NamedTuple):
    """Where its first output lies."""

    image: tirx.Expr
    top: tirx.Expr
    left: tirx.Expr


class _Operand(NamedTuple):
    planes: Tensor
    is_mild: Tensor  # for each square: whether its transform can be trusted


class Winograd(Blocked):
    """A row of its products is a square of the output. The image is padded to hold all of them."""

    role = "winograd"

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if not (sliding := Sliding.of_convolution(call)) or not _is_plain(sliding):
            return None
        operands = Operands.of(graph, call, context)
        if not operands or any(size % context.lanes for size in operands.weights.shape[2:]):
            return None
        if isinstance(operands, Floats):
            return _of_floats(operands, sliding)
        return _of_bytes(operands, sliding)

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu, formulas.roles["planes"])
        self.planes = self.sums.extents[0]
        self._image = formulas.roles["gathered"].block.reads[0].source
        self._span = math.isqrt(self.planes)
        self._side = self._span - WINDOW + 1
        shape = shape_of(written(self.anchor))
        self._height, self._width = shape[1:3]
        self._grid = _squares(shape, self._side)
        self._minds_outliers = self.is_float32  # in integers it is exact

    @property
    def arithmetics(self) -> Sequence[Arithmetic]:
        return (INT16, INT8, INT16_DIRECT) if self.is_float32 else ()

    @property
    def input_sizes(self) -> Mapping[Tensor, float]:
        """The rounding of sums far above 1 would show through a ``tanh``."""
        gain = winograd_gain(self.planes) * math.sqrt(self.depth)
        return {self.weights: gain} if self._minds_outliers else {}

    def prepares(self, settings: Settings) -> bool:
        return True

    def new_operand(self, code: Code, rows: Extent) -> Operand:
        return _Operand(super().new_operand(code, rows), code.scratch((rows,), "int8"))

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Operand, place: tirx.Expr
    ) -> None:
        def keep(plane: int, channel: tirx.Expr, value: tirx.Expr) -> None:
            code.store(operand.planes, (plane, place, channel), value)

        contrast = Contrast(code, self._side) if self._minds_outliers else None
        square = self.transform_square(code, row, keep, contrast)
        if contrast:
            is_mild = contrast.is_mild(partial(self._has_output, square))
            code.store(operand.is_mild, [place], is_mild.astype("int8"))

    def transform_square(
        self,
        code: Code,
        row: tirx.Expr,
        sink: Callable[[int, tirx.Expr, tirx.Expr], None],
        contrast: Contrast | None = None,
    ) -> _Square:
        """The `sink` takes a plane, a channel and their value."""
        square, span = self._locate(code, row), range(self._span)
        transform = image_transform(self._side, code.let)
        for channel in code.in_lanes(self.depth):
            columns = []
            for x in span:  # one at a time, or its pixels would not fit in the registers
                pixels = [code.let(self._pixel(square, y, x, channel)) for y in span]
                if contrast:
                    contrast.add(x, pixels)
                columns.append(list(map(code.let, transform(pixels))))
            for plane, value in enumerate(along_rows(transform, columns)):
                sink(plane, channel, value)
        return square

    def read_input(self, code: Code, sink: Callable[[tirx.Expr, tirx.Expr], None]) -> None:
        with code.loops(shape_of(self._image)[:-1]) as pixel:
            for channel in code.in_lanes(self.depth):
                sink(channel, Evaluation(self.formulas).value(self._image, [*pixel, channel]))

    def write_panel(self, code: Code, settings: Settings, operand: Operand, panel: Panel) -> None:
        sums = self._multiply_planes(code, settings, operand, panel)
        with code.loop(panel.rows.height) as row:
            square = self._locate(code, panel.first + row)
            for lane in code.in_lanes(panel.width):
                planes = [sums[row, plane, lane] for plane in range(self.planes)]
                self._transform_back(code, planes, square, panel.column + lane)
        if not self._minds_outliers:
            return
        with (
            code.loop(panel.rows.height) as row,
            code.when(tirx.EQ(operand.is_mild[panel.offset + row], tirx.const(0, "int8"))),
            code.loop(panel.width // self.lanes) as vector,
        ):
            square = self._locate(code, panel.first + row)
            self._put_directly(code, square, panel.column // self.lanes + vector)

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        operand: Operand,
        corner: tuple[tirx.Expr, tirx.Expr, tirx.Expr],
        tile: Tile,
        ahead: Ahead | None,
    ) -> Tensor:
        """Its `corner` is a plane, a row of the operand and a strip."""
        (plane, first, strip), group = corner, self.microkernel.group

        def left(row: int, steps: list[tirx.Expr]) -> tirx.Expr:
            return self.group_at(code, operand.planes, (plane, first + row, steps[0] * group))

        def right(vector: int, steps: list[tirx.Expr]) -> tirx.Expr:
            return self.weights[plane, strip + vector, steps[0], code.vector(0, self.lanes * group)]

        shape = tile, self.packed_steps, settings["unroll"]
        return multiply(code, self.microkernel, *shape, left, right, ahead)

    def _multiply_planes(
        self, code: Code, settings: Settings, operand: Operand, panel: Panel
    ) -> Tensor:
        """The sums of a panel, by row, plane and column."""
        block, _, offset, column, width = panel
        vectors = width // self.lanes
        ahead = self.prefetching(code, settings, panel, width * self.packed_depth)
        kept = code.scratch((block.most, self.planes, width), str(written(self.sums).dtype))
        with code.loop(self.planes) as plane:
            is_last = tirx.EQ(plane, index(self.planes - 1))
            following = column + tirx.Select(is_last, index(width), (plane + 1) * self.columns)
            for number, start, rows in row_tiles(code, block, settings["tile"][0]):
                corner = plane, offset + start, column // self.lanes
                tile, coming = Tile(rows, vectors), ahead(following * self.packed_depth, number)
                sums = self.multiply_tile(code, settings, operand, corner, tile, coming)
                with code.loops((rows, vectors), Kind.UNROLLED) as (row, vector):
                    lanes = code.vector(vector * self.lanes)
                    code.store(kept, (start + row, plane, lanes), sums[row, lanes])
        return kept

    def _transform_back(
        self, code: Code, planes: Sequence[tirx.Expr], square: _Square, column: tirx.Expr
    ) -> None:
        side = self._side
        values = list(on_both_sides(output_transform(side, code.let), planes, code.let))
        # In a tensor, so that each is computed once, and a long epilogue can loop over them.
        results = code.vectors(len(values), str(values[0].ty.dtype))
        for position, value in enumerate(values):
            code.store(results, (position, code.lane), value)
        kind = Kind.UNROLLED if self.has_light_epilogue else Kind.SERIAL
        with code.loops((side, side), kind) as (i, j), code.when(self._has_output(square, i, j)):
            at = square.image, square.top + i, square.left + j, column
            self.put(code, at, results[i * side + j, code.lane])

    def _put_directly(self, code: Code, square: _Square, strip: tirx.Expr) -> None:
        def plane(number: int, channel: tirx.Expr) -> tirx.Expr:
            return self.weights[number, strip, channel, code.vector(0)]

        side = self._side
        sums = direct_square(code, side, self.depth, partial(self._pixel, square), plane)
        with code.loops((side, side)) as (i, j), code.when(self._has_output(square, i, j)):
            for lane in code.in_tile(self.lanes):
                at = square.image, square.top + i, square.left + j, strip * self.lanes + lane
                self.put(code, at, sums[i, j, lane])

    def _locate(self, code: Code, row: tirx.Expr) -> _Square:
        image, down, across = code.place(row, self._grid)
        return _Square(image, down * self._side, across * self._side)

    def _pixel(self, square: _Square, y: tirx.Expr, x: tirx.Expr, channel: tirx.Expr) -> tirx.Expr:
        at = square.image, square.top + y, square.left + x, channel
        return Evaluation(self.formulas).value(self._image, at)

    def _has_output(self, square: _Square, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr | bool:
        """The last squares may reach beyond the image."""
        axes = (square.top + i, self._height), (square.left + j, self._width)
        limits = [at < index(size) for at, size in axes if size % self._side != 0]
        return tirx.all(*limits) if limits else True


def formula(
    shape: Sequence[Extent],
    side: int,
    microkernel: Microkernel,
    image: te.Tensor,
    weights: te.Tensor,
) -> te.Tensor:
    span, grid, matrices = side + WINDOW - 1, _squares(shape, side), winograd(side)
    count, channels = math.prod(grid), image.shape[-1]

    def down_the_columns(square: tirx.Var, j: tirx.Var, a: tirx.Var, c: tirx.Var) -> tirx.Expr:
        n, y, x = unravelled(square, grid)
        return _row_times(matrices.image, a, lambda i: image(n, y * side + i, x * side + j, c))

    half = te.compute((count, span, span, channels), down_the_columns, **role("gathered"))
    operand = te.compute(
        (span * span, count, channels),
        lambda e, t, c: _row_times(matrices.image, e % span, lambda j: half(t, j, e // span, c)),
        name="transformed",
    )
    k = te.reduce_axis((0, int(channels)), "k")
    sums = te.compute(
        (span * span, count, shape[-1]),
        lambda e, t, f: te.sum(microkernel.term(operand(e, t, k), weights, [k], f, [e]), k),
        **product_role("planes", microkernel),
    )
    back = te.compute(
        (*grid, span, side, shape[-1]),
        lambda n, y, x, b, i, f: _row_times(
            matrices.output, i, lambda a: sums(a * span + b, (n * grid[1] + y) * grid[2] + x, f)
        ),
        name="half_restored",
    )
    return te.compute(
        shape,
        lambda n, y, x, f: _row_times(
            matrices.output, x % side, lambda b: back(n, y // side, x // side, b, y % side, f)
        ),
        **role(Winograd.role),
    )


def _row_times(matrix: np.ndarray, row: tirx.Expr, entry: Callable[[int], tirx.Expr]) -> tirx.Expr:
    """One row of a constant matrix, chosen in the call, times a vector."""
    vector = [entry(column) for column in range(matrix.shape[1])]
    value, *others = (weighted_sum(factors, vector) for factors in matrix)
    for number, other in enumerate(others, start=1):
        value = tirx.Select(row == number, other, value)
    return value


def _squares(shape: Sequence[Extent], side: int) -> list[Extent]:
    """How many cover an image with its channels last, along each axis."""
    return [shape[0], *(ceil_div(size, side) for size in shape[1:3])]


def _is_plain(sliding: Sliding) -> bool:
    steps = {*sliding.strides, *sliding.dilation, sliding.groups}
    return list(sliding.window) == [WINDOW, WINDOW] and steps == {1}


def _of_floats(operands: Floats, sliding: Sliding) -> relax.Expr | None:
    graph, context, weights = operands.graph, operands.context, operands.weights
    # The transform would spread a weight that is not finite over its whole window.
    if not context.may_transform or not np.isfinite(weights).all():
        return None
    if graph.original in context.observed:
        return None
    image = whole_numbers(operands.x.ty.shape)
    site = SiteKey.of(Decision.ALGORITHM, image, weights.shape, sliding.shape)
    algorithm = context.choices.choose(site, _algorithms(sliding, weights, context), graph.origin)
    if algorithm == DIRECT:
        return None
    if operands.may_round:
        return _rounded(operands, sliding, _SIDES[algorithm])

    def pack() -> np.ndarray:
        return FLOAT32.pack(transformed_weights(weights, _SIDES[algorithm]), context.lanes, 1)

    return _call(operands, operands.x, sliding, algorithm, FLOAT32, pack)


def _rounded(operands: Floats, sliding: Sliding, side: int) -> relax.Expr:
    """It reads the same padded image in any arithmetic, so that one can take another's place."""
    image, weights = _padded(operands, operands.x, sliding, side), operands.weights
    assert operands.context.rounding is not None
    if not operands.context.rounding.arithmetic.may_transform:
        return operands.call(partial(convolution.formula, sliding, False), "conv2d", image, weights)
    kernel, planes = (
        partial(formula, sliding.shape, side, FLOAT32),
        partial(transformed_weights, weights, side),
    )
    return operands.rounded(kernel, "winograd", image, weights.shape[2:3], planes)


def _of_bytes(operands: Operands, sliding: Sliding) -> relax.Expr | None:
    """It pays only where products have 16 bits anyway."""
    graph, context, weights = operands.graph, operands.context, operands.weights
    side = _SIDES[_EXACT]
    is_small = usual(math.prod(_squares(sliding.shape, side))) < _FEWEST_SQUARES
    is_small = is_small or min(weights.shape[2:]) < _FEWEST_CHANNELS
    if is_small or microkernels.for_bytes(context.cpu) is not PAIRS:
        return None
    planes = transformed_weights(weights.astype("float32"), side) * (1 << _FRACTION_BITS)
    planes = planes.astype("int16")
    largest_input = 4 * np.iinfo("uint8").max  # the transform adds four pixels
    may_overflow = largest_input * abs(planes).sum(axis=(0, 1)).max() > np.iinfo("int32").max
    growth = planes.nbytes - weights.size
    if may_overflow or growth > context.spare_integer_bytes:
        return None
    context.spare_integer_bytes -= growth
    site = SiteKey.of(Decision.ALGORITHM, weights.shape, sliding.shape)
    if context.choices.choose(site, [_EXACT, DIRECT], graph.origin) == DIRECT:
        return None
    image = graph.emit(op.astype(operands.x, PAIRS.left))
    pack = partial(PAIRS.pack, planes, context.lanes, 1, "int16")
    sums = _call(operands, image, sliding, _EXACT, PAIRS, pack)
    return op.right_shift(sums, int32(_FRACTION_BITS))


def _call(
    operands: Operands,
    image: relax.Expr,
    sliding: Sliding,
    algorithm: str,
    microkernel: Microkernel,
    pack: Callable[[], np.ndarray],
) -> relax.Expr:
    graph, context, side = operands.graph, operands.context, _SIDES[algorithm]
    name = "winograd" if isinstance(operands, Floats) else "integer_winograd"
    image = _padded(operands, image, sliding, side)
    packed = context.packed(operands.source, algorithm, pack)
    kernel = partial(formula, sliding.shape, side, microkernel)
    return graph.call_te(kernel, image, packed, **named(name))


def _padded(operands: Operands, image: relax.Expr, sliding: Sliding, side: int) -> relax.Expr:
    start, least = sliding.border()
    least[1:3] = [count * side + WINDOW - 1 for count in _squares(sliding.shape, side)[1:]]
    fill = 0.0 if isinstance(operands, Floats) else 0
    return padded(operands.graph, image, start, least, fill, operands.context.cpu)


def _algorithms(sliding: Sliding, weights: np.ndarray, context: Context) -> list[str]:
    """Those that are worth timing. The one that is expected to be fastest comes first."""
    channels, filters = weights.shape[2:]

    def cost(planes: int, rows: Extent, transformed: int) -> np.ndarray:
        counts = np.array([value_at(rows, point) for point in context.points])
        products = channels * filters * (np.maximum(counts, _WEIGHT_COST) + 3)
        return planes * (products + _TRANSFORM_COST * counts * transformed)

    by_size = {DIRECT: cost(WINDOW**2, math.prod(sliding.shape[:-1]), 0) / _LEAST_GAIN}
    for name, side in _SIDES.items():
        planes, squares = (side + WINDOW - 1) ** 2, _squares(sliding.shape, side)
        if (planes / WINDOW**2 - 1) * weights.nbytes <= context.spare_bytes:
            by_size[name] = cost(planes, math.prod(squares), channels + filters)
    # One packing serves all sizes, so each counts by the size at which it is furthest behind.
    best = np.min(list(by_size.values()), axis=0)
    costs = {name: float(np.max(own / best)) for name, own in by_size.items()}
    ranked = sorted(costs, key=costs.__getitem__)
    return [name for name in ranked if costs[name] <= _HOPELESS * costs[ranked[0]]]
