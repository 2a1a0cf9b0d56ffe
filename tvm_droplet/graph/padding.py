"""Padding, whose loops follow its input's layout."""

import math
from collections.abc import Sequence

from tvm import relax, te, tirx, topi

from ..shapes.sizes import varies
from .algebra import axes_of
from .patterns import Graph
from .relax_graph import operator_of

#: Relax's names for ONNX's modes.
MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def pad_before_moving(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Between two convolutions, the transpositions around it then cancel."""
    if operator_of(call) != "nn.pad":
        return None
    if not (move := graph.producer(call.args[0], "permute_dims", readers=math.inf)):
        return None
    axes, attrs = axes_of(move), call.attrs
    widths = [
        int(attrs.pad_width[2 * axes.index(axis) + end]) for axis in sorted(axes) for end in (0, 1)
    ]
    inner = relax.op.nn.pad(move.args[0], widths, attrs.pad_mode, attrs.pad_value)
    return relax.op.permute_dims(inner, axes)


def legalized_pad(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM mirrors only once, and so reads outside an axis that is shorter than its padding."""
    attrs, x = call.attrs, call.args[0]
    befores, afters = (list(map(int, attrs.pad_width))[end::2] for end in (0, 1))
    if attrs.pad_mode == "constant":
        return builder.call_te(topi.nn.pad, x, befores, afters, attrs.pad_value)
    amounts = list(zip(befores, afters, strict=True))
    return builder.call_te(
        lambda x: padded(x, None, amounts, attrs.pad_mode), x, primfunc_name_hint="pad"
    )


def padded(
    x: te.Tensor, filler: te.Tensor | None, amounts: Sequence[Sequence[tirx.Expr | int]], mode: str
) -> te.Tensor:
    """`amounts` are added at the start and at the end of each axis."""
    changed = [axis for axis, ends in enumerate(amounts) if varies(ends) or any(map(int, ends))]

    def element(*i: tirx.Var) -> tirx.Expr:
        places = {axis: i[axis] - amounts[axis][0] for axis in changed}
        at = list(i)
        for axis, place in places.items():
            at[axis] = source_of(mode, place, x.shape[axis])
        if filler is None or mode != "constant":
            return x(*at)
        inside = [test for n, place in places.items() for test in (place >= 0, place < x.shape[n])]
        return tirx.if_then_else(tirx.all(*inside), x(*at), filler(*[0] * filler.ndim))

    sizes = zip(x.shape, amounts, strict=True)
    return te.compute([size + a + b for size, (a, b) in sizes], element, name="pad")


def source_of(mode: str, place: tirx.Expr, size: tirx.Expr) -> tirx.Expr:
    """The element that is read for a place, which may be beyond either end of its axis."""
    match mode:
        case "constant":
            return place
        case "replicate":
            return tirx.min(tirx.max(place, 0), size - 1)
        case "circular":
            return place % size
        case "reflect":
            period = tirx.max(2 * (size - 1), 1)
            mirrored = tirx.min(place % period, period - place % period)
            # The limits change no value. Without them, TVM finds no bounds for a fused producer.
            return source_of("replicate", mirrored, size)
    raise ValueError(f"its mode {mode!r} is not supported")
