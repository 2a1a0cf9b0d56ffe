"""Activations and arithmetic."""

import functools

import numpy as np
from tvm import relax
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts


@converts("Sum", "Max", "Min")
def _pairwise(node: Node) -> relax.Expr:
    combine = {"Max": op.maximum, "Min": op.minimum}.get(node.operator, op.add)
    return functools.reduce(combine, node.inputs)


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
            result = limit(result, bound)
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
