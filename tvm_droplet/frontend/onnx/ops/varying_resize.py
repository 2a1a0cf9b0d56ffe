"""Resize where sizes vary, and so no table can say where each output reads."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from ....shapes.sizes import Varies, expression_of, usual
from .node import Node, constant_of, converts_varying, shape_of
from .resize import nearest
from .varying import sizes_in

_FINEST_SCALE = 1 << 10  # a float32 size times any other rounds in ways that no formula has
#: From an output's index, the scale, and the sizes before and after: its place in the input.
_PLACES: dict[bytes, Callable[..., Any]] = {
    b"half_pixel": lambda i, scale, *_: (i + 0.5) / scale - 0.5,
    b"pytorch_half_pixel": lambda i, scale, _, new: tirx.Select(
        new > 1, (i + 0.5) / scale - 0.5, i
    ),
    b"align_corners": lambda i, _, old, new: i * (old - 1) / tirx.max(new - 1, 1.0),
    b"asymmetric": lambda i, scale, *_: i / scale,
}


@converts_varying("Resize")
def _resize(node: Node) -> relax.Expr:
    x, settings = node.inputs[0], node.attributes
    node.require_defaults(antialias=0, axes=None, keep_aspect_ratio_policy=b"stretch")
    mode, old = settings.get("mode", b"nearest"), shape_of(x)
    placing = settings.get("coordinate_transformation_mode", b"half_pixel")
    rounding = settings.get("nearest_mode", b"round_prefer_floor")
    if mode == b"cubic" or placing not in _PLACES or node.opset < 11:
        raise Varies
    given = constant_of(node.optional(2))
    scales = [Fraction(scale) for scale in ([] if given is None else given.tolist())]
    if any(scale.denominator > _FINEST_SCALE for scale in scales):
        raise Varies
    new = [n * s.numerator // s.denominator for n, s in zip(old, scales, strict=False)]
    new = new or sizes_in(node, 3)
    is_whole = all(b == a * (usual(b) // usual(a)) for a, b in zip(old, new, strict=True))
    rules = (mode, placing, rounding) if mode == b"nearest" else (mode, placing)
    suits_tvm = rules in ((b"nearest", b"asymmetric", b"floor"), (b"linear", b"half_pixel"))
    if mode == b"nearest":  # TVM multiplies by the factor's inverse, which has to be exact
        suits_tvm &= all(
            (usual(b) // usual(a)).bit_count() == 1 for a, b in zip(old, new, strict=True)
        )
    if suits_tvm and is_whole and len(old) == 4 and old[:2] == new[:2]:  # it follows a layout
        method = "linear" if mode == b"linear" else "nearest_neighbor"
        size = relax.ShapeExpr(new[2:])
        return op.image.resize2d(x, size, None, "NCHW", method, placing.decode(), "floor")
    # Where no size changes, ONNX Runtime copies. A scale below 2 may leave a small size as it is.
    may_copy = bool(scales) and all(1 <= scale < 2 for scale in scales)
    growth = expression_of(sum(new) - sum(old) if may_copy else 1)
    for axis in range(len(old)):
        scale = float(scales[axis]) if scales else None
        if old[axis] == new[axis] and scale in (None, 1):
            continue
        rule = _PLACES[placing], partial(nearest, node, maths=tirx) if mode == b"nearest" else None
        x = node.builder.emit_te(_along(axis, scale, *rule), x, expression_of(new[axis]), growth)
    return x


def _along(
    axis: int, scale: float | None, place_of: Callable, rounded: Callable | None
) -> Callable:
    def resize(x: te.Tensor, length: Any, growth: Any) -> te.Tensor:
        old, new = (size.astype("float32") for size in (x.shape[axis], length))

        def element(*i: Any) -> Any:
            def at(place: Any) -> Any:
                inside = tirx.min(tirx.max(place.astype("int64"), 0), x.shape[axis] - 1)
                return x(*i[:axis], inside, *i[axis + 1 :])

            own = i[axis].astype("float32")
            place = tirx.if_then_else(growth > 0, place_of(own, scale or new / old, old, new), own)
            if rounded:
                return at(rounded(place))
            low = tirx.floor(place)
            a, b = (at(low + step).astype("float32") for step in (0.0, 1.0))
            return (a + (b - a) * (place - low)).astype(x.dtype)

        return te.compute([*x.shape[:axis], length, *x.shape[axis + 1 :]], element, name="resize")

    return resize
