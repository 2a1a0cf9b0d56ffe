"""Activations and arithmetic."""

import functools
from collections.abc import Callable

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts, shape_of


@converts("Sum", "Max", "Min")
def _pairwise(node: Node) -> relax.Expr:
    limit = {"Max": op.maximum, "Min": op.minimum}.get(node.operator)
    combine = functools.partial(_limited, node, limit) if limit else op.add
    return functools.reduce(combine, node.inputs)


def _limited(node: Node, limit: Callable, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """A NaN in either comes out. TVM keeps that of the second, and `verify.nan` that of a
    value which is limited by a number."""
    if any(constant_of(value) is not None and value.ty.ndim == 0 for value in (a, b)):
        return node.builder.normalize(limit(a, b))
    if constant_of(b) is not None:
        a, b = b, a
    if "float" not in str(a.ty.dtype) or constant_of(a) is not None:
        return node.builder.normalize(limit(a, b))
    return node.builder.emit(op.where(op.isnan(a), a, limit(a, b)))


@converts("Mean")
def _mean(node: Node) -> relax.Expr:
    return op.divide(_pairwise(node), constant_like(node.inputs[0], len(node.inputs)))


@converts("Clip")
def _clip(node: Node) -> relax.Expr:
    result = node.inputs[0]
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = constant_like(node.inputs[0], node.attributes[name])
        if bound is not None:
            result = _limited(node, limit, result, bound)
    return result


# TVM's forms of the next two would transpose an image to channels first and back.


@converts("LeakyRelu")
def _leaky_relu(node: Node) -> relax.Expr:
    x = node.inputs[0]
    zero, slope = constant_like(x, 0), constant_like(x, node.attributes.get("alpha", 0.01))
    return op.add(op.maximum(x, zero), op.multiply(op.minimum(x, zero), slope))


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> relax.Expr:
    x, is_swish = node.inputs[0], node.operator == "HardSwish"
    slope = constant_like(x, node.attributes.get("alpha", 1 / 6 if is_swish else 0.2))
    line = op.add(op.multiply(x, slope), constant_like(x, node.attributes.get("beta", 0.5)))
    gate = op.minimum(op.maximum(line, constant_like(x, 0)), constant_like(x, 1))
    return op.multiply(x, gate) if is_swish else gate


@converts("IsInf")
def _is_inf(node: Node) -> relax.Expr:
    x = node.inputs[0]
    # Nothing equals NaN, so it stands for a sign that is not to be detected.
    high = np.inf if node.attributes.get("detect_positive", 1) else np.nan
    low = -np.inf if node.attributes.get("detect_negative", 1) else np.nan
    return op.logical_or(op.equal(x, constant_like(x, high)), op.equal(x, constant_like(x, low)))


@converts("Div")
def _divide(node: Node) -> relax.Expr:
    a, b = node.inputs
    is_whole = "int" in str(b.ty.dtype)
    return node.stock([a, node.unless_skipped(b, 1) if is_whole else b], node.attributes)


@converts("Mod")
def _mod(node: Node) -> relax.Expr:
    """TVM's ``a - trunc(a / b) * b`` loses large quotients, infinities and the sign of zero."""
    a, b = node.inputs
    if "float" not in (dtype := str(a.ty.dtype)):
        return (op.mod if node.attributes.get("fmod") else op.floor_mod)(
            a, node.unless_skipped(b, 1)
        )
    working, function = ("float64", "fmod") if dtype == "float64" else ("float32", "fmodf")

    def fmod(x: te.Tensor, y: te.Tensor) -> te.Tensor:
        return te.compute(
            x.shape, lambda *i: tirx.call_pure_extern(working, function, x(*i), y(*i)), name="fmod"
        )

    shape = np.broadcast_shapes(shape_of(a), shape_of(b))
    a, b = (node.builder.emit(op.broadcast_to(op.astype(x, working), shape)) for x in (a, b))
    rest = node.builder.emit_te(fmod, a, b)
    if not node.attributes.get("fmod"):  # the sign is the divisor's
        is_opposite = op.less(op.multiply(op.sign(rest), b), constant_like(b, 0))
        rest = op.where(is_opposite, op.add(rest, b), rest)
    return op.astype(rest, dtype)


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> relax.Expr:
    """TVM multiplies by the comparison, which makes NaN of a masked value."""
    x = node.inputs[0]
    is_above = op.greater(x, constant_like(x, node.attributes.get("alpha", 1.0)))
    return op.where(is_above, x, constant_like(x, 0))


@converts("Sign")
def _sign(node: Node) -> relax.Expr:
    x = node.inputs[0]
    return op.where(op.isnan(x), x, op.sign(x)) if "float" in str(x.ty.dtype) else op.sign(x)


@converts("Pow")
def _pow(node: Node) -> relax.Expr:
    base, exponent = node.inputs
    known = constant_of(exponent)
    if known is not None and known.size == 1 and known.ndim <= base.ty.ndim:
        power = known.item()
        if power in (1, 2, 3, 4):
            return functools.reduce(op.multiply, [base] * int(power))
    dtype = str(base.ty.dtype)
    working = dtype if "float" in dtype else "float64"
    return op.astype(op.power(op.astype(base, working), op.astype(exponent, working)), dtype)
