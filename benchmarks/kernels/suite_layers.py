"""Layers of real models, each as the kernel that our compiler makes of it without templates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from tvm.tirx import PrimFunc

from benchmarks.common.plain_layers import without_templates
from tvm_droplet.graph.relax_graph import kernels
from tvm_droplet.loops.loop_nest import nests_of

# From `y` to `z`.
NOTHING = "z = Identity(y)"
RELU = "z = Relu(y)"
RESIDUAL = "sum = Add(y, skip)  z = Relu(sum)"
SILU = "gate = Sigmoid(y)  z = Mul(y, gate)"
GELU = "z = Gelu(y)"
# Or the model's last kernel would also restore the layout of the channels.
_POOLED = "out = GlobalMaxPool(z)"


def conv(
    channels: int,
    filters: int,
    size: int,
    window: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    rank: int = 2,
    then: str = RELU,
) -> PrimFunc:
    settings = (
        f"strides={[stride] * rank}, dilations={[dilation] * rank}, group={groups}, "
        f"pads={[dilation * (window // 2)] * 2 * rank}"
    )
    inputs, shortcut = {"x": (1, channels, *[size] * rank)}, ""
    if then == RESIDUAL:
        inputs["other"] = (1, filters, *[size] * rank)
        shortcut = "skip = MaxPool<kernel_shape=[1, 1]>(other)"
    weights = {"w": (filters, channels // groups, *[window] * rank), "b": (filters,)}
    return _kernel(f"{shortcut} y = Conv<{settings}>(x, w, b) {then} {_POOLED}", inputs, weights)


def transposed_conv(channels: int, filters: int, size: int) -> PrimFunc:
    return _kernel(
        "out = ConvTranspose<strides=[2, 2]>(x, w, b)",
        {"x": (1, channels, size, size)},
        {"w": (channels, filters, 2, 2), "b": (filters,)},
    )


def winograd_product(tiles: int, channels: int) -> PrimFunc:
    shapes = {"x": (36, tiles, channels)}, {"w": (36, channels, channels)}
    return _kernel("out = MatMul(x, w)", *shapes)


def linear(rows: int, depth: int, columns: int, then: str = NOTHING) -> PrimFunc:
    return _kernel(
        f"product = MatMul(x, w)  y = Add(product, b)  {then}  out = Identity(z)",
        {"x": (1, rows, depth)},
        {"w": (depth, columns), "b": (columns,)},
    )


def product(heads: int, rows: int, depth: int, columns: int) -> PrimFunc:
    inputs = {"a": (1, heads, rows, depth), "b": (1, heads, depth, columns)}
    return _kernel("out = MatMul(a, b)", inputs, {})


def softmax(rows: int, columns: int) -> PrimFunc:
    return _kernel("out = Softmax(x)", {"x": (rows, columns)}, {})


def layer_norm(rows: int, columns: int) -> PrimFunc:
    weights = {"scale": (columns,), "shift": (columns,)}
    return _kernel("out = LayerNormalization(x, scale, shift)", {"x": (1, rows, columns)}, weights)


def pool(operator: str, channels: int, size: int, window: int, stride: int = 1) -> PrimFunc:
    """Between two convolutions, which give it their layout."""
    pad = window // 2 if window < size else 0
    settings = f"kernel_shape={[window] * 2}, strides={[stride] * 2}, pads={[pad] * 4}"
    return _kernel(
        f"y = Conv(x, first)  z = {operator}<{settings}>(y)  out = Conv(z, last)",
        {"x": (1, 1, size, size)},
        {"first": (channels, 1, 1, 1), "last": (1, channels, 1, 1)},
        named="pool",
    )


def transpose(shape: Sequence[int], order: Sequence[int]) -> PrimFunc:
    return _kernel(f"out = Transpose<perm={list(order)}>(x)", {"x": shape}, {})


def _kernel(
    nodes: str,
    inputs: dict[str, Sequence[int]],
    weights: dict[str, Sequence[int]],
    named: str = "",
) -> PrimFunc:
    """Of the kernels with `named` in their name, the one with the most work."""
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> layer ({declared}) => (float[] out) {{{nodes}}}'
    )
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.normal(0, 0.05, shape).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    mod = without_templates(onnx.shape_inference.infer_shapes(model)).model.mod
    found = [func for name, func in kernels(mod).items() if named in name.name_hint]
    return max(found, key=lambda func: max(nest.iterations for nest in nests_of(func)))
