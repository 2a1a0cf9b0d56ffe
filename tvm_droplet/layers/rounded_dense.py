"""A matmul or a direct convolution in a narrower arithmetic. It still takes and gives floats."""

from tvm import tirx

from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..loops.code import Code, Tensor, index
from ..loops.formulas import Formulas
from ..loops.rounding import ROWS_TOGETHER, Rounded
from ..loops.tiles import Ahead
from ..shapes.sizes import Extent, ceil_div, is_at_most
from .blocked import Panel
from .dense import Dense
from .knob import Knob, Settings, fixed
from .rounded_product import WithRoundedWeights

_SHORT_ROW = 1024  # terms; longer ones would together fill the first cache


class RoundedDense(WithRoundedWeights, Dense):
    """It rounds as it copies a block's rows. A convolution's row is the window of one result."""

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._rounds_input = self.microkernel.left != "float32"

    @property
    def prepared_rows(self) -> Extent:
        is_alone = not self._rounds_input or self.row_group != 1 or self.depth > _SHORT_ROW
        return self.row_group if is_alone or is_at_most(self.rows, 1) else ROWS_TOGETHER

    def make_knobs(self) -> list[Knob]:
        knobs = super().make_knobs()
        return [fixed("copy", False) if knob.name == "copy" else knob for knob in knobs]

    def prepares(self, settings: Settings) -> bool:
        return self._rounds_input or super().prepares(settings)

    def new_operand(self, code: Code, rows: Extent) -> Rounded | Tensor:
        if self._rounds_input:
            together = self.prepared_rows
            return self._product.new_operand(code, ceil_div(rows, together) * together)
        return super().new_operand(code, rows)

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Tensor, place: tirx.Expr
    ) -> None:
        if not self._rounds_input:
            return super().prepare(code, settings, row, operand, place)
        product, together = self._product, int(self.prepared_rows)
        floats = product.new_floats(code, together)
        with code.loop(together // self.row_group) as group:

            def keep(member: tirx.Expr, term: tirx.Expr, value: tirx.Expr) -> None:
                product.keep(code, floats, (group + member, 0, term), value)

            # The last rows may be fewer, and the operand has room for the others.
            self.read_rows(code, settings, tirx.min(row + group, index(self.rows - 1)), keep)
        return product.round(code, floats, operand, place)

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
        if not self._rounds_input:
            floats = self.inputs_of(code, operand, panel, start, tile.rows)
            operand = lambda row, term: floats(row, [term])  # noqa: E731
        corner = index(0), panel.offset + start, panel.column // self.lanes
        return self._product.multiply(code, tile, settings["unroll"], operand, corner, ahead)
