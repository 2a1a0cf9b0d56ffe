"""Choose the convolutions that run faster as Winograd's, and rewrite them."""

import math
from functools import partial
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..schedules.registers import VectorUnit, vector_unit_of
from .relax_graph import constant_bytes, operator_of, rewrite_calls
from .winograd_kernels import WINDOW, Tiling, from_tiles, product, to_tiles, transformed_weights

_TILE_SIDES = (2, 4)  # larger tiles lose too many digits in float32
_CHANNEL_MULTIPLE = 8  # the transforms run along the channels, in whole vectors
# In multiply-adds: fetching a weight that is in no cache, and transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 10, 20
_LEAST_GAIN = 1.2  # the estimate is rough, and the transformed weights take more room
_MOST_WEIGHT_BYTES = 1 << 30  # well clear of the 2 GB at which a library no longer links
_FUSES_EPILOGUE, _OPAQUE = 4, 8  # values of TVM's OpPatternKind


def use_winograd(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Rewrite the channels-last convolutions of ``main`` for which it is expected to pay."""
    unit, spare_bytes = vector_unit_of(target), _MOST_WEIGHT_BYTES - constant_bytes(mod)

    def rewrite(builder: relax.BlockBuilder, call: relax.Call, result: Any) -> relax.Expr:
        nonlocal spare_bytes
        if unit is None or operator_of(call) != "nn.conv2d" or not _is_plain(call, result):
            return call
        image, weights = call.args
        tiling = _cheapest_tiling(tuple(map(int, result.shape)), int(image.ty.shape[-1]), unit)
        if tiling is None or not isinstance(weights, tvm.ir.GenericConst):
            return call
        array = weights.value.numpy()
        growth = array.nbytes * (tiling.span**2 - WINDOW**2) // WINDOW**2
        if growth > spare_bytes:
            return call
        spare_bytes -= growth
        top, left = (int(size) for size in call.attrs.padding[:2])
        packed = relax.const(transformed_weights(array, tiling.side))
        tiles = builder.emit_te(partial(to_tiles, tiling, top, left), image, **_named("input"))
        sums = builder.emit_te(product, tiles, packed, **_named("matmul"))
        back = partial(from_tiles, tiling)
        return builder.call_te(back, sums, **_named("output", _FUSES_EPILOGUE))

    return rewrite_calls(mod, rewrite)


def _named(name: str, pattern: int = _OPAQUE) -> dict[str, Any]:
    return {"primfunc_name_hint": f"winograd_{name}", "primfunc_attrs": {"op_pattern": pattern}}


def _is_plain(call: relax.Call, result: relax.TensorType) -> bool:
    attrs, types = call.attrs, [argument.ty for argument in call.args]
    return (
        (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == ("NHWC", "HWIO", "NHWC")
        and {int(n) for n in (*attrs.strides, *attrs.dilation, attrs.groups)} == {1}
        and all(str(kind.dtype) == "float32" for kind in (*types, result))
        and all(isinstance(kind.shape, relax.ShapeExpr) for kind in (*types, result))
        and all(isinstance(size, tirx.IntImm) and size.value > 0 for size in result.shape)
        and [int(size) for size in types[1].shape.values[:2]] == [WINDOW, WINDOW]
    )


def _cheapest_tiling(shape: tuple[int, ...], channels: int, unit: VectorUnit) -> Tiling | None:
    filters = shape[-1]
    if channels % _CHANNEL_MULTIPLE or filters % _CHANNEL_MULTIPLE:
        return None
    direct = WINDOW**2 * channels * filters * (math.prod(shape[:-1]) + _WEIGHT_COST)
    tilings = [Tiling(shape, side, unit.tile_heights) for side in _TILE_SIDES]
    best = min(tilings, key=lambda tiling: _cost(tiling, channels))
    return best if _LEAST_GAIN * _cost(best, channels) < direct else None


def _cost(tiling: Tiling, channels: int) -> float:
    filters = tiling.shape[-1]
    matmul = channels * filters * (tiling.rows + _WEIGHT_COST)
    return tiling.span**2 * (matmul + _TRANSFORM_COST * tiling.rows * (channels + filters))
