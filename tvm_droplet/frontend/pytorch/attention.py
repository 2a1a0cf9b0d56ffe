"""PyTorch's attention gives zeros for a query that sees no key, and its export does not."""

import math
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ir.Value:
    result = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return result
    largest = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1])
    masked = 0.0 if attn_mask.dtype == ir.DataType.BOOL else -math.inf
    sees_nothing = op.Equal(largest, op.Constant(value_float=masked))
    return op.Where(sees_nothing, op.Constant(value=ir.tensor(0, dtype=query.dtype)), result)


ATTENTION = {torch.ops.aten.scaled_dot_product_attention.default: _attention}
