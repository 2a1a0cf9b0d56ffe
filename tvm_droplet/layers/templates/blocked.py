"""The outer loops of a product with constant weights: blocks of rows, by panels of columns."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tvm import tirx

from ...cpu.cpu import Cpu
from ...cpu.dots import DOTS, PAIRS, Dot
from ...loops.code import Code, Expr, index
from ...loops.loop_nest import LoopNest
from ...shapes.sizes import Extent, ceil_div, varies
from .template import LEAST, MOST, Settings, Template, nearest
from .tiles import Rows, Tile, cycles, panels, spaced, tiles_for

_NEAR_BYTES, _FAR_BYTES = 24 << 10, 256 << 10  # what a core can count on in its first two caches
_REUSE = 64  # rows for each weight, from which on its fetching is hidden
_LEAST_BLOCK = 96  # rows, where the weights come from afar
_LEAST_PARALLEL_WORK = 1 << 16


class Blocked(Template):
    """`planes` products of `rows` by `depth` and `depth` by `columns`.

    The cores share either the rows or the columns. An operand that must be prepared is made for
    each block in the first case, and beforehand in the second.
    """

    sums: LoopNest
    planes = 1
    row_group = 1  # the rows that are prepared together

    @cached_property
    def rows(self) -> Extent:
        return math.prod(self.sums.sizes[axis] for axis in self.sums.spatial[self.planes > 1 : -1])

    @property
    def measure(self) -> Extent:
        return self.rows

    @cached_property
    def columns(self) -> int:
        return self.sums.extents[self.sums.spatial[-1]]

    @cached_property
    def depth(self) -> int:
        return self.sums.terms

    @cached_property
    def weights(self) -> Any:
        """In strips as wide as a vector, each with all its steps."""
        return self.sums.factors[1]

    @cached_property
    def dot(self) -> Dot | None:
        return DOTS.get(str(self.sums.factors[0].dtype))

    @property
    def group(self) -> int:
        """The steps of the sum that one instruction takes."""
        return self.dot.group if self.dot else 1

    @property
    def tile_cpu(self) -> Cpu:
        """A product of pairs needs a register of its own before it is added."""
        return replace(self.cpu, registers=self.cpu.registers - (self.dot == PAIRS))

    @property
    def options(self) -> Mapping[str, Sequence[Any]]:
        return {
            "tile": tiles_for(self.tile_cpu, self.rows, self.columns),
            "blocks": self._block_counts,
            "shared": ["rows", "columns"],
            "unroll": [n for n in (1, 2, 4) if self.sums.extents[-1] % n == 0],
            "prefetch": [False, True],
        }

    @property
    def default(self) -> Settings:
        right, cores = self.sums.factors[1].dtype.itemsize, self.cpu.cores
        are_near, counts, block = self._are_near, self._block_counts, self._best_block
        least = _REUSE // 2 if self.planes > 1 else _REUSE  # a transform is dear to share
        by_rows = are_near or self.rows >= cores * least or self.columns < 4 * cores * self.lanes
        even = [n for n in counts if self._is_even(n)]
        if even and by_rows:
            shared, blocks = "rows", nearest(even, self.rows / block)
        else:
            shared, blocks = "columns", nearest(counts, self.rows / block / 2)
        vectors, parts = math.ceil(self.columns / self.lanes), cores if shared == "columns" else 1

        def cost(tile: Tile) -> float:
            share = math.ceil(math.ceil(vectors / tile.vectors) / parts) * tile.vectors
            spills = right * self.depth * tile.vectors * self.lanes > _FAR_BYTES
            return cycles(tile, self._block_rows(blocks), min(share, vectors)) * (
                1 + 0.02 * tile.vectors * spills
            )

        return {
            "tile": min(self.options["tile"], key=cost),
            "blocks": blocks,
            "shared": shared,
            "unroll": nearest(self.options["unroll"], 2),
            "prefetch": not are_near and self.rows > 1,
        }

    def for_any_size(self, settings: Settings) -> Settings:
        """The blocks keep their height, unless that was only as low as the rows were few."""
        blocks = settings["blocks"]
        # With fewer blocks than cores, it is the panels that were shared.
        is_by_rows = settings["shared"] == "rows" and blocks >= self.cpu.cores
        settings = {**settings, "shared": "rows" if is_by_rows else "columns"}
        usual = most = self._block_rows(blocks)
        if blocks <= (self.cpu.cores if is_by_rows else 1):
            best = int(self._best_block * (1 if is_by_rows else 2))
            most = max(usual, best - best % self.row_group)
        is_one_tile = settings["tile"][0] >= self.rows  # and so too low for any more rows
        return {**settings, "blocks": (usual, most), **({MOST: self.rows} if is_one_tile else {})}

    def write(self, code: Code, settings: Settings) -> None:
        tile, (blocks, rows_of) = Tile(*settings["tile"]), self._blocks(code, settings)
        count = math.ceil(self.columns / tile.vectors / self.lanes)
        is_small = self.sums.iterations < _LEAST_PARALLEL_WORK and not varies([self.rows])
        jobs = (lambda *extents: code.loops(extents)) if is_small else code.jobs

        def write_panel(operand: Any, offset: Expr, first: Expr, rows: Rows, panel: Expr) -> None:
            for width in panels(code, panel, self.columns, tile):
                column = panel * tile.vectors * self.lanes
                self.write_panel(code, settings, operand, offset, first, rows, column, width)

        if settings["shared"] == "rows" and self.prepares(settings):
            with jobs(blocks) as (block,):
                first, rows = rows_of(block)
                operand = self.new_operand(code, rows.most)
                with code.loop(rows.height // self.row_group) as group:
                    row = group * self.row_group
                    self.prepare(code, settings, first + row, operand, row)
                with code.loop(count) as panel:
                    write_panel(operand, index(0), first, rows, panel)
            return
        operand = None
        if self.prepares(settings):
            operand = self.new_operand(code, self.rows)
            with jobs(self.rows // self.row_group) as (group,):
                row = group * self.row_group
                self.prepare(code, settings, row, operand, row)
        parts = min(self.cpu.cores, count) if settings["shared"] == "columns" else 1
        each = math.ceil(count / parts)
        with jobs(parts, blocks, each) as (part, block, step):
            panel, (first, rows) = part * each + step, rows_of(block)
            with code.when(parts * each == count or panel < count):
                write_panel(operand, first, first, rows, panel)

    def _blocks(
        self, code: Code, settings: Settings
    ) -> tuple[Extent, Callable[[Expr], tuple[Expr, Rows]]]:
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

        def rows_of(block: Expr) -> tuple[Expr, Rows]:
            first, end = (
                code.held(x * groups // blocks * self.row_group) for x in (block, block + 1)
            )
            return first, Rows(code.held(end - first), least, usual, most)

        return blocks, rows_of

    @abstractmethod
    def prepares(self, settings: Settings) -> bool: ...

    @abstractmethod
    def prepare(self, code: Code, settings: Settings, row: Expr, operand: Any, place: Expr) -> None:
        """Make a group of rows, and store it at a place in the operand."""

    @abstractmethod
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
        """The results of a block from its `first` row, which is at an `offset` in the operand."""

    def new_operand(self, code: Code, rows: Extent) -> Any:
        """Scratch for so many rows, as `prepare` and `write_panel` take it."""
        length = spaced(self.depth)
        if self.planes > 1 and (varies([rows]) or rows * length % 256 == 0):
            rows += 1 - rows % 2 * varies([rows])  # or the planes would compete in the caches
        return code.scratch((self.planes, rows, length), str(self.sums.factors[0].dtype))

    @property
    def _are_near(self) -> bool:
        """Whether the weights stay in a core's own caches."""
        size = self.sums.factors[1].dtype.itemsize
        return bool(size * self.planes * self.depth * self.columns <= _FAR_BYTES)

    @property
    def _best_block(self) -> float:
        row_bytes = self.sums.factors[0].dtype.itemsize * self.planes * self.depth
        if self._are_near:
            return float(max(_NEAR_BYTES / row_bytes, 24))
        return float(max(_FAR_BYTES / row_bytes, _LEAST_BLOCK))

    def _is_even(self, blocks: int) -> bool:
        return self.cpu.balance(blocks) > 0.97

    def _block_rows(self, blocks: int) -> int:
        return math.ceil(self.rows // self.row_group / blocks) * self.row_group

    @cached_property
    def _block_counts(self) -> list[int]:
        """Each about half as many again as the last, of those that repeat hardly a row."""
        cores, counts = self.cpu.cores, [1]
        for count in range(2, min(self.rows // self.row_group, self.rows // 4) + 1):
            is_even = count < cores or self._is_even(count)
            excess = self._block_rows(count) * count - self.rows
            is_tight = excess <= 0.025 * self.rows and excess < self._block_rows(count)
            if is_even and is_tight and count >= 1.4 * counts[-1]:
                counts.append(count)
        return counts
