"""Which values of a graph must be rounded exactly as the model says.

A floor, a cast to integers, a comparison or an index turns a value's last bit into a whole step,
as in ``int(x * 10 / 100)``. Such an operator *observes* all arithmetic before it, back to a layer
with learned weights: the last bits of that layer's sums depend on their order, and so no model
can count on them.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import tvm
from tvm import relax, tirx

from ..loops.exact_floats import COMPARISONS, is_float_value
from ..loops.loop_nest import nodes_of
from .origins import graphs_of
from .relax_graph import operator_of

_STEPPED = {
    *("ceil", "floor", "round", "sign", "trunc", "floor_divide", "floor_mod", "mod"),
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
    *("isfinite", "isinf", "isnan", "argmax", "argmin", "argsort", "topk", "bucketize"),
    *("image.grid_sample", "vision.roi_align", "vision.roi_pool"),
}
_STEPPED_IN_KERNELS = {
    *("tirx.ceil", "tirx.floor", "tirx.nearbyint", "tirx.round", "tirx.trunc", "tirx.fmod"),
    "tirx.tvm_call_packed",  # a sort
}
_LAYERS = ("matmul", "nn.conv")
#: A quantised value need only be right to one step. The extremes give a dynamic scale.
_QUANTISING = {"round", "min", "max"}
_SAMPLE = 4096  # of a layer's weights, by which to tell whether they were learned
_MOST_HANDMADE_VALUES, _FINEST_HANDMADE_STEP = 16, 2.0**-8


def observed_calls(mod: tvm.IRModule, *, is_quantised: bool = False) -> set[relax.Call]:
    bindings = [b for _, func in graphs_of(mod) for b in nodes_of(func.body, relax.VarBinding)]
    values = {binding.var: binding.value for binding in bindings}
    sources, varying = _sources(mod, values), _depending_on_inputs(mod, values)

    def hides_rounding(value: relax.Expr) -> bool:
        if not isinstance(value, relax.Call):
            return False
        if is_quantised and operator_of(value) in _QUANTISING:
            return True
        return operator_of(value).startswith(_LAYERS) and any(
            _is_learned(operand, varying) for operand in value.args
        )

    waiting = [
        operand
        for name, value in values.items()
        if _is_stepped(value, mod) and not hides_rounding(value)
        for operand in sources[name]
    ]
    observed: set[relax.Var] = set()
    while waiting:
        name = waiting.pop()
        if name in varying and name not in observed and not hides_rounding(values.get(name)):
            observed.add(name)
            waiting += sources[name]
    return {values[name] for name in observed if isinstance(values.get(name), relax.Call)}


def _sources(
    mod: tvm.IRModule, values: dict[relax.Var, relax.Expr]
) -> dict[relax.Var, list[relax.Var]]:
    """What each variable is computed from, also across the calls of a loop's body."""
    sources: dict[relax.Var, list[relax.Var]] = defaultdict(list)
    for name, value in values.items():
        if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.GlobalVar):
            callee = mod[value.op]
            if isinstance(callee, relax.Function):
                sources[name] += nodes_of(callee.body.body, relax.Var)
                for parameter, argument in zip(callee.params, value.args, strict=True):
                    sources[parameter] += nodes_of(argument, relax.Var)
                continue
        sources[name] += nodes_of(value, relax.Var)
    return sources


def _depending_on_inputs(mod: tvm.IRModule, values: dict[relax.Var, relax.Expr]) -> set[relax.Var]:
    varying = {parameter for _, func in graphs_of(mod) for parameter in func.params}
    for name, value in values.items():
        if not varying.isdisjoint(nodes_of(value, relax.Var)):
            varying.add(name)
    return varying


def _is_stepped(value: relax.Expr, mod: tvm.IRModule) -> bool:
    if not isinstance(value, relax.Call):
        return False
    operator = operator_of(value)
    if operator == "call_tir":
        return _has_steps(mod[value.args[0]])
    if operator == "astype":
        return _has_floats(value.args) and not _has_floats([value])
    return operator in _STEPPED and _has_floats(value.args)


def _has_steps(kernel: tirx.PrimFunc) -> bool:
    casts = nodes_of(kernel.body, tirx.Cast)
    called = {getattr(call.op, "name", "") for call in nodes_of(kernel.body, tvm.ir.Call)}
    return (
        any(is_float_value(cast.value) and not is_float_value(cast) for cast in casts)
        or any(is_float_value(node.a) for node in nodes_of(kernel.body, COMPARISONS))
        or not called.isdisjoint(_STEPPED_IN_KERNELS)
    )


def _has_floats(values: Iterable[relax.Expr]) -> bool:
    return any(isinstance(x.ty, relax.TensorType) and "float" in str(x.ty.dtype) for x in values)


def _is_learned(operand: relax.Expr, varying: set[relax.Var]) -> bool:
    """People write filters of a few, short numbers, whose sums may be exact in any order."""
    if not isinstance(operand, tvm.ir.GenericConst):
        return operand not in varying  # weights that are stored in fewer bits
    if str(operand.ty.dtype) not in ("float16", "float32", "float64"):
        return False
    weights = np.from_dlpack(operand.value).reshape(-1)
    sample = weights[:: weights.size // _SAMPLE * 2 + 1].astype(np.float64)
    are_short = not np.any(sample % _FINEST_HANDMADE_STEP)
    return not are_short and len(np.unique(sample)) > _MOST_HANDMADE_VALUES
