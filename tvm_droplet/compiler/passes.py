"""The graph passes that tuning and compiling share.

Records are found by a kernel's structure. When a pass changes that, the tiles of the old records
seed the new kernels: see `tuner.carry_over`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..graph import algebra
from ..graph.choices import Choices
from ..graph.constants import align_operands, rearrange_weights
from ..graph.convolutions import (
    CONVOLUTIONS,
    LAYOUTS,
    TRANSPOSED,
    depthwise_line_as_image,
    pool_with_channels_last,
)
from ..graph.instances import Restated, in_the_models_terms, with_carrier, without_carrier
from ..graph.legalize import vectorisable_rules
from ..graph.marks import TAKES_BYTES, has_mark
from ..graph.observed import observed_calls
from ..graph.padding import pad_before_moving
from ..graph.patterns import Graph, rewritten
from ..graph.reductions import long_sum_rules
from ..graph.relax_graph import calls_of, kernels, operator_of, operators_of
from ..graph.roundings import hide_zeros, round_products, unless_observed
from ..graph.scans import scans_for_gpus
from ..graph.tied_weights import share_transposed
from ..graph.transposed import as_ordinary_convolutions
from ..layers.catalogue import gathered, is_layer, with_layers
from ..layers.context import Context, Packings, Rounding
from ..layers.transposition import Transposition
from ..loops.loop_nest import nests_of
from ..runtime.dimensions import Dimension
from ..shapes.ranges import tuned_sizes, values_at
from ..shapes.sizes import vars_of
from .fusion import fuse_operators, fuse_producers, stem_of

_IMAGE_RANK = 4
_CHANNELS_LAST = {
    f"relax.{name}": list(LAYOUTS[rank]) for name, rank in (CONVOLUTIONS | TRANSPOSED).items()
}
# Without our templates, for TVM has loops for the others only with their channels first.
_CHANNELS_LAST_IN_TVM = {
    "relax.nn.conv2d": list(LAYOUTS[2]),
    "relax.nn.conv2d_transpose": ["NCHW", "IOHW"],
}
_LONGEST_NAME = 48
_ARITHMETIC = {
    *("add", "cast", "divide", "maximum", "minimum", "multiply", "negative", "right", "round"),
    *("shift", "subtract", "tir"),
}


class Form(NamedTuple):
    channels_last: bool = False
    templates: bool = False
    winograd: bool = False
    fallback: str = ""  # what a model keeps if this form fails its check
    in_bytes: bool = False  # the activations of products that the file has marked so


def forms_for(mod: tvm.IRModule, target: Target) -> list[Form]:
    """The fastest first. Each later one leaves out something that may have failed the check."""
    has_images = bool(_image_ranks(mod))
    on_cpu, forms = target.kind.name == "llvm", []
    if on_cpu and has_mark(mod, TAKES_BYTES):
        forms.append(Form(has_images, True, False, "its activations in floats; with bytes", True))
    if on_cpu and has_images:
        forms.append(Form(True, True, True, "its slower convolutions; with Winograd's"))
    if on_cpu:
        forms.append(Form(has_images, True, False, "its layers as TVM writes them; with templates"))
    if calls_of(mod, "nn.conv2d"):
        forms.append(Form(True, fallback="its own, slower layout; with channels last"))
    return [*forms, Form()]


def prepared(mod: tvm.IRModule, form: Form, *, is_quantised: bool = False) -> tvm.IRModule:
    """The passes that have no choices, and so are run once."""
    mod = _laid_out(mod, form)
    if form.templates:
        mod = _with_less_work(mod, is_quantised)
    mod = rewritten(mod, hide_zeros)
    if observed := observed_calls(mod, is_quantised=is_quantised):
        mod = rewritten(mod, partial(round_products, observed))
    return mod


def _laid_out(mod: tvm.IRModule, form: Form) -> tvm.IRModule:
    mod = _run(
        mod,
        transform.InlinePrivateFunctions(),
        transform.ConvertToDataflow(min_size=1),
        transform.CanonicalizeBindings(),
        transform.FoldBatchnormToConv2D(),
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
    )
    ranks = _image_ranks(mod)
    mod = rewritten(mod, partial(align_operands, ranks={_IMAGE_RANK, *ranks}))
    if form.channels_last:
        layouts = _CHANNELS_LAST if form.templates else _CHANNELS_LAST_IN_TVM
        mod = _run(mod, transform.ConvertLayout(layouts))
    if form.templates and operators_of(mod).intersection(TRANSPOSED):
        mod = rewritten(mod, as_ordinary_convolutions)
    if form.templates and calls_of(mod, "nn.conv1d"):
        mod = rewritten(rewritten(mod, rearrange_weights), depthwise_line_as_image)
    # A value that several operators read would be transposed once for each.
    mod = _run(mod, transform.EliminateCommonSubexpr(call_only=True))
    return rewritten(mod, rearrange_weights)


def _image_ranks(mod: tvm.IRModule) -> set[int]:
    """Of what its convolutions read."""
    operators = operators_of(mod)
    return {rank + 2 for name, rank in (CONVOLUTIONS | TRANSPOSED).items() if name in operators}


def _with_less_work(mod: tvm.IRModule, is_quantised: bool) -> tvm.IRModule:
    moves = algebra.cancel_moves, algebra.postpone_moves
    mod = rewritten(
        mod, pool_with_channels_last, pad_before_moving, algebra.keep_rows_apart, *moves
    )
    if calls_of(mod, "astype"):
        mod = rewritten(mod, algebra.widen_in_each_reader)
    observed = observed_calls(mod, is_quantised=is_quantised)
    reordering = algebra.fold_scales, algebra.pool_before_convolving
    mod = rewritten(mod, algebra.cancel_moves, *(unless_observed(observed, x) for x in reordering))
    return gathered(mod)


def as_kernels(
    mod: tvm.IRModule,
    target: Target,
    form: Form,
    choices: Choices,
    earlier: Packings,
    dimensions: Sequence[Dimension] = (),
    rounding: Rounding | None = None,
) -> tuple[tvm.IRModule, Packings]:
    """Lower a prepared module to fused kernels, whose weights are packed or may be."""
    packings, cpu = Packings(), Cpu.of(target)
    if cpu is None:
        mod = rewritten(mod, scans_for_gpus)
    elif form.templates:
        points = [values_at(dimensions, sizes) for sizes in tuned_sizes(dimensions)]
        context = Context(
            mod,
            cpu,
            choices,
            earlier,
            points,
            may_transform=form.winograd,
            may_take_bytes=form.in_bytes,
            rounding=rounding,
        )
        mod, packings = with_layers(mod, context), context.packings
    mod = _run(
        mod,
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(vectorisable_rules() | long_sum_rules()),
        transform.FoldConstant(),
        transform.AnnotateTIROpPattern(),
        with_carrier,
        fuse_operators,
        # A reshape on its own becomes a view.
        transform.RewriteDataflowReshape(),
        transform.DeadCodeElimination(),
    )
    if form.templates:
        mod = _run(mod, partial(fuse_producers, choices=choices))
    mod = _run(mod, _label_kernels, without_carrier, share_transposed)
    return _with_transpositions(mod) if form.templates else mod, packings


def _with_transpositions(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in kernels(mod).items():
        if not func.attrs.get("tirx.is_scheduled") and Transposition.suits(func):
            mod[name] = Transposition.marked(func)
    return mod


def _run(mod: tvm.IRModule, *steps: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.IRModule:
    with Target("llvm"):  # constants are folded, and the result is first checked, on this CPU
        for step in steps:
            mod = step(mod)
    return mod


def _label_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Mark the weights that a schedule may repack, and name kernels like conv2d_add_relu_3.

    TVM's own pass also marks biases and tables, whose repacking only slows every trial.
    """
    counts: Counter[str] = Counter()
    known: Restated = {}

    def label(graph: Graph, call: relax.Call) -> relax.Expr | None:
        if operator_of(call) != "call_tir":
            return None
        func, arguments = in_the_models_terms(call, mod[call.args[0]], known)
        constants = [i for i, arg in enumerate(arguments) if isinstance(arg, tvm.ir.GenericConst)]
        constants = [] if is_layer(func) or vars_of(func) else constants
        weights = [i for i in constants if _is_packable(func, func.params[i])]
        func = func.with_attr("layout_free_buffers", weights).without_attr("global_symbol")
        stem = _brief(stem_of(call))
        name = f"{stem}_{counts[stem] + 1}"
        new = graph.builder.add_func(func, name)  # or an equal kernel that it already has
        if new.name_hint == name:
            counts[stem] += 1
        return relax.Call(call.op, [new, relax.Tuple(arguments)], call.attrs, call.ty_args)

    return rewritten(mod, label)


def _brief(stem: str) -> str:
    """A quantised layer's arithmetic would fill a line."""
    words = stem.split("_")
    if len(stem) <= _LONGEST_NAME:
        return stem
    kept = [word for word in dict.fromkeys(words) if word not in _ARITHMETIC]
    if "round" in words:
        kept.append("quantise")
    return "_".join(kept or dict.fromkeys(words))


def _is_packable(func: tirx.PrimFunc, tensor: tirx.Var) -> bool:
    """Whether it is one factor of a product, and read by nothing else."""
    readers = [n for n in nests_of(func) if any(r.source.same_as(tensor) for r in n.block.reads)]
    return len(readers) == 1 and sum(map(tensor.same_as, readers[0].factors)) == 1
