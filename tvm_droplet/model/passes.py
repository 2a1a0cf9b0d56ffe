"""The graph passes that tuning and compiling share."""

import re
from collections import Counter

import tvm
from tvm import relax, tirx
from tvm.relax import transform

from tvm_droplet.model.blocks import packable_parameters
from tvm_droplet.model.legalize import vectorisable_rules
from tvm_droplet.model.relax_graph import call_order

_CHANNELS_LAST = {
    "relax.nn.conv2d": ["NHWC", "HWIO"],
    # TVM has loops for this operator in its channels-first form only.
    "relax.nn.conv2d_transpose": ["NCHW", "IOHW"],
}


def front_passes(mod: tvm.IRModule, *, channels_last: bool) -> tvm.IRModule:
    """Lower a Relax module to fused kernels whose constant weights may be repacked."""
    mod = mod.clone()
    # Parameters past this count would be marked as weights, and repacked in every call.
    mod["main"] = mod["main"].without_attr("num_input")
    steps = [
        transform.CanonicalizeBindings(),
        transform.FoldBatchnormToConv2D(),
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        transform.DeadCodeElimination(),
        *([transform.ConvertLayout(_CHANNELS_LAST)] if channels_last else []),
        # A value that several operators read would be transposed once for each.
        transform.EliminateCommonSubexpr(call_only=True),
        transform.CanonicalizeBindings(),
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(vectorisable_rules()),
        transform.FoldConstant(),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        # A reshape on its own becomes a view.
        transform.RewriteDataflowReshape(),
        transform.DeadCodeElimination(),
        transform.AttachAttrLayoutFreeBuffers(),
    ]
    with tvm.target.Target("llvm"):
        for step in steps:
            mod = step(mod)
    return _with_plain_names(_keep_packable_weights(mod))


def kernels(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    return {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}


def _keep_packable_weights(mod: tvm.IRModule) -> tvm.IRModule:
    """Unmark biases and tables: repacking gains them nothing, and slows every trial."""
    for name, func in kernels(mod).items():
        marked = {int(position) for position in func.attrs.get("layout_free_buffers", [])}
        weights = sorted(marked & packable_parameters(func)) if marked else []
        func = func.without_attr("layout_free_buffers")
        mod[name] = func.with_attr("layout_free_buffers", weights) if weights else func
    return mod


def _with_plain_names(mod: tvm.IRModule) -> tvm.IRModule:
    """Turn names like fused_conv2d10_add7_relu41 into conv2d_add_relu_3, counting in call order."""
    seen: Counter[str] = Counter()
    names = {}
    for old in call_order(mod):
        words = [re.sub(r"\d+$", "", word) for word in old.removeprefix("fused_").split("_")]
        stem = "_".join(filter(None, words))
        seen[stem] += 1
        names[old] = f"{stem}_{seen[stem]}"
    return mod.replace_global_vars(names)
