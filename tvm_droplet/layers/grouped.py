"""A convolution in groups: one small product for each, side by side."""

import math
from functools import partial

import numpy as np
from tvm import relax, te, tirx

from ..cpu.cpu import Cpu
from ..cpu.microkernels import Microkernel
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..loops.code import Code, Kind, shape_of
from ..loops.formulas import Formulas, input_place, written
from ..loops.tiles import multiply, panels, row_blocks, row_tiles
from ..shapes.sizes import Extent, ceil_div
from .blocked import microkernel_of, product_role
from .context import Context
from .knob import Knob, RankedKnob, Settings, nearest
from .layer import Layer
from .operands import Floats, Operands
from .sliding import Sliding

_LEAST_FILLED = 0.25  # of a vector, by one group's filters
_TILES_IN_A_BLOCK = [1, 2, 4, 8, 16]


class Grouped(Layer):
    """Groups share no vector. Zeros between them would carry a NaN from one to the next."""

    role = "grouped"

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if not (sliding := Sliding.of_convolution(call)) or sliding.groups == 1:
            return None
        operands = Operands.of(graph, call, context)
        if not isinstance(operands, Floats):
            return None
        if not cls.suits(operands.columns // sliding.groups, context):
            return None
        by_group = np.stack(np.split(operands.weights, sliding.groups, axis=-1))
        image = operands.padded(sliding)
        return operands.call(partial(formula, sliding), "grouped", image, by_group, planes=1)

    @staticmethod
    def suits(filters: Extent, context: Context) -> bool:
        """Whether a group's filters fill enough of a vector."""
        return int(filters) >= _LEAST_FILLED * context.lanes

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        self._sums = formulas.roles[self.role]
        self.microkernel = microkernel_of(self._sums)
        self._image, self._weights = self._sums.factors
        super().__init__(formulas, cpu.with_lanes(self.microkernel.lanes_of(self._weights)))
        self._groups, _, *self._steps, _ = shape_of(self._weights)
        *self._pixels, filters = shape_of(written(self._sums))
        self._filters = int(filters // self._groups)

    @property
    def measure(self) -> Extent:
        return math.prod(self._pixels)

    def make_knobs(self) -> list[Knob]:
        tiles = self.microkernel.tiles(self.cpu, int(self.measure), self._filters)
        unrolls = [n for n in (1, 2, 4) if self._steps[-1] % n == 0]
        return [
            RankedKnob("tile", tiles, tiles[0]),
            Knob("tiles in a block", _TILES_IN_A_BLOCK, 4),
            Knob("unroll", unrolls, nearest(unrolls, 4)),
        ]

    def write(self, code: Code, settings: Settings) -> None:
        """A block of pixels stays in the cache while the groups and their panels go by."""
        tile, pixels = Tile(*settings["tile"]), self.measure
        most = tile.rows * settings["tiles in a block"]
        blocks, block_at = row_blocks(code, pixels, most)
        with code.jobs(blocks, self._groups) as (block, group):
            first, rows = block_at(block)
            with code.loop(ceil_div(self._filters, tile.vectors * self.lanes)) as panel:
                for width in panels(code, panel, self._filters, tile):
                    for _, start, height in row_tiles(code, rows, tile.rows):
                        place = group, first + start, height, panel * tile.vectors, width
                        self._write_tile(code, settings, *place)

    def _write_tile(
        self,
        code: Code,
        settings: Settings,
        group: tirx.Expr,
        first: tirx.Expr,
        height: int,
        strip: tirx.Expr,
        width: int,
    ) -> None:
        column = group * self._filters + strip * self.lanes
        places = [code.place(first + row, self._pixels) for row in range(height)]

        def left(row: int, steps: list[tirx.Expr]) -> tirx.Expr:
            *pixel, _ = input_place(self._sums, [*places[row], 0, *steps])
            return self._image[(*pixel, group * self._steps[-1] + steps[-1])]

        def right(vector: int, steps: list[tirx.Expr]) -> tirx.Expr:
            return self._weights[(group, strip + vector, *steps, code.vector(0))]

        tile = Tile(height, ceil_div(width, self.lanes))
        sums = multiply(code, self.microkernel, tile, self._steps, settings["unroll"], left, right)
        with code.loop(height, Kind.UNROLLED if self.has_light_epilogue else Kind.SERIAL) as row:
            pixel = code.place(first + row, self._pixels)
            for lane in code.in_tile(width):
                self.put(code, [*pixel, column + lane], sums[row, lane])


def formula(
    sliding: Sliding, microkernel: Microkernel, filters: int, x: te.Tensor, weights: te.Tensor
) -> te.Tensor:
    each, channels = filters // sliding.groups, int(x.shape[-1]) // sliding.groups
    window, channel = sliding.axes(), te.reduce_axis((0, channels), "k")
    steps = [*window, channel]

    def element(*at: tirx.Var) -> tirx.Expr:
        n, *place, f = at
        group = f // each
        value = x(n, *sliding.pixel(place, window), group * channels + channel)
        return te.sum(microkernel.term(value, weights, steps, f % each, [group]), steps)

    return te.compute(sliding.shape, element, **product_role(Grouped.role, microkernel))
