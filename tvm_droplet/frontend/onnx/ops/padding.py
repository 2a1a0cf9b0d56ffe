"""Pad. TVM's takes neither negative amounts, nor a filler that is not constant."""

from tvm import relax, te, tirx, topi

from ....shapes.sizes import Extent, expression_of, larger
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
        return _cropped(node, node.builder.emit_te(topi.nn.pad, x, *added, value.item()), pads)
    return _padded(node, x, pads, mode, filler)


def _cropped(node: Node, x: relax.Expr, pads: _Pads) -> relax.Expr:
    """Without what the negative amounts remove."""
    kept = {}
    for axis, (size, (before, after)) in enumerate(zip(shape_of(x), pads, strict=True)):
        first = larger(-before, 0)
        kept[axis] = Stretch(first, size - first - larger(-after, 0))
    return part_of(node, x, kept)


def _padded(node: Node, x: relax.Expr, pads: _Pads, mode: str, filler: relax.Expr) -> relax.Expr:
    changed = [axis for axis, ends in enumerate(pads) if ends != (0, 0)]
    if not changed:
        return x

    def pad(data: te.Tensor, fill: te.Tensor, amounts: list[list[tirx.Expr]]) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            places = {axis: i[axis] - amounts[axis][0] for axis in changed}
            at = list(i)
            for axis, place in places.items():
                at[axis] = _source(mode, place, data.shape[axis])
            if mode != "constant":
                return data(*at)
            inside = [x for n, place in places.items() for x in (place >= 0, place < data.shape[n])]
            return tirx.if_then_else(tirx.all(*inside), data(*at), fill(*[0] * fill.ndim))

        sizes = zip(data.shape, amounts, strict=True)
        return te.compute([size + a + b for size, (a, b) in sizes], element, name="pad")

    return node.builder.call_te(pad, x, filler, [list(map(expression_of, ends)) for ends in pads])


def _source(mode: str, place: tirx.Expr, size: tirx.Expr) -> tirx.Expr:
    """The element that is read for a place, which may be beyond either end of its axis."""
    match mode:
        case "constant":
            return place
        case "edge":
            return tirx.min(tirx.max(place, 0), size - 1)
        case "wrap":
            return place % size
        case "reflect":
            period = tirx.max(2 * (size - 1), 1)
            mirrored = tirx.min(place % period, period - place % period)
            # The limits change no value. Without them, TVM finds no bounds for a fused producer.
            return _source("edge", mirrored, size)
    raise ValueError(f"its mode {mode!r} is not supported")
