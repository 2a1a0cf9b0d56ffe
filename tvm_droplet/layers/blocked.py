"""The outer loops of a product with constant weights: blocks of rows, by panels of columns."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tvm import tirx

from ..cpu import microkernels
from ..cpu.cpu import OPERATIONS_PER_CYCLE, Caches, Cpu
from ..cpu.microkernels import Microkernel
from ..cpu.tiles import Tile
from ..loops.code import Code, Tensor, index
from ..loops.formulas import Formulas, role
from ..loops.loop_nest import LoopNest
from ..loops.tiles import Ahead, Rows, fetching, panels, spaced, unrolled
from ..shapes.sizes import Extent, ceil_div, varies
from .knob import CountKnob, Knob, RankedKnob, Settings, fixed, nearest, switch
from .layer import LEAST, MOST, Layer
from .rounded_weights import MICROKERNEL

_REUSE = 64  # rows for each weight, from which on its fetching is hidden
_LEAST_NEAR_BLOCK, _LEAST_FAR_BLOCK = 24, 96  # rows, for weights in a core's own caches or beyond
_SPILL_COST = 0.02  # of a tile's time for each vector, where its weights do not stay in the cache
_EVEN = 0.97  # the share of the cores that blocks must keep busy
_MOST_REPEATED = 0.025  # the share of the rows that overlapping blocks may compute twice
_BLOCK_COUNT_STEP = 1.4
_LEAST_STREAMED = 1 << 17  # weights
_STREAMING = Tile(1, 1)  # memory is fastest for a core that reads it in one stream

#: Prepared rows, in a form that each kind of layer has for itself.
Operand: TypeAlias = Any


class Panel(NamedTuple):
    """The results of one block of rows, for as many columns as a tile has."""

    rows: Rows
    first: tirx.Expr  # its first row
    offset: tirx.Expr  # of that row in a prepared operand
    column: tirx.Expr
    width: int


def product_role(name: str, microkernel: Microkernel) -> dict[str, object]:
    """The arguments of ``te.compute`` for a formula's block of sums of products."""
    return role(name) if microkernel.is_implied else role(name, {MICROKERNEL: microkernel.name})


def microkernel_of(sums: LoopNest) -> Microkernel:
    if name := sums.block.annotations.get(MICROKERNEL):
        return microkernels.named(str(name))
    return microkernels.implied_by(str(sums.factors[0].dtype))


class Blocked(Layer):
    """`planes` products of `rows` by `depth` and `depth` by `columns`.

    The cores share either the rows or the columns. An operand that must be prepared is made for
    each block in the first case, and beforehand in the second.
    """

    planes = 1
    row_group: Extent = 1  # the rows that can only be prepared together, and so share a block

    def __init__(self, formulas: Formulas, cpu: Cpu, sums: LoopNest) -> None:
        self.sums, self.microkernel = sums, microkernel_of(sums)
        self.weights: Tensor = sums.factors[1]
        super().__init__(formulas, cpu.with_lanes(self.microkernel.lanes_of(self.weights)))
        self.columns, self.depth = sums.extents[sums.spatial[-1]], sums.terms
        #: Of the loops of the sum, in the microkernel's steps and with any padding of the weights.
        self.packed_steps = [sums.extents[axis] for axis in sums.reduced]
        self.packed_steps[-1] //= self.microkernel.group

    @cached_property
    def rows(self) -> Extent:
        *axes, _ = self.sums.spatial[1:] if self.planes > 1 else self.sums.spatial
        return math.prod(self.sums.sizes[axis] for axis in axes)

    @property
    def prepared_rows(self) -> Extent:
        """Those that `prepare` makes at once."""
        return self.row_group

    @property
    def packed_depth(self) -> int:
        return math.prod(self.packed_steps) * self.microkernel.group

    @property
    def is_float32(self) -> bool:
        """Whether it multiplies floats by weights that the model itself has as floats."""
        return (
            self.microkernel.left == "float32" and self.sums.factors[1] not in self.formulas.nests
        )

    @property
    def measure(self) -> Extent:
        return self.rows

    def make_knobs(self) -> list[Knob]:
        shared, blocks = self._default_blocks()
        tiles = self.microkernel.tiles(self.cpu, int(self.rows), self.columns)
        unrolls = [n for n in (1, 2, 4) if self.sums.extents[-1] % n == 0]
        tile = min(tiles, key=lambda x: self._cycles(x, shared, blocks))
        if self._is_streamed:
            tile, tiles = _STREAMING, list(dict.fromkeys([_STREAMING, Tile(1, 2), *tiles]))
        return [
            RankedKnob("tile", tiles, tile),
            CountKnob("blocks", self._block_counts, blocks),
            Knob("shared", ["rows", "columns"], shared),
            Knob("unroll", unrolls, nearest(unrolls, self.cpu.habits.unroll)),
            *self.fetching_knobs(
                is_far=self._is_streamed or (not self._are_near and self.rows > 1)
            ),
        ]

    def fetching_knobs(self, *, is_far: bool) -> list[Knob]:
        if not is_far:
            return [switch("prefetch", False), fixed("stream", False)]
        habits = self.cpu.habits
        return [
            switch("prefetch", habits.prefetches or self._is_streamed),
            switch("stream", habits.streams, "prefetch"),
        ]

    def for_any_size(self, settings: Settings) -> Settings:
        """The blocks keep their height, unless that was only as low as the rows were few."""
        blocks = settings["blocks"]
        # With fewer blocks than cores, it is the panels that were shared.
        is_by_rows = settings["shared"] == "rows" and blocks >= self.cpu.cores
        settings = {**settings, "shared": "rows" if is_by_rows else "columns"}
        usual = most = self._block_rows(blocks)
        if blocks <= (self.cpu.cores if is_by_rows else 1):
            best = int(self._best_block * (1 if is_by_rows else 2))
            most = max(usual, best - best % int(self.row_group))
        is_one_tile = settings["tile"][0] >= self.rows  # and so too low for any more rows
        return {**settings, "blocks": (usual, most), **({MOST: self.rows} if is_one_tile else {})}

    def write(self, code: Code, settings: Settings) -> None:
        tile, (blocks, rows_of) = Tile(*settings["tile"]), self._blocks(code, settings)
        count = math.ceil(self.columns / tile.vectors / self.lanes)

        def write_panel(
            operand: Operand, offset: tirx.Expr, first: tirx.Expr, rows: Rows, number: tirx.Expr
        ) -> None:
            for width in panels(code, number, self.columns, tile):
                panel = Panel(rows, first, offset, number * tile.vectors * self.lanes, width)
                self.write_panel(code, settings, operand, panel)

        if settings["shared"] == "rows" and self.prepares(settings):
            with self._jobs(code, blocks) as (block,):
                first, rows = rows_of(block)
                operand = self.new_operand(code, rows.most)
                with code.loop(ceil_div(rows.height, self.prepared_rows)) as group:
                    row = group * self.prepared_rows
                    self.prepare(code, settings, first + row, operand, row)
                with code.loop(count) as number:
                    write_panel(operand, index(0), first, rows, number)
            return
        operand = None
        if self.prepares(settings):
            operand = self.new_operand(code, self.rows)
            groups = ceil_div(self.rows, self.prepared_rows)
            is_one_row = settings.get(MOST) == 1  # as for a decoder's token
            with code.loops([groups]) if is_one_row else self._jobs(code, groups) as (group,):
                row = group * self.prepared_rows
                self.prepare(code, settings, row, operand, row)
        parts = min(self.cpu.cores, count) if settings["shared"] == "columns" else 1
        each = math.ceil(count / parts)
        with self._jobs(code, parts, blocks, each) as (part, block, step):
            number, (first, rows) = part * each + step, rows_of(block)
            with code.when(parts * each == count or number < count):
                write_panel(operand, first, first, rows, number)

    @abstractmethod
    def prepares(self, settings: Settings) -> bool:
        """Whether the products read a copy of the input, or a transform of it."""

    @abstractmethod
    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Operand, place: tirx.Expr
    ) -> None:
        """Make a group of rows, and store it at a place in the operand."""

    @abstractmethod
    def write_panel(self, code: Code, settings: Settings, operand: Operand, panel: Panel) -> None:
        """`operand` is `None` unless it `prepares` one."""

    @abstractmethod
    def read_input(self, code: Code, sink: Callable[[tirx.Expr, tirx.Expr], None]) -> None:
        """Give each of the input's values to the `sink`, after the number of its channel."""

    def new_operand(self, code: Code, rows: Extent) -> Operand:
        """Scratch for so many rows, as `prepare` and `write_panel` take it."""
        length = spaced(self.depth)
        # An odd number of rows keeps the planes out of each other's sets in the caches.
        if self.planes > 1 and varies([rows]):
            rows += 1 - rows % 2
        elif self.planes > 1 and spaced(int(rows) * length) != rows * length:
            rows += 1
        return code.scratch((self.planes, rows, length), self.microkernel.left)

    def prefetching(
        self, code: Code, settings: Settings, panel: Panel, size: int
    ) -> Callable[[tirx.Expr, tirx.Expr], Ahead | None]:
        """As `fetching`, if the settings want that."""
        if not settings["prefetch"]:
            return lambda start, tile: None
        steps = int(math.prod(unrolled(self.packed_steps, settings["unroll"])[0]))
        is_read_once = settings.get("stream", False)  # stored settings may lack it
        tallest = settings["tile"][0]
        return fetching(code, self.weights, size, panel.rows, tallest, steps, is_read_once)

    def group_at(self, code: Code, tensor: Tensor, at: Sequence[tirx.Expr]) -> tirx.Expr:
        """The inputs that the microkernel takes in one step, from this element on."""
        group = self.microkernel.group
        return tensor[(*at[:-1], code.vector(at[-1], group) if group > 1 else at[-1])]

    def _jobs(
        self, code: Code, *extents: Extent
    ) -> contextlib.AbstractContextManager[list[tirx.Expr]]:
        is_large = self.cpu.is_worth_threads(self.sums.iterations, 1 / OPERATIONS_PER_CYCLE)
        return code.jobs(*extents) if is_large or varies([self.rows]) else code.loops(extents)

    def _blocks(
        self, code: Code, settings: Settings
    ) -> tuple[Extent, Callable[[tirx.Expr], tuple[tirx.Expr, Rows]]]:
        """How many there are, and for each its first row and its rows."""
        if not varies([self.rows]):
            blocks = settings["blocks"]
            height = self._block_rows(blocks)
            # The last block may overlap the one before, and stores the same values again.
            last = None if blocks * height == self.rows else index(self.rows - height)
            return blocks, lambda block: (
                block * height if last is None else tirx.min(block * height, last),
                Rows.of(height),
            )
        (usual, most), groups = settings["blocks"], self.rows // self.row_group
        cores = self.cpu.cores if settings["shared"] == "rows" else 1
        blocks = code.held(ceil_div(groups, most // self.row_group * cores) * cores)
        least = min(settings[LEAST] // cores, most // 2) // self.row_group * self.row_group

        def rows_of(block: tirx.Expr) -> tuple[tirx.Expr, Rows]:
            first, end = (
                code.held(x * groups // blocks * self.row_group) for x in (block, block + 1)
            )
            return first, Rows(code.held(end - first), least, usual, most)

        return blocks, rows_of

    def _default_blocks(self) -> tuple[str, int]:
        """What the cores share, and the number of blocks."""
        cores, wanted = self.cpu.cores, self.rows / self._best_block
        least = _REUSE // 2 if self.planes > 1 else _REUSE  # a transform is dear to share
        has_few_columns = self.columns < 4 * cores * self.lanes
        even = [count for count in self._block_counts if self.cpu.balance(count) > _EVEN]
        if even and (self._are_near or self.rows >= cores * least or has_few_columns):
            return "rows", nearest(even, wanted)
        return "columns", nearest(self._block_counts, wanted / 2)

    def _cycles(self, tile: Tile, shared: str, blocks: int) -> float:
        """For one step of one block, on the core that has the most columns."""
        vectors = math.ceil(self.columns / self.lanes)
        parts = self.cpu.cores if shared == "columns" else 1
        share = math.ceil(math.ceil(vectors / tile.vectors) / parts) * tile.vectors
        cycles = self.microkernel.cycles(tile, self._block_rows(blocks), min(share, vectors))
        panel_bytes = self.weights.dtype.itemsize * self.depth * tile.vectors * self.lanes
        if panel_bytes > self._caches.usable_second:
            cycles *= 1 + _SPILL_COST * tile.vectors
        return cycles

    @property
    def _is_streamed(self) -> bool:
        """Whether it waits for its weights, since one row reads each of very many once."""
        return self.rows == 1 and self.depth * self.columns >= _LEAST_STREAMED and self.planes == 1

    @property
    def _caches(self) -> Caches:
        return Caches(*map(min, self.cpu.caches, Caches()))

    @property
    def _are_near(self) -> bool:
        """Whether the weights stay in a core's own caches."""
        size = self.weights.dtype.itemsize * self.planes * self.depth * self.columns
        return bool(size <= self._caches.usable_second)

    @property
    def _best_block(self) -> float:
        """The rows whose inputs stay in the nearest cache that the weights do not need."""
        row_bytes = np.dtype(self.microkernel.left).itemsize * self.planes * self.depth
        if self._are_near:
            rows = max(self._caches.usable_first / row_bytes, _LEAST_NEAR_BLOCK)
        else:
            rows = max(self._caches.usable_second / row_bytes, _LEAST_FAR_BLOCK)
        return float(rows * self.cpu.habits.room)

    def _block_rows(self, blocks: int) -> int:
        return int(ceil_div(self.rows // self.row_group, blocks) * self.row_group)

    @cached_property
    def _block_counts(self) -> list[int]:
        """Each about half as many again as the last, of those that repeat hardly a row."""
        counts, rows = [1], int(self.rows)
        for count in range(2, min(self.rows // self.row_group, self.rows // 4) + 1):
            is_even = count < self.cpu.cores or self.cpu.balance(count) > _EVEN
            excess = self._block_rows(count) * count - rows
            is_tight = excess <= _MOST_REPEATED * rows and excess < self._block_rows(count)
            if is_even and is_tight and count >= _BLOCK_COUNT_STEP * counts[-1]:
                counts.append(count)
        return counts
