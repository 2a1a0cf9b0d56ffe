"""Rules that take work out of a graph."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from ..shapes.sizes import varies
from .constants import constant
from .convolutions import CONVOLUTIONS, has_channels_last, is_pointwise
from .origins import name_for
from .patterns import Graph, array_of, sizes_of, whole_numbers
from .relax_graph import operator_of

_DEQUANTISING_STEPS = 4
_LARGEST_MERGED_TERM = 2.0**12  # a larger one may be added, and taken off again, in order to round
_WIDEST_EXPONENT = 40  # of two factors that are merged; beyond it, their order decides an overflow
_ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "erf", "sigmoid", "tanh"),
    *("nn.gelu", "nn.gelu_tanh", "nn.relu", "nn.silu"),
}


def cancel_moves(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Join a transposition or a reshape with the one before, and drop one that changes nothing."""
    name, source = operator_of(call), call.args[0] if call.args else None
    if name == "reshape" and (shape := sizes_of(call)):
        earlier = graph.producer(source, "reshape", readers=np.inf)
        source = earlier.args[0] if earlier else source
        return source if sizes_of(source) == shape else op.reshape(source, shape)
    if name != "permute_dims" or call.ty.ndim < 0:
        return None
    axes = axes_of(call)
    if earlier := graph.producer(source, "permute_dims", readers=np.inf):
        source, axes = earlier.args[0], [axes_of(earlier)[axis] for axis in axes]
    if axes == sorted(axes):
        return source
    shape, before = sizes_of(call), sizes_of(source)
    long = [axis for axis in axes if not before or before[axis] != 1]
    return (
        op.reshape(source, shape)
        if shape and long == sorted(long)
        else op.permute_dims(source, axes)
    )


def postpone_moves(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Do element-wise work before a move, where it fuses with a layer, and moves may cancel."""
    if operator_of(call) not in _ELEMENTWISE or not (shape := sizes_of(call)):
        return None
    moves = [graph.producer(x, "permute_dims", "reshape") for x in call.args]
    move = next((m for m in moves if m and sizes_of(m) == shape), None)
    if move is None or not (before := sizes_of(move.args[0])):
        return None
    is_reshape = operator_of(move) == "reshape"
    if is_reshape and [n for n in before if n != 1] != [n for n in shape if n != 1]:
        return None

    def unmoved(value: relax.Expr) -> relax.Expr | None:
        if (array := array_of(value)) is not None:
            array = np.array(array, ndmin=len(shape))
            if not is_reshape:
                return constant(array.transpose(np.argsort(axes_of(move))))
            long = (n for n, size in zip(array.shape, shape, strict=True) if size != 1)
            return constant(array.reshape([next(long) if size != 1 else 1 for size in before]))
        own = graph.producer(value, operator_of(move), readers=np.inf)
        is_alike = own and sizes_of(own) == shape and sizes_of(own.args[0]) == before
        return (
            own.args[0]
            if own and is_alike and (is_reshape or axes_of(own) == axes_of(move))
            else None
        )

    operands = list(map(unmoved, call.args))
    if any(operand is None for operand in operands):
        return None
    result = graph.builder.emit(relax.Call(call.op, operands, call.attrs), name_for([graph.origin]))
    earlier = postpone_moves(graph, graph.builder.lookup_binding(result))
    result = result if earlier is None else graph.emit(earlier)
    return relax.Call(move.op, [result, *move.args[1:]], move.attrs)


def keep_rows_apart(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Drop the reshapes around a Gemm. Where sizes vary, no kernel is fused across one."""
    if operator_of(call) != "reshape" or not (shape := sizes_of(call)) or not varies(shape):
        return None
    biased = graph.producer(call.args[0], "add")
    bias = array_of(biased.args[1]) if biased else None
    product = graph.producer(biased.args[0] if biased else call.args[0], "matmul")
    if not product or (biased and (bias is None or bias.ndim > 1)):
        return None
    flat = graph.producer(product.args[0], "reshape", readers=np.inf)
    if not flat or product.args[1].ty.ndim != 2 or product.ty.ndim != 2:
        return None
    if sizes_of(flat.args[0]) != [*shape[:-1], *(sizes_of(flat) or ())[1:]]:
        return None
    result = op.matmul(flat.args[0], product.args[1])
    return op.add(result, biased.args[1]) if biased else result


def widen_in_each_reader(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """So that what several layers read is stored as bytes."""

    def own(value: relax.Expr, steps: int) -> relax.Expr | None:
        made = graph.producer(value, "astype", "subtract", "multiply", readers=np.inf)
        if not (made and steps and all(isinstance(x, tvm.ir.GenericConst) for x in made.args[1:])):
            return None
        source = made.args[0]
        if isinstance(source, tvm.ir.GenericConst):
            return None
        if not (operator_of(made) == "astype" and str(source.ty.dtype) in ("int8", "uint8")):
            source = own(source, steps - 1)
        return (
            None
            if source is None
            else graph.emit(relax.Call(made.op, [source, *made.args[1:]], made.attrs))
        )

    copies = [own(operand, _DEQUANTISING_STEPS) for operand in call.args]
    if not operator_of(call) or all(copy is None for copy in copies):
        return None
    operands = [x if copy is None else copy for x, copy in zip(call.args, copies, strict=True)]
    return relax.Call(call.op, operands, call.attrs, call.ty_args)


def cancel_casts(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Floats that are rounded and clipped to a byte's range need not pass through that type."""
    if operator_of(call) != "astype" or (kind := str(call.ty.dtype)) not in ("int16", "float32"):
        return None
    less = graph.producer(call.args[0], "subtract")
    zero = array_of(less.args[1], "int32") if less else np.int32(0)
    wide = graph.producer(less.args[0] if less else call.args[0], "astype")
    narrow = wide and str(wide.ty.dtype) == "int32" and graph.producer(wide.args[0], "astype")
    if zero is None or not narrow or str(narrow.ty.dtype) not in ("int8", "uint8"):
        return None
    value, limits = narrow.args[0], np.iinfo(str(narrow.ty.dtype))
    for name, limit in ("minimum", limits.max), ("maximum", limits.min):
        if not (bound := graph.producer(value, name)) or np.any(array_of(bound.args[1]) != limit):
            return None
        value = bound.args[0]
    shifted = graph.producer(value, "add")
    shift = array_of(shifted.args[1]) if shifted else np.float32(0)
    rounded = shifted.args[0] if shifted else value
    if shift is None or np.any(shift != zero) or not graph.producer(rounded, "round"):
        return None
    low, high = (
        constant(np.asarray(limit - shift, "float32")) for limit in (limits.min, limits.max)
    )
    centred = op.minimum(op.maximum(rounded, low), high)
    return centred if kind == "float32" else op.astype(centred, kind)


def pass_scales(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """A bare constant is compiled in, and would give each layer a kernel of its own."""
    if operator_of(call) != "multiply" or sizes_of(call) != []:
        return None
    operands = [x if (a := array_of(x)) is None else constant(a.reshape(1)) for x in call.args]
    return op.reshape(op.multiply(*operands), []) if any(x.ty.ndim for x in operands) else None


def axes_of(transposition: relax.Call) -> list[int]:
    rank, axes = transposition.args[0].ty.ndim, transposition.attrs.axes
    return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]


def fold_scales(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Move a constant factor or term for each channel into the weights and the bias before it."""
    if not (parts := _with_constant(call)):
        return None
    source, array = parts
    if operator_of(call) != "add":
        with np.errstate(all="ignore"):
            factor = 1 / array if operator_of(call) == "divide" else array
        return _scaled(graph, source, factor) if np.isfinite(factor).all() else None
    earlier = graph.producer(source, "add")
    inner = _with_constant(earlier) if earlier else None
    if inner and _takes_scales(graph, inner[0]) and abs(inner[1]).max() <= _LARGEST_MERGED_TERM:
        return op.add(inner[0], constant(inner[1] + array))
    return None


def pool_before_convolving(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """A mean of pixels commutes with a 1x1 convolution, which then has fewer of them."""
    if operator_of(call) != "nn.avg_pool2d" or any(whole_numbers(call.attrs.padding)):
        return None
    conv = graph.producer(call.args[0], "nn.conv2d")
    if not conv or call.attrs.ceil_mode or not sizes_of(call) or not is_pointwise(conv):
        return None
    pooled = graph.emit(relax.Call(call.op, [conv.args[0]], call.attrs))
    return relax.Call(conv.op, [pooled, conv.args[1]], conv.attrs)


def _with_constant(call: relax.Call) -> tuple[relax.Expr, np.ndarray] | None:
    """The operands of arithmetic with a finite constant that varies along the last axis alone."""
    if operator_of(call) not in ("add", "multiply", "divide") or not (shape := sizes_of(call)):
        return None
    a, b = call.args
    for value, other in [(a, b)] if operator_of(call) == "divide" else [(a, b), (b, a)]:
        array = array_of(other)
        if array is not None and sizes_of(value) == shape and set(array.shape[:-1]) <= {1}:
            return (value, array.reshape(-1)) if np.isfinite(array).all() else None
    return None


def _takes_scales(graph: Graph, value: relax.Expr) -> bool:
    if call := graph.producer(value, "multiply"):
        return _with_constant(call) is not None
    if not (call := graph.producer(value, "matmul", *CONVOLUTIONS)):
        return False
    weights = array_of(call.args[1])
    is_plain = operator_of(call) == "matmul" or has_channels_last(call)
    return is_plain and weights is not None and weights.ndim >= 2


def _scaled(graph: Graph, value: relax.Expr, factor: np.ndarray) -> relax.Expr | None:
    if (call := graph.producer(value, "add")) and (parts := _with_constant(call)):
        inner = _scaled(graph, parts[0], factor)
        return None if inner is None else op.add(inner, constant(parts[1] * factor))
    if call and all(graph.producer(x, "multiply") for x in call.args):  # two dequantised terms
        terms = [_scaled(graph, x, factor) for x in call.args if sizes_of(x) == sizes_of(call)]
        return op.add(*terms) if len(terms) == 2 and all(x is not None for x in terms) else None
    if (call := graph.producer(value, "nn.relu")) and (factor > 0).all():
        inner = _scaled(graph, call.args[0], factor)
        return None if inner is None else op.nn.relu(inner)
    if not _takes_scales(graph, value):
        return None
    call = graph.producer(value, "multiply", "matmul", *CONVOLUTIONS)
    assert call is not None
    source, array = _with_constant(call) or (call.args[0], array_of(call.args[1]))
    assert array is not None
    if operator_of(call) == "multiply" and not (_is_moderate(array) and _is_moderate(factor)):
        return None
    with np.errstate(all="ignore"):
        scaled = array * factor
    is_safe = np.isfinite(scaled).all()
    return relax.Call(call.op, [source, constant(scaled)], call.attrs) if is_safe else None


def _is_moderate(factors: np.ndarray) -> bool:
    return bool(np.abs(np.frexp(factors)[1]).max() <= _WIDEST_EXPONENT)
