"""3x3 convolutions as Winograd's minimal filtering (Lavin and Gray, 2016).

A convolution becomes three kernels: a transform of overlapping tiles of the image, a batched
matmul with the weights that were transformed at compile time, and the transform back, into which
bias and activation fuse. Only the matmul is a task.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np
import tvm
from tvm import relax, te, tirx

from .relax_graph import constant_bytes

#: The annotations by which `winograd_schedule` knows a transform, and the side of its tiles.
TO_TILES, FROM_TILES = "winograd_to_tiles", "winograd_from_tiles"

_WINDOW = 3
_TILE_SIDES = (2, 4)  # larger tiles lose too many digits in float32
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)
_CHANNEL_MULTIPLE = 8  # the transforms run along the channels, in whole vectors
# In multiply-adds: fetching a weight that is in no cache, and transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 10, 20
_LEAST_GAIN = 1.2  # the estimate is rough, and the transformed weights take more room
_MOST_WEIGHT_BYTES = 1 << 30  # well clear of the 2 GB at which a library no longer links
_FUSES_EPILOGUE, _OPAQUE = 4, 8  # values of TVM's OpPatternKind


@dataclass(frozen=True)
class _Tiling:
    """An output of `shape` (NHWC), cut into squares of `side`."""

    shape: tuple[int, ...]
    side: int

    @property
    def span(self) -> int:
        """The side of the input that a tile depends on."""
        return self.side + _WINDOW - 1

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, height, width, _ = self.shape
        return batch, math.ceil(height / self.side), math.ceil(width / self.side)

    @property
    def rows(self) -> int:
        """The matmul's: one for each tile, and spare ones so that register tiles divide them."""
        tiles = math.prod(self.grid)
        heights = (5, 6) if tiles > 32 else (4, 5, 6)
        return min(math.ceil(tiles / height) * height for height in heights)

    def cost(self, channels: int) -> float:
        filters = self.shape[-1]
        product = channels * filters * (self.rows + _WEIGHT_COST)
        return self.span**2 * (product + _TRANSFORM_COST * self.rows * (channels + filters))


def use_winograd(mod: tvm.IRModule) -> tvm.IRModule:
    """Rewrite the channels-last convolutions of ``main`` for which it is expected to pay."""
    rewriter = _Rewriter(mod)
    main = rewriter.visit_expr(mod["main"])
    rewriter.builder_.update_func(mod.get_global_var("main"), main)
    return rewriter.builder_.get()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self._spare_bytes = _MOST_WEIGHT_BYTES - constant_bytes(mod)

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        result = call.ty
        call = self.visit_expr_post_order(call)
        if not call.op.same_as(tvm.ir.Op.get("relax.nn.conv2d")) or not _is_plain(call, result):
            return call
        image, weights = call.args
        if not isinstance(weights, tvm.ir.GenericConst):
            return call
        tiling = _cheapest_tiling(tuple(map(int, result.shape)), int(image.ty.shape[-1]))
        if tiling is None:
            return call
        growth = (
            math.prod(map(int, weights.ty.shape.values[2:])) * (tiling.span**2 - _WINDOW**2) * 4
        )
        if growth > self._spare_bytes:
            return call
        self._spare_bytes -= growth
        top, left = (int(size) for size in call.attrs.padding[:2])
        packed = relax.const(_transformed(weights.value.numpy(), tiling.side))
        tiles = self._call("input", _OPAQUE, partial(_to_tiles, tiling, top, left), image)
        sums = self._call("matmul", _OPAQUE, _product, tiles, packed)
        return self._call("output", _FUSES_EPILOGUE, partial(_from_tiles, tiling), sums)

    def _call(self, name: str, pattern: int, kernel: Callable, *operands: relax.Expr) -> relax.Call:
        return self.builder_.call_te(
            kernel,
            *(self.builder_.emit(x) if isinstance(x, relax.Call) else x for x in operands),
            primfunc_name_hint=f"winograd_{name}",
            primfunc_attrs={"op_pattern": pattern},
        )


def _is_plain(call: relax.Call, result: relax.TensorType) -> bool:
    attrs, types = call.attrs, [argument.ty for argument in call.args]
    return (
        (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == ("NHWC", "HWIO", "NHWC")
        and {int(n) for n in (*attrs.strides, *attrs.dilation, attrs.groups)} == {1}
        and all(str(kind.dtype) == "float32" for kind in (*types, result))
        and all(isinstance(kind.shape, relax.ShapeExpr) for kind in (*types, result))
        and all(isinstance(size, tirx.IntImm) and size.value > 0 for size in result.shape)
        and [int(size) for size in types[1].shape.values[:2]] == [_WINDOW, _WINDOW]
    )


def _cheapest_tiling(shape: tuple[int, ...], channels: int) -> _Tiling | None:
    filters = shape[-1]
    if channels % _CHANNEL_MULTIPLE or filters % _CHANNEL_MULTIPLE:
        return None
    direct = _WINDOW**2 * channels * filters * (math.prod(shape[:-1]) + _WEIGHT_COST)
    best = min((_Tiling(shape, side) for side in _TILE_SIDES), key=lambda t: t.cost(channels))
    return best if _LEAST_GAIN * best.cost(channels) < direct else None


@cache
def _matrices(side: int) -> tuple[np.ndarray, ...]:
    """Those for the output, the input and the weights, each to be applied from the left.

    They evaluate polynomials at `_POINTS` and at infinity, and interpolate them again.
    """
    span = side + _WINDOW - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack(
            [np.vander(_POINTS[: span - 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    image = np.linalg.inv(evaluation(span)).T.round(12)
    # Fractions move to the weights, where they cost nothing at run time.
    scales = np.array([[row[row != 0][-1]] for row in image])
    return evaluation(side).T, (image / scales).round(6), evaluation(_WINDOW) * scales


def _transformed(weights: np.ndarray, side: int) -> np.ndarray:
    matrix = _matrices(side)[2]
    both_sides = np.kron(matrix, matrix).astype(weights.dtype)
    return np.tensordot(both_sides, weights.reshape(_WINDOW**2, *weights.shape[2:]), 1)


def _to_tiles(tiling: _Tiling, top: int, left: int, image: te.Tensor) -> te.Tensor:
    batch, height, width, channels = map(int, image.shape)
    span, matrix, (_, down, across) = tiling.span, _matrices(tiling.side)[1], tiling.grid

    def pixel(tile: tirx.Expr, i: int, j: tirx.Expr, channel: tirx.Expr) -> tirx.Expr:
        # Reading a nearby pixel and dropping it is quicker than a branch.
        y = tile // across % down * tiling.side + i - top
        x = tile % across * tiling.side + j - left
        number = tile // (across * down) % batch
        nearest = image(number, _clamp(y, height), _clamp(x, width), channel)
        is_inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
        return tirx.Select(is_inside, nearest, tirx.const(0, image.dtype))

    half = te.compute(
        (tiling.rows, span, span, channels),
        lambda tile, j, a, c: _row_times(matrix, a, lambda i: pixel(tile, i, j, c)),
        name="half_transformed",
    )
    return te.compute(
        (span * span, tiling.rows, channels),
        lambda e, tile, c: _row_times(matrix, e % span, lambda j: half(tile, j, e // span, c)),
        name="tiles",
        attrs={TO_TILES: span},
    )


def _product(tiles: te.Tensor, weights: te.Tensor) -> te.Tensor:
    channel = te.reduce_axis((0, tiles.shape[-1]), name="channel")
    return te.compute(
        (*tiles.shape[:-1], weights.shape[-1]),
        lambda e, tile, f: te.sum(tiles(e, tile, channel) * weights(e, channel, f), axis=channel),
        name="matmul",
    )


def _from_tiles(tiling: _Tiling, sums: te.Tensor) -> te.Tensor:
    side, span, matrix = tiling.side, tiling.span, _matrices(tiling.side)[0]
    _, down, across = tiling.grid
    half = te.compute(
        (*tiling.grid, span, side, tiling.shape[-1]),
        lambda n, y, x, b, i, f: _row_times(
            matrix, i, lambda a: sums(a * span + b, (n * down + y) * across + x, f)
        ),
        name="half_transformed",
    )
    return te.compute(
        tiling.shape,
        lambda n, y, x, f: _row_times(
            matrix, x % side, lambda b: half(n, y // side, x // side, b, y % side, f)
        ),
        name="image",
        attrs={FROM_TILES: side},
    )


def _row_times(matrix: np.ndarray, row: tirx.Expr, entry: Callable[[int], tirx.Expr]) -> tirx.Expr:
    """A row of `matrix` times a vector. Once its loop is unrolled, only that row's terms remain."""
    vector = [entry(column) for column in range(matrix.shape[1])]
    value, *others = (_weighted_sum(factors, vector) for factors in matrix)
    for number, other in enumerate(others, start=1):
        value = tirx.Select(row == number, other, value)
    return value


def _weighted_sum(factors: np.ndarray, terms: Sequence[tirx.Expr]) -> tirx.Expr:
    products = (term * float(f) for f, term in zip(factors, terms, strict=True) if f)
    return reduce(operator.add, products)


def _clamp(index: tirx.Expr, extent: int) -> tirx.Expr:
    return tirx.max(tirx.min(index, extent - 1), 0)
