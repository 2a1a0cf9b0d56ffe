"""A convolution whose groups are so narrow that a vector holds several, as in ResNeXt."""

import math
from functools import partial

from tvm import relax, te, tirx

from ..cpu.cpu import Cpu
from ..cpu.packing import in_strips
from ..graph.patterns import Graph
from ..graph.relax_graph import named
from ..loops.code import Code, Kind, Tensor, shape_of
from ..loops.formulas import Formulas, input_place, role, written
from ..loops.tiles import row_blocks, row_tiles
from ..shapes.sizes import Extent
from .context import Context
from .knob import Knob, Settings
from .layer import Layer
from .operands import Floats, Operands
from .sliding import Sliding

_PIXELS = [4, 6, 8, 10]  # in registers
_TILES_IN_A_BLOCK = 4


class NarrowGroups(Layer):
    """Each lane is a filter. A shuffle of the input's vector hands it a channel of its group."""

    role = "narrow groups"

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        sliding, lanes = Sliding.of_convolution(call), context.lanes
        if not sliding or not isinstance(operands := Operands.of(graph, call, context), Floats):
            return None
        channels, filters = operands.weights.shape[-2:]
        fills_vectors = 1 < channels < lanes and lanes % channels == 0 and filters % lanes == 0
        if not fills_vectors or filters != sliding.groups * channels:
            return None
        pack = partial(in_strips, operands.weights, lanes)
        inputs = operands.padded(sliding), context.packed(operands.source, cls.role, pack)
        return graph.call_te(partial(formula, sliding), *inputs, **named("narrow_groups"))

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        self._image, self._weights = formulas.roles[self.role].factors
        self._strips, *self._window, channels, lanes = shape_of(self._weights)
        super().__init__(formulas, cpu.with_lanes(int(lanes)))
        self._channels, self._pixels = int(channels), shape_of(written(self.anchor))[:-1]

    @property
    def measure(self) -> Extent:
        return math.prod(self._pixels)

    def make_knobs(self) -> list[Knob]:
        return [Knob("pixels", _PIXELS, 8)]

    def write(self, code: Code, settings: Settings) -> None:
        blocks, block_at = row_blocks(code, self.measure, settings["pixels"] * _TILES_IN_A_BLOCK)
        with code.jobs(blocks, self._strips) as (block, strip):
            first, rows = block_at(block)
            for _, start, height in row_tiles(code, rows, settings["pixels"]):
                places = [code.place(first + start + row, self._pixels) for row in range(height)]
                sums = self._sums(code, places, strip)
                kind = Kind.UNROLLED if self.has_light_epilogue else Kind.SERIAL
                with code.loop(height, kind) as row:
                    pixel = code.place(first + start + row, self._pixels)
                    for lane in code.in_tile(self.lanes):
                        self.put(code, [*pixel, strip * self.lanes + lane], sums[row, lane])

    def _sums(self, code: Code, places: list[list[tirx.Expr]], strip: tirx.Expr) -> Tensor:
        sums, lanes, channels = (
            code.scratch((len(places), self.lanes)),
            code.vector(0),
            self._channels,
        )
        for row in range(len(places)):
            code.store(sums, (row, lanes), code.spread(tirx.const(0, "float32")))
        with code.loops(self._window) as tap:
            weights = [code.let(self._weights[(strip, *tap, k, lanes)]) for k in range(channels)]
            for row, place in enumerate(places):
                *pixel, _ = input_place(self.anchor, [*place, 0, *tap, 0])
                values = code.let(self._image[(*pixel, code.vector(strip * self.lanes))])
                for k, weight in enumerate(weights):
                    picks = [lane - lane % channels + k for lane in range(self.lanes)]
                    total = tirx.Shuffle([values], picks) * weight + sums[row, lanes]
                    code.store(sums, (row, lanes), total)
        return sums


def formula(sliding: Sliding, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
    channels, lanes = map(int, weights.shape[-2:])
    window, k = sliding.axes(), te.reduce_axis((0, channels), "k")

    def element(*at: tirx.Var) -> tirx.Expr:
        n, *place, f = at
        value = x(n, *sliding.pixel(place, window), f // channels * channels + k)
        return te.sum(value * weights(f // lanes, *window, k, f % lanes), [*window, k])

    return te.compute(sliding.shape, element, **role(NarrowGroups.role))
