"""Questions about the graph of a Relax module."""

import math
from typing import Any

import tvm
from tvm import relax

from ..errors import InputError
from ..runtime.metadata import Signature
from ..runtime.tensors import TensorSpec


def signature_of(mod: tvm.IRModule) -> Signature:
    """The inputs of ``main``, which must be tensors of static shapes."""
    functions = {name.name_hint: func for name, func in mod.functions_items()}
    if not isinstance(functions.get("main"), relax.Function):
        raise InputError("the module has no Relax function named main")
    return Signature("main", "main", tuple(map(_input_spec, mod["main"].params)), ())


def uses_operator(mod: tvm.IRModule, name: str) -> bool:
    operator = tvm.ir.Op.get(name)
    return any(call.op.same_as(operator) for call in _calls(mod))


def call_order(mod: tvm.IRModule) -> list[str]:
    """The names of the kernels, in the order of their first calls."""
    call_tir = tvm.ir.Op.get("relax.call_tir")
    return list(dict.fromkeys(c.args[0].name_hint for c in _calls(mod) if c.op.same_as(call_tir)))


def constant_bytes(mod: tvm.IRModule) -> int:
    types = [node.ty for node in _nodes(mod, tvm.ir.GenericConst)]
    tensors = [kind for kind in types if isinstance(kind, relax.TensorType)]
    return sum(math.prod(map(int, t.shape)) * tvm.DataType(str(t.dtype)).itemsize for t in tensors)


def _calls(mod: tvm.IRModule) -> list[relax.Call]:
    return _nodes(mod, relax.Call)


def _nodes(mod: tvm.IRModule, kind: type) -> list[Any]:
    nodes: list[Any] = []
    for _, func in mod.functions_items():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(
                func, lambda node: nodes.append(node) if isinstance(node, kind) else None
            )
    return nodes


def _input_spec(param: relax.Var) -> TensorSpec:
    kind = param.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        raise InputError(f"the parameter {param.name} of main is not a tensor of known shape")
    for size in kind.shape:
        if not isinstance(size, tvm.tirx.IntImm):
            raise InputError(
                f"the parameter {param.name} has the symbolic dimension {size}; "
                "fix it with relax.transform.BindSymbolicVars"
            )
    return TensorSpec(param.name, tuple(map(int, kind.shape)), str(kind.dtype))
