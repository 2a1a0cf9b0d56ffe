"""Winograd's convolution with its products in 16-bit integers. The transforms stay in floats."""

from tvm import tirx

from ..cpu.tiles import Tile
from ..loops.code import Code, Tensor
from ..loops.rounding import Rounded
from ..loops.tiles import Ahead
from ..shapes.sizes import Extent
from .knob import Settings
from .rounded_product import WithRoundedWeights
from .winograd import Winograd


class RoundedWinograd(WithRoundedWeights, Winograd):
    """Its error follows the norm of a whole square of pixels, so it looks for no outliers."""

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
