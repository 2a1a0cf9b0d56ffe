"""Winograd's convolution with its products in 16-bit integers. The transforms stay in floats."""

from tvm import relax, tirx

from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..loops.code import Code, Tensor
from ..loops.formulas import Formulas
from ..loops.rounding import Rounded
from ..loops.tiles import Ahead
from ..shapes.sizes import Extent
from .context import Context
from .knob import Settings
from .rounded_product import RoundedProduct
from .rounded_weights import RESTORED
from .winograd import Winograd


class RoundedWinograd(Winograd):
    """Its error follows the norm of a whole square of pixels, so it looks for no outliers."""

    is_rounded = True

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        """The float layer finds it."""
        return None

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and RESTORED in formulas.roles

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._product = product = RoundedProduct(formulas, self.planes, self.depth)
        self.microkernel, self.weights = product.microkernel, product.packed
        self.packed_steps = product.steps

    def new_operand(self, code: Code, rows: Extent) -> Rounded:
        return self._product.new_operand(code, rows)

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: Rounded, place: tirx.Expr
    ) -> None:
        floats = self._product.new_floats(code, 1)

        def keep(plane: int, channel: tirx.Expr, value: tirx.Expr) -> None:
            self._product.keep(code, floats, (0, plane, channel), value)

        self.transform_square(code, row, keep)
        self._product.round(code, floats, operand, place)

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        operand: Rounded,
        corner: tuple[tirx.Expr, tirx.Expr, tirx.Expr],
        tile: Tile,
        ahead: Ahead | None,
    ) -> Tensor:
        return self._product.multiply(code, tile, settings["unroll"], operand, corner, ahead)
