"""A matmul with constant weights, or a convolution of single pixels, which is the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax, te, tirx

from ..cpu.arithmetics import INT8, INT8_WEIGHTS, INT16, INT16_WEIGHTS, Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.microkernels import Microkernel
from ..cpu.tiles import Tile
from ..graph.convolutions import is_pointwise
from ..graph.patterns import Graph
from ..graph.relax_graph import operator_of
from ..loops.code import Code, Kind, Tensor, index, shape_of
from ..loops.formulas import Evaluation, Formulas, input_place, written
from ..loops.tiles import STREAM_AHEAD_BYTES, Ahead, Load, multiply, row_tiles
from ..shapes.sizes import usual, varies
from .blocked import Blocked, Panel, product_role
from .context import Context
from .knob import Knob, Settings, fixed, switch
from .layer import Layer
from .operands import Floats, Operands
from .sliding import Sliding
from .window import Window

_LEAST_FUSED_ROWS = 512  # with fewer, the cores share the columns, and each would need all rows
_FEW_ROWS = 32  # up to which a product may wait for its weights

#: Takes a row's number in its group, a term of its sum, and that term's input.
RowSink = Callable[[tirx.Expr, tirx.Expr, tirx.Expr], None]


class Dense(Blocked):
    """Its loops can also make their input: by element-wise blocks, or by a `Window` before them."""

    role = "product"

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        is_matmul = operator_of(call) == "matmul" and call.args[1].ty.ndim == 2
        if not (is_matmul or (Sliding.of_convolution(call) and is_pointwise(call))):
            return None
        if not (operands := Operands.of(graph, call, context)) or not operands.suit_vectors:
            return None
        if not isinstance(operands, Floats):
            name = "matmul"
        elif is_matmul and _is_left_to_plans(operands, call, context):
            return None
        else:
            name = operator_of(call).removeprefix("nn.")
        matrix = operands.weights.reshape(operands.weights.shape[-2:])
        return replace(operands, weights=matrix).product(formula, name, None)

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and len(formulas.roles[cls.role].reduced) == 1

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu, formulas.roles[self.role])
        self._source = self.sums.factors[0]
        self.row_shape = shape_of(written(self.sums))[:-1]
        #: Of the loops of the sum, in the microkernel's steps.
        self.steps = list(self.packed_steps)
        self._window = Window(formulas, self.cpu) if Window.owns(formulas) else None
        if self._window:
            self.row_group = self.row_shape[-1]

    @property
    def operand(self) -> Tensor | None:
        has_same_rows = shape_of(self._source)[:-1] == shape_of(self.formulas.output)[:-1]
        return self._source if len(self.steps) == 1 and has_same_rows else None

    @property
    def arithmetics(self) -> Sequence[Arithmetic]:
        if not self.is_float32:
            return ()
        may_wait = len(self.steps) == 1 and usual(self.rows) <= _FEW_ROWS
        return (INT16, INT8, INT16_WEIGHTS, INT8_WEIGHTS) if may_wait else (INT16, INT8)

    def gains_from_making(self, producer: Layer) -> bool | None:
        shape = shape_of(producer.formulas.output)
        # A window's rows are made whole, in blocks of a fixed size.
        if not isinstance(producer, Window) or varies(shape[2:]):
            return None
        return usual(math.prod(shape[:-1])) >= _LEAST_FUSED_ROWS

    def make_knobs(self) -> list[Knob]:
        is_matrix = len(self.steps) == 1 and shape_of(self._source) == [
            *self.row_shape,
            self.depth,
        ]
        may_copy = is_matrix and not self._makes_input
        return [
            *super().make_knobs(),
            switch("copy", False) if may_copy else fixed("copy", False),
            switch("unroll stores", self.has_light_epilogue),
            *(self._window.knobs if self._window else ()),
        ]

    def prepares(self, settings: Settings) -> bool:
        return bool(settings["copy"]) or self._makes_input

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Tensor, place: tirx.Expr
    ) -> None:
        def keep(member: tirx.Expr, term: tirx.Expr, value: tirx.Expr) -> None:
            code.store(operand, (0, place + member, term), value)

        self.read_rows(code, settings, row, keep)

    def read_rows(self, code: Code, settings: Settings, row: tirx.Expr, sink: RowSink) -> None:
        """The inputs of the group of rows that starts with this one."""
        if (window := self._window) is None:
            at = code.place(row, self.row_shape)
            *outer, last = (self.sums.extents[axis] for axis in self.sums.reduced)
            with code.loops(outer) as steps:
                first = sum(x * math.prod(outer[n + 1 :]) * last for n, x in enumerate(steps))
                for step in code.in_lanes(last):
                    place = input_place(self.sums, [*at, 0, *steps, step])
                    sink(
                        index(0), first + step, Evaluation(self.formulas).value(self._source, place)
                    )
            return

        def keep(at: Sequence[tirx.Expr], result: tirx.Expr) -> None:
            evaluation = Evaluation(self.formulas, {written(window.anchor): result})
            sink(at[2], at[3], evaluation.value(self._source, at))

        window.write_row(code, row // self.row_group, settings, keep)

    def read_input(self, code: Code, sink: Callable[[tirx.Expr, tirx.Expr], None]) -> None:
        channels = self.sums.extents[-1]
        with code.loop(self.rows // self.row_group) as group:
            self.read_rows(
                *(code, {"pixels": 1}, group * self.row_group),
                lambda _, term, value: sink(term % channels, value),
            )

    def write_panel(self, code: Code, settings: Settings, operand: Tensor, panel: Panel) -> None:
        tallest, vectors = settings["tile"][0], math.ceil(panel.width / self.lanes)
        size = vectors * self.lanes * self.packed_depth  # of the panel's weights
        ahead = self.prefetching(code, settings, panel, size)
        is_one_stream = tuple(settings["tile"]) == (1, 1)
        distance = STREAM_AHEAD_BYTES // self.weights.dtype.itemsize if is_one_stream else size
        for number, start, rows in row_tiles(code, panel.rows, tallest):
            tile = Tile(rows, vectors)
            coming = ahead(panel.column * self.packed_depth + distance, number)
            sums = self.multiply_tile(code, settings, operand, panel, start, tile, coming)
            with code.loop(
                rows, Kind.UNROLLED if settings["unroll stores"] else Kind.SERIAL
            ) as row:
                at = code.place(panel.first + start + row, self.row_shape)
                for lane in code.in_tile(panel.width):
                    self.put(code, [*at, panel.column + lane], sums[row, lane])

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        operand: Tensor,
        panel: Panel,
        start: tirx.Expr,
        tile: Tile,
        ahead: Ahead | None,
    ) -> Tensor:
        """The sums of the panel's rows from `start` on."""

        def right(vector: int, steps: list[tirx.Expr]) -> tirx.Expr:
            return self.weight_vector(code, panel.column // self.lanes + vector, steps)

        left = self.inputs_of(code, operand, panel, start, tile.rows)
        shape = tile, self.steps, settings["unroll"]
        return multiply(code, self.microkernel, *shape, left, right, ahead)

    def inputs_of(
        self, code: Code, operand: Tensor, panel: Panel, start: tirx.Expr, rows: int
    ) -> Load:
        places = [code.place(panel.first + start + row, self.row_shape) for row in range(rows)]

        def left(row: int, steps: list[tirx.Expr]) -> tirx.Expr:
            steps = [*steps[:-1], steps[-1] * self.microkernel.group]
            if operand is not None:
                return self.group_at(code, operand, [0, panel.offset + start + row, steps[-1]])
            at = input_place(self.sums, [*places[row], 0, *steps])
            return self.group_at(code, self._source, at)

        return left

    def weight_vector(self, code: Code, strip: tirx.Expr, steps: list[tirx.Expr]) -> tirx.Expr:
        lanes = code.vector(0, self.lanes * self.microkernel.group)
        return self.weights[(strip, *steps, lanes)]

    @property
    def _makes_input(self) -> bool:
        return self._source in self.formulas.nests


def formula(microkernel: Microkernel, columns: int, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, x.shape[-1]), "k")

    def element(*i: tirx.Var) -> tirx.Expr:
        return te.sum(microkernel.term(x(*i[:-1], k), weights, [k], i[-1]), k)

    return te.compute([*x.shape[:-1], columns], element, **product_role(Dense.role, microkernel))


def _is_left_to_plans(operands: Floats, call: relax.Call, context: Context) -> bool:
    """So that weights which are also a table to look up are stored once. Plans take no ranges."""
    shapes = {operands.weights.shape, operands.weights.T.shape}
    return not shapes.isdisjoint(context.table_shapes) and not varies(call.ty.shape)
