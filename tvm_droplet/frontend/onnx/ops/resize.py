"""Resize, one axis after another.

At fixed sizes, tables say where each output reads and with what weight. Where sizes vary there can
be no tables, so the kernel computes the places, for the modes whose formulas are simple.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....shapes.sizes import Extent, Size, Varies, expression_of, usual
from ..fractions import computed
from .node import Node, along, constant, constant_like, constant_of, converts, shape_of

_Places = TypeVar("_Places", np.ndarray, tirx.Expr)
#: From an output's index, the scale, and the sizes before and after: its place in the input.
_PLACES: dict[bytes, Callable[..., tirx.Expr]] = {
    b"half_pixel": lambda i, scale, *_: (i + 0.5) / scale - 0.5,
    b"pytorch_half_pixel": lambda i, scale, _, new: tirx.Select(
        new > 1, (i + 0.5) / scale - 0.5, i
    ),
    b"align_corners": lambda i, _, old, new: i * (old - 1) / tirx.max(new - 1, 1.0),
    b"asymmetric": lambda i, scale, *_: i / scale,
}
_MOST_UNROLLED_TAPS = 4
_TIE = 1e-6  # ONNX Runtime takes a place this near the middle of two inputs for a tie


def _nearest(node: Node, place: _Places, maths: ModuleType = np) -> _Places:
    """The input that is read for a place. `maths` has ``floor`` and ``ceil`` for its type.

    Places are float32, and computed by ONNX Runtime's steps. Exact fractions would read other
    inputs than it does at up to 7% of all sizes, where its rounding moves a place off a tie.
    """
    mode = node.attributes.get("nearest_mode", b"round_prefer_floor")
    if mode == b"ceil":
        return maths.ceil(place)
    below = maths.floor(place)
    if mode == b"floor":
        return below
    past_middle = place - below - 0.5
    goes_up = past_middle >= -_TIE if mode == b"round_prefer_ceil" else past_middle > _TIE
    return below + goes_up.astype("float32")


@converts("Resize")
def _resize(node: Node) -> relax.Expr:
    if node.is_varying:
        return _by_formulas(node)
    if node.opset < 11:
        return node.stock(node.inputs, node.attributes)
    return _by_tables(node)


def _by_tables(node: Node) -> relax.Expr:
    x, rank = node.inputs[0], node.inputs[0].ty.ndim
    axes = [axis % rank for axis in node.attributes.get("axes", range(rank))]
    before = np.array(shape_of(x))[axes]
    after, scales = _sizes(node, before)
    changed = [i for i in range(len(axes)) if scales[i] != 1 or after[i] != before[i]]
    if (after == before).all():  # ONNX Runtime then copies, whatever the scales
        return x
    if _suits_tvm(
        node, [axes[i] for i in changed], before[changed], after[changed], scales[changed]
    ):
        shape = np.array(shape_of(x))
        shape[axes] = after
        return node.stock([x, None, None, constant(shape, "int64")], node.attributes)
    dtype, outside = str(x.ty.dtype), []
    is_nearest = _mode(node) == b"nearest"
    x = x if is_nearest or "float" in dtype else node.emit(op.astype(x, "float32"))
    for i in changed:
        places = _places(node, before[i], after[i], scales[i], i)
        if is_nearest:
            x = node.emit(_taken(x, _nearest(node, places), axes[i]))
        else:
            x = node.emit(_filtered(x, axes[i], *_taps(node, places, before[i], scales[i])))
        outside.append(((places < 0) | (places > before[i] - 1)).reshape(along(axes[i], rank)))
    if _transformation(node) == b"tf_crop_and_resize" and outside:
        filler = constant_like(x, node.attributes.get("extrapolation_value", 0))
        x = op.where(constant(functools.reduce(np.logical_or, outside), "bool"), filler, x)
    if "float" in dtype or is_nearest:
        return x
    return op.astype(op.clip(x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)), dtype)


def _mode(node: Node) -> bytes:
    return node.attributes.get("mode", b"nearest")


def _transformation(node: Node) -> bytes:
    return node.attributes.get("coordinate_transformation_mode", b"half_pixel")


def _sizes(node: Node, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The new sizes and the scales. The rounding of float32 decides ties, as in ONNX Runtime."""
    old = before.astype("float32")
    if scales := node.setting(2):
        return (np.float32(scales) * old).astype("int64"), np.array(scales, "float32")
    after = np.array(node.setting(3))
    ratios = after.astype("float32") / old
    policy = node.attributes.get("keep_aspect_ratio_policy", b"stretch")
    if policy == b"stretch":
        return after, ratios
    ratios[:] = ratios.min() if policy == b"not_larger" else ratios.max()
    return np.floor(ratios * old + 0.5).astype("int64"), ratios


def _suits_tvm(
    node: Node, axes: list[int], before: np.ndarray, after: np.ndarray, scales: np.ndarray
) -> bool:
    """Its operator follows an image's layout, and is right for the usual kinds of enlarging."""
    x, settings, transformation = node.inputs[0], node.attributes, _transformation(node)
    if x.ty.ndim != 4 or "float" not in str(x.ty.dtype) or not set(axes) <= {2, 3}:
        return False
    if settings.get("antialias") or (after <= before).any() or (scales * before != after).any():
        return False
    if settings.get("mode") == b"linear":
        return transformation in (
            b"half_pixel",
            b"pytorch_half_pixel",
            b"align_corners",
            b"asymmetric",
        )
    rules = settings.get("mode", b"nearest"), transformation, settings.get("nearest_mode")
    return rules == (b"nearest", b"asymmetric", b"floor") and not (after % before).any()


def _places(node: Node, before: int, after: int, scale: np.float32, position: int) -> np.ndarray:
    """Of the outputs, on the input's axis."""
    steps, last = np.arange(after, dtype="float32"), np.float32(before - 1)
    centred, gaps = (steps + 0.5) / scale - 0.5, np.float32(max(after - 1, 1))
    if _transformation(node) == b"tf_crop_and_resize":
        start, end = np.reshape(np.array(node.setting(1), "float32"), (2, -1))[:, position]
        if after == 1:
            return np.array([0.5 * (start + end) * last])
        return start * last + steps * (end - start) * last / gaps
    if _transformation(node) == b"half_pixel_symmetric":  # its last steps are in float64
        old, new = np.float32(before), np.float32(after)
        offset = old / np.float32(2) * (np.float32(1) - new / (scale * old))
        return (float(offset) + (np.arange(after) + 0.5) / float(scale) - 0.5).astype("float32")
    return {
        b"half_pixel": centred,
        b"pytorch_half_pixel": centred if after > 1 else steps,
        b"tf_half_pixel_for_nn": (steps + 0.5) / scale,
        b"align_corners": steps * last / gaps,
        b"asymmetric": steps / scale,
    }[_transformation(node)]


def _taps(
    node: Node, places: np.ndarray, length: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each output, the inputs that it reads and their weights."""
    is_cubic = node.attributes["mode"] == b"cubic"
    narrowing = min(float(scale), 1) if node.attributes.get("antialias") else 1
    reach = int(np.ceil((2 if is_cubic else 1) / narrowing))
    reads = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(reads - places[:, None]) * narrowing
    weights = np.maximum(1 - d, 0)
    if is_cubic:  # Keys' kernel
        a = node.attributes.get("cubic_coeff_a", -0.75)
        near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
        weights = np.select([d <= 1, d < 2], [near, far])
    if node.attributes.get("exclude_outside"):
        weights *= (reads >= 0) & (reads < length)
    totals = weights.sum(1, keepdims=True)
    return reads, weights / np.where(totals == 0, 1, totals)


def _filtered(x: relax.Expr, axis: int, reads: np.ndarray, weights: np.ndarray) -> relax.Expr:
    trailing = [1] * (x.ty.ndim - axis - 1)
    if reads.shape[1] > _MOST_UNROLLED_TAPS:
        factors = constant_like(x, weights.reshape(*weights.shape, *trailing))
        return op.sum(op.multiply(_taken(x, reads, axis), factors), axis + 1)
    terms = [
        op.multiply(_taken(x, read, axis), constant_like(x, weight.reshape(-1, *trailing)))
        for read, weight in zip(reads.T, weights.T, strict=True)
    ]
    return functools.reduce(op.add, terms)


def _taken(x: relax.Expr, reads: np.ndarray, axis: int) -> relax.Expr:
    """Beyond an edge, the value at the edge."""
    return op.take(x, constant(reads, "int64"), axis, mode="clip")


def _by_formulas(node: Node) -> relax.Expr:
    node.require_defaults(antialias=0, axes=None, keep_aspect_ratio_policy=b"stretch")
    if _mode(node) == b"cubic" or _transformation(node) not in _PLACES or node.opset < 11:
        raise Varies
    x, given = node.data, constant_of(node.optional(2))
    scales, old = [] if given is None else given.tolist(), shape_of(x)
    new = list(map(_scaled, old, scales)) if scales else node.extents(3)
    if _suits_tvm_at_all_sizes(node, old, new):
        method = "linear" if _mode(node) == b"linear" else "nearest_neighbor"
        size, transformation = relax.ShapeExpr(new[2:]), _transformation(node).decode()
        return op.image.resize2d(x, size, None, "NCHW", method, transformation, "floor")
    # Where no size changes, ONNX Runtime copies. A scale below 2 may leave a small size as it is.
    may_copy = bool(scales) and all(1 <= scale < 2 for scale in scales)
    growth = expression_of(sum(new) - sum(old) if may_copy else 1)
    for axis in range(len(old)):
        scale = float(scales[axis]) if scales else None
        if old[axis] != new[axis] or scale not in (None, 1):
            x = node.builder.emit_te(_along(node, axis, scale), x, expression_of(new[axis]), growth)
    return x


def _scaled(size: Extent, scale: float) -> Extent:
    if scale.is_integer():
        return size * int(scale)
    scaled = computed(lambda a, b: np.floor(a * b), "float32", size, scale)
    if not isinstance(scaled, int | Size):
        raise Varies
    return scaled


def _suits_tvm_at_all_sizes(node: Node, old: list[Extent], new: list[Extent]) -> bool:
    """As `_suits_tvm`, for an image that grows by whole factors."""
    factors = [usual(b) // usual(a) for a, b in zip(old, new, strict=True)]
    is_whole = all(b == a * factor for a, b, factor in zip(old, new, factors, strict=True))
    if not is_whole or len(old) != 4 or old[:2] != new[:2]:
        return False
    if _mode(node) == b"linear":
        return _transformation(node) == b"half_pixel"
    # TVM multiplies by the factor's inverse, which is exact only for a power of two.
    is_exact = all(factor.bit_count() == 1 for factor in factors)
    rules = _transformation(node), node.attributes.get("nearest_mode")
    return is_exact and rules == (b"asymmetric", b"floor")


def _along(node: Node, axis: int, scale: float | None) -> Callable[..., te.Tensor]:
    """The kernel for one axis. It copies unless its `growth` is positive."""
    place_of = _PLACES[_transformation(node)]

    def resize(x: te.Tensor, length: tirx.Expr, growth: tirx.Expr) -> te.Tensor:
        old, new = (size.astype("float32") for size in (x.shape[axis], length))

        def element(*i: tirx.Expr) -> tirx.Expr:
            def at(place: tirx.Expr) -> tirx.Expr:
                inside = tirx.min(tirx.max(place.astype("int64"), 0), x.shape[axis] - 1)
                return x(*i[:axis], inside, *i[axis + 1 :])

            own = i[axis].astype("float32")
            place = tirx.if_then_else(growth > 0, place_of(own, scale or new / old, old, new), own)
            if _mode(node) == b"nearest":
                return at(_nearest(node, place, tirx))
            low = tirx.floor(place)
            a, b = (at(low + step).astype("float32") for step in (0.0, 1.0))
            return (a + (b - a) * (place - low)).astype(x.dtype)

        return te.compute([*x.shape[:axis], length, *x.shape[axis + 1 :]], element, name="resize")

    return resize
