"""The graph passes that tuning and compiling share."""

import re
from collections import Counter

import tvm
from tvm import relax, tirx
from tvm.relax import transform

from ..schedules.loop_nest import packable_parameters
from .constants import align_operands, rearrange_weights
from .legalize import vectorisable_rules
from .winograd import use_winograd

_CHANNELS_LAST = {
    "relax.nn.conv2d": ["NHWC", "HWIO"],
    # TVM has loops for this operator in its channels-first form only.
    "relax.nn.conv2d_transpose": ["NCHW", "IOHW"],
}


def front_passes(mod: tvm.IRModule, *, channels_last: bool, winograd: bool) -> tvm.IRModule:
    """Lower a Relax module to fused kernels whose constant weights may be repacked."""
    steps = [
        transform.InlinePrivateFunctions(),
        transform.ConvertToDataflow(min_size=1),
        transform.CanonicalizeBindings(),
        transform.FoldBatchnormToConv2D(),
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        align_operands,
        transform.DeadCodeElimination(),
        *([transform.ConvertLayout(_CHANNELS_LAST)] if channels_last else []),
        # A value that several operators read would be transposed once for each.
        transform.EliminateCommonSubexpr(call_only=True),
        rearrange_weights,
        transform.CanonicalizeBindings(),
        transform.DeadCodeElimination(),
        *([use_winograd] if winograd else []),
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(vectorisable_rules()),
        transform.FoldConstant(),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        # A reshape on its own becomes a view.
        transform.RewriteDataflowReshape(),
        transform.DeadCodeElimination(),
    ]
    with tvm.target.Target("llvm"):
        for step in steps:
            mod = step(mod)
    return _KernelLabeller(mod).labelled()


def kernels(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    return {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}


@relax.expr_functor.mutator
class _KernelLabeller(relax.PyExprMutator):
    """Marks the weights that a schedule may repack, and names kernels like conv2d_add_relu_3.

    TVM's own pass also marks biases and tables, whose repacking only slows every trial.
    """

    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self._mod = mod
        self._counts: Counter[str] = Counter()

    def labelled(self) -> tvm.IRModule:
        self.builder_.update_func(
            self._mod.get_global_var("main"), self.visit_expr(self._mod["main"])
        )
        return transform.DeadCodeElimination()(self.builder_.get())

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not call.op.same_as(tvm.ir.Op.get("relax.call_tir")):
            return call
        old, arguments = call.args[0], call.args[1].fields
        func = self._mod[old]
        constants = {i for i, arg in enumerate(arguments) if isinstance(arg, tvm.ir.GenericConst)}
        weights = sorted(constants & packable_parameters(func)) if constants else []
        func = func.with_attr("layout_free_buffers", weights).without_attr("global_symbol")
        stem = re.sub(r"^fused_|(?<=[a-z])\d+(?=_|$)", "", old.name_hint)
        name = f"{stem}_{self._counts[stem] + 1}"
        new = self.builder_.add_func(func, name)  # or an equal kernel that it already has
        self._counts[stem] += new.name_hint == name
        return relax.Call(call.op, [new, *call.args[1:]], call.attrs, call.ty_args)
