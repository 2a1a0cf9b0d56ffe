"""The graph passes that tuning and compiling share.

Records are found by a kernel's structure. When a pass changes that, the tiles of the old records
seed the new kernels: see `tuner.carry_over`.
"""

import re
from collections import Counter
from functools import partial
from typing import NamedTuple

import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.target import Target

from ..schedules.loop_nest import nests_of
from .constants import align_operands, rearrange_weights
from .legalize import vectorisable_rules
from .relax_graph import calls_of, operator_of, rewrite_calls
from .scans import GPU_FORMS
from .tied_weights import share_transposed
from .winograd import use_winograd

_CHANNELS_LAST = {
    "relax.nn.conv2d": ["NHWC", "HWIO"],
    # TVM has loops for this operator in its channels-first form only.
    "relax.nn.conv2d_transpose": ["NCHW", "IOHW"],
}


class Form(NamedTuple):
    channels_last: bool = False
    winograd: bool = False
    fallback: str = ""  # what a model keeps if this form fails its check


def forms_for(mod: tvm.IRModule, target: Target) -> list[Form]:
    """The fastest first. Winograd's spreads a rounding error over a tile, which may not do."""
    winograd = Form(True, True, "its slower convolutions; with Winograd's")
    channels_last = Form(True, False, "its own, slower layout; with channels last")
    faster = [winograd, channels_last] if target.kind.name == "llvm" else [channels_last]
    return [*faster, Form()] if calls_of(mod, "nn.conv2d") else [Form()]


def graph_passes(mod: tvm.IRModule, target: Target, form: Form) -> tvm.IRModule:
    """Lower a Relax module to fused kernels whose constant weights may be repacked."""
    steps = [
        transform.InlinePrivateFunctions(),
        transform.ConvertToDataflow(min_size=1),
        transform.CanonicalizeBindings(),
        transform.FoldBatchnormToConv2D(),
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        partial(rewrite_calls, rule=align_operands),
        transform.DeadCodeElimination(),
        *([transform.ConvertLayout(_CHANNELS_LAST)] if form.channels_last else []),
        # A value that several operators read would be transposed once for each.
        transform.EliminateCommonSubexpr(call_only=True),
        partial(rewrite_calls, rule=rearrange_weights),
        transform.CanonicalizeBindings(),
        transform.DeadCodeElimination(),
        *([partial(use_winograd, target=target)] if form.winograd else []),
        *([] if target.kind.name == "llvm" else [_scans_for_gpus]),
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(vectorisable_rules()),
        transform.FoldConstant(),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        # A reshape on its own becomes a view.
        transform.RewriteDataflowReshape(),
        transform.DeadCodeElimination(),
        _label_kernels,
        share_transposed,
    ]
    with Target("llvm"):  # constants are folded, and the result is first checked, on this CPU
        for step in steps:
            mod = step(mod)
    return mod


def _scans_for_gpus(mod: tvm.IRModule) -> tvm.IRModule:
    def rule(builder: relax.BlockBuilder, call: relax.Call, _: object) -> relax.Expr:
        form = GPU_FORMS.get(operator_of(call))
        return form(builder, builder.normalize(call)) if form else call

    return rewrite_calls(mod, rule)


def _label_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Mark the weights that a schedule may repack, and name kernels like conv2d_add_relu_3.

    TVM's own pass also marks biases and tables, whose repacking only slows every trial.
    """
    counts: Counter[str] = Counter()

    def label(builder: relax.BlockBuilder, call: relax.Call, _: object) -> relax.Expr:
        if operator_of(call) != "call_tir":
            return call
        func, arguments = mod[call.args[0]], call.args[1].fields
        constants = [i for i, arg in enumerate(arguments) if isinstance(arg, tvm.ir.GenericConst)]
        weights = [i for i in constants if _is_packable(func, func.params[i])]
        func = func.with_attr("layout_free_buffers", weights).without_attr("global_symbol")
        stem = re.sub(r"^fused_|(?<=[a-z])\d+(?=_|$)", "", call.args[0].name_hint)
        name = f"{stem}_{counts[stem] + 1}"
        new = builder.add_func(func, name)  # or an equal kernel that it already has
        counts[stem] += new.name_hint == name
        return relax.Call(call.op, [new, *call.args[1:]], call.attrs, call.ty_args)

    return transform.DeadCodeElimination()(rewrite_calls(mod, label))


def _is_packable(func: tirx.PrimFunc, tensor: tirx.Var) -> bool:
    """Whether it is one factor of a product, and read by nothing else."""
    readers = [n for n in nests_of(func) if any(r.source.same_as(tensor) for r in n.block.reads)]
    return len(readers) == 1 and sum(map(tensor.same_as, readers[0].factors)) == 1
