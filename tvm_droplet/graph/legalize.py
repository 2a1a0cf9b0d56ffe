"""Loop forms of the operators whose stock forms do not vectorise, or pad with a wrong value."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi

from ..shapes.sizes import is_ranged
from .padding import legalized_pad

_Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]
_LOGIC = {
    "logical_and": topi.bitwise_and,
    "logical_or": topi.bitwise_or,
    "logical_xor": topi.bitwise_xor,
    "equal": topi.equal,
    "not_equal": topi.not_equal,
}


def vectorisable_rules() -> dict[str, _Rule]:
    """Rules for ``LegalizeOps``. Polynomials stand in for calls of the C library, in float32."""
    forms = {"tanh": topi.fast_tanh}
    forms |= {"nn.gelu": gelu, "nn.gelu_tanh": gelu_tanh, "nn.softmax": softmax}
    rules: dict[str, _Rule] = {
        f"relax.{name}": partial(_for_float32, form) for name, form in forms.items()
    }
    rules |= {f"relax.{name}": partial(_on_bytes, form) for name, form in _LOGIC.items()}
    rules |= {f"relax.nn.max_pool{rank}d": _max_pool for rank in (1, 2, 3)}
    return {
        **rules,
        "relax.concat": _concat,
        "relax.reshape": _reshape,
        "relax.nn.pad": legalized_pad,
    }


def _for_float32(form: Callable, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if str(call.args[0].ty.dtype) != "float32":
        return call.op.get_attr("FLegalize")(builder, call)
    return builder.call_te(form, call.args[0], *([call.attrs.axis] if form is softmax else []))


def _on_bytes(form: Callable, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM makes invalid LLVM of vectors of truth values that it compares, or holds in scratch."""
    if not all(isinstance(x.ty, relax.TensorType) and str(x.ty.dtype) == "bool" for x in call.args):
        return call.op.get_attr("FLegalize")(builder, call)

    def logic(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return topi.cast(form(topi.cast(a, "int8"), topi.cast(b, "int8")), "bool")

    return builder.call_te(logic, *call.args)


def _max_pool(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM pads with the lowest finite number, which would win over a window of -inf."""
    stock, dtype = call.op.get_attr("FLegalize")(builder, call), str(call.ty.dtype)
    if "float" not in dtype or stock.same_as(call):
        return stock

    def padding(choice: tvm.ir.Call) -> tirx.Expr:
        if getattr(choice.op, "name", "").endswith("if_then_else"):
            return tirx.if_then_else(*choice.args[:2], tirx.const(-math.inf, dtype))
        return choice

    name = stock.args[0]
    func = builder.get()[name]
    builder.update_func(
        name, func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, padding)))
    )
    return stock


def _reshape(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Where sizes vary it stays a view, for its loops would divide by them at every element."""
    is_view = isinstance(call.ty.shape, relax.ShapeExpr) and any(map(is_ranged, call.ty.shape))
    return call if is_view else call.op.get_attr("FLegalize")(builder, call)


def _concat(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    parts, axis = call.args[0], call.attrs.axis
    if isinstance(parts, relax.Tuple) and axis is not None:
        sizes = [part.ty.shape[int(axis)] for part in parts.fields]
        if all(isinstance(size, tirx.IntImm) and size.value > 0 for size in sizes):
            return builder.call_te(concat, list(parts.fields), int(axis) % call.ty.ndim)
    return call.op.get_attr("FLegalize")(builder, call)


def concat(parts: list[te.Tensor], axis: int) -> te.Tensor:
    """Choose the part by groups of elements, so that all lanes of a vector choose alike."""
    sizes = [int(part.shape[axis]) for part in parts]
    group = math.gcd(*sizes)
    starts = [0, *itertools.accumulate(sizes)]

    def element(*i: tirx.Var) -> tirx.Expr:
        def read(number: int) -> tirx.Expr:
            return parts[number](*i[:axis], i[axis] - starts[number], *i[axis + 1 :])

        value = read(len(parts) - 1)
        for number in reversed(range(len(parts) - 1)):
            inside = i[axis] // group < starts[number + 1] // group
            value = tirx.if_then_else(inside, read(number), value)
        return value

    shape = list(parts[0].shape)
    shape[axis] = tirx.const(starts[-1], "int64")
    return te.compute(shape, element, name="concat")


def softmax(x: te.Tensor, axis: int) -> te.Tensor:
    return topi.nn.fast_softmax(x, axis)


def gelu(x: te.Tensor) -> te.Tensor:
    def element(*i: tirx.Var) -> tirx.Expr:
        return 0.5 * x(*i) * (1.0 + te.erf(x(*i) * math.sqrt(0.5)))

    return te.compute(x.shape, element, name="gelu")


def gelu_tanh(x: te.Tensor) -> te.Tensor:
    cubic = te.compute(
        x.shape,
        lambda *i: math.sqrt(2 / math.pi) * x(*i) * (1.0 + 0.044715 * x(*i) * x(*i)),
        name="cubic",
    )
    tanh = topi.fast_tanh(cubic)
    return te.compute(x.shape, lambda *i: 0.5 * x(*i) * (1.0 + tanh(*i)), name="gelu")
