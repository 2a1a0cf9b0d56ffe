"""Convolutions and matmuls with constant weights, and the layer before them if it is fused."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from ...cpu.cpu import Cpu
from ...loops.code import Code, Expr, Kind, shape_of
from ...loops.formulas import Evaluation, Formulas, substituted, written
from ...loops.loop_nest import LoopNest, nodes_of
from .blocked import Blocked
from .template import Settings
from .tiles import Rows, Tile, fetching, multiply, row_tiles
from .window import Window

_LIGHT = 8  # instructions of an epilogue that is written out for every row of a tile


class Product(Blocked):
    def __init__(self, formulas: Formulas, cpu: Cpu, anchor: LoopNest) -> None:
        super().__init__(formulas, cpu, anchor)
        self.sums, self._source = anchor, anchor.factors[0]
        self._row_shape = shape_of(written(anchor))[:-1]
        self._extents = [anchor.extents[axis] for axis in anchor.reduced]
        self._reads_rows = shape_of(self._source) == [*self._row_shape, self.depth]
        self._reads_rows &= len(self._extents) == 1
        self._extents[-1] //= self.group
        self._unpacks = self.weights in formulas.nests
        self._window = None
        if "window" in formulas.roles:
            self._window = Window(formulas, cpu, formulas.roles["window"])
            self.row_group = self._row_shape[-1]

    @property
    def options(self) -> Mapping[str, Sequence[Any]]:
        may_copy = self._reads_rows and self._source not in self.formulas.nests
        return {
            **super().options,
            **({"unroll": self._extents[-1:], "prefetch": [False]} if self._unpacks else {}),
            "copy": [False, True][: 1 + may_copy],
            "unroll stores": [False, True],
            **(self._window.options if self._window else {}),
        }

    @property
    def default(self) -> Settings:
        return {
            **super().default,
            **({"prefetch": False} if self._unpacks else {}),
            "copy": False,
            "unroll stores": self.formulas.size_after(written(self.anchor)) <= _LIGHT,
            **(self._window.default if self._window else {}),
        }

    def prepares(self, settings: Settings) -> bool:
        return bool(settings["copy"]) or self._source in self.formulas.nests

    def prepare(self, code: Code, settings: Settings, row: Expr, operand: Any, place: Expr) -> None:
        if (window := self._window) is None:
            at = code.place(row, self._row_shape)
            for channel in code.in_lanes(self.depth):
                value = Evaluation(self.formulas).value(self._source, [*at, channel])
                code.store(operand, (0, place, channel), value)
            return

        def keep(at: Sequence[Expr], result: Expr) -> None:
            evaluation = Evaluation(self.formulas, {written(window.anchor): result})
            code.store(operand, (0, place + at[2], at[3]), evaluation.value(self._source, at))

        window.write_row(code, row // self.row_group, settings, keep)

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
        tallest, vectors = settings["tile"][0], math.ceil(width / self.lanes)
        size = vectors * self.lanes * self.depth
        ahead, group = (
            fetching(code, self.weights, size, block, settings, self._extents),
            self.group,
        )
        load, *_ = nodes_of(self.sums.block.body.value.b.a, tvm.ir.TensorLoad)

        def right(vector: int, steps: list[Expr]) -> Expr:
            at = column // self.lanes + vector, *steps
            if not self._unpacks:
                return self.weights[(*at, code.vector(0, self.lanes * group))]
            unpacked = code.scratch((self.lanes,))
            for lane in code.in_tile(self.lanes):
                value = Evaluation(self.formulas).value(self.weights, (*at, lane))
                code.store(unpacked, [lane], value)
            return unpacked[code.vector(0)]

        for number, start, rows in row_tiles(code, block, tallest):
            places = [code.place(first + start + row, self._row_shape) for row in range(rows)]

            def left(
                row: int, steps: list[Expr], start: Expr = start, places: Any = places
            ) -> Expr:
                at = [*places[row], 0, *steps]
                at[-1] *= group
                if operand is not None:
                    tensor, at = operand, [0, offset + start + row, at[-1]]
                else:
                    tensor, at = self._source, list(substituted(self.sums, load.indices, at))
                return tensor[(*at[:-1], code.vector(at[-1], group) if group > 1 else at[-1])]

            shape = Tile(rows, vectors), self._extents, settings["unroll"]
            coming = ahead(column * self.depth + size, number)
            sums = multiply(code, *shape, left, right, coming, self.dot)
            kind = Kind.UNROLLED if settings["unroll stores"] else Kind.SERIAL
            with code.loop(rows, kind) as row:
                at = code.place(first + start + row, self._row_shape)
                for lane in code.in_tile(width):
                    self.put(code, [*at, column + lane], sums[row, lane])
