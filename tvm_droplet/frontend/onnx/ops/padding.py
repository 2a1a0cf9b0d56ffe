"""Pad. TVM's takes neither negative amounts, nor a filler that is not constant."""

from tvm import relax, topi

from ....graph.padding import MODES, padded
from ....shapes.sizes import Extent, expression_of, larger, varies
from .node import Node, constant_like, constant_of, converts, shape_of
from .slices import Stretch, part_of

#: For each axis, what is added at its start and at its end. A negative amount is removed.
_Pads = list[tuple[Extent, Extent]]


@converts("Pad")
def _pad(node: Node) -> relax.Expr:
    x, mode = node.data, node.attributes.get("mode", b"constant").decode()
    amounts = node.extents(1, node.attributes.get("pads", ()))
    axes = [int(axis) % x.ty.ndim for axis in node.extents(3, range(x.ty.ndim))]
    ends = zip(amounts[: len(axes)], amounts[len(axes) :], strict=True)
    by_axis = dict(zip(axes, ends, strict=True))
    pads = [by_axis.get(axis, (0, 0)) for axis in range(x.ty.ndim)]
    if (filler := node.optional(2)) is None:
        filler = constant_like(x, node.attributes.get("value", 0))
    if mode != "constant":  # what has been removed is not repeated or mirrored
        x = _cropped(node, x, pads)
        pads = [(larger(before, 0), larger(after, 0)) for before, after in pads]
    elif (value := constant_of(filler)) is not None and not node.is_varying:
        # What is removed at one end may reach into the other's filling.
        added = [[larger(amount, 0) for amount in side] for side in zip(*pads, strict=True)]
        if value.dtype.kind != "f":
            return _cropped(node, node.builder.emit_te(topi.nn.pad, x, *added, value.item()), pads)
        return _cropped(node, _padded(node, x, list(zip(*added, strict=True)), mode, filler), pads)
    return _padded(node, x, pads, mode, filler)


def _cropped(node: Node, x: relax.Expr, pads: _Pads) -> relax.Expr:
    """Without what the negative amounts remove."""
    kept = {}
    for axis, (size, (before, after)) in enumerate(zip(shape_of(x), pads, strict=True)):
        first = larger(-before, 0)
        kept[axis] = Stretch(first, size - first - larger(-after, 0))
    return part_of(node, x, kept)


def _padded(node: Node, x: relax.Expr, pads: _Pads, mode: str, filler: relax.Expr) -> relax.Expr:
    amounts, value = [amount for ends in pads for amount in ends], constant_of(filler)
    if mode not in MODES:
        raise ValueError(f"its mode {mode!r} is not supported")
    if all(amount == 0 for amount in amounts):
        return x
    # Relax's operator can follow a layout. It takes numbers only, and its filler as a double.
    is_exact = mode != "constant" or (value is not None and value.dtype.kind == "f")
    if is_exact and not varies(amounts) and min(amounts) >= 0:
        number = float(value.item()) if value is not None and mode == "constant" else 0.0
        return node.emit(relax.op.nn.pad(x, amounts, MODES[mode], number))
    ends = [list(map(expression_of, own)) for own in pads]
    return node.builder.call_te(padded, x, filler, ends, MODES[mode], primfunc_name_hint="pad")
