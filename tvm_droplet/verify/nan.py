"""Let a NaN pass the limits of activations, as it does in ONNX Runtime."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx


def keeping_nan(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's ``max(a, b)`` is ``a > b ? a : b``, so with the limit first it keeps a NaN for free.

    This comes after scheduling, so that the kernels which records are stored for stay the same.
    """

    def limit_first(node: Any) -> Any:
        return type(node)(node.b, node.a) if isinstance(node.b, tirx.FloatImm) else node

    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            body = tvm_ffi.structural_map(func.body, ((tirx.Max, tirx.Min), limit_first))
            mod[name] = func.with_body(body)
    return mod
