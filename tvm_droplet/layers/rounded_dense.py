"""A matmul or a direct convolution in a narrower arithmetic. It still takes and gives floats."""

from tvm import relax, tirx

from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..loops.code import Code, Tensor, index
from ..loops.formulas import Formulas
from ..loops.rounding import Rounded
from ..loops.tiles import Ahead
from ..shapes.sizes import Extent
from .blocked import Panel
from .context import Context
from .dense import Dense
from .knob import Knob, Settings, fixed
from .rounded_product import RoundedProduct
from .rounded_weights import RESTORED


class RoundedDense(Dense):
    """It rounds as it copies a block's rows. A convolution's row is the window of one result."""

    is_rounded = True

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        """The float layers find it: see `Floats.call`."""
        return None

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and RESTORED in formulas.roles

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._product = product = RoundedProduct(formulas, 1, self.depth)
        self.microkernel, self.weights = product.microkernel, product.packed
        self.packed_steps = product.steps
        self._rounds_input = self.microkernel.left != "float32"

    def make_knobs(self) -> list[Knob]:
        knobs = super().make_knobs()
        return [fixed("copy", False) if knob.name == "copy" else knob for knob in knobs]

    def prepares(self, settings: Settings) -> bool:
        return self._rounds_input or super().prepares(settings)

    def new_operand(self, code: Code, rows: Extent) -> Rounded | Tensor:
        if self._rounds_input:
            return self._product.new_operand(code, rows)
        return super().new_operand(code, rows)

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Tensor, place: tirx.Expr
    ) -> None:
        if not self._rounds_input:
            return super().prepare(code, settings, row, operand, place)
        product, count = self._product, int(self.row_group)
        floats = product.new_floats(code, count)

        def keep(member: tirx.Expr, term: tirx.Expr, value: tirx.Expr) -> None:
            code.store(floats, (member, 0, term), product.balanced(value, term))

        self.read_rows(code, settings, row, keep)
        with code.loop(count) as member:
            return product.round(code, floats, member, operand, place + member)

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
