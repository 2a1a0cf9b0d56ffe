"""All kinds of layer: find them in a graph, and tell which one a kernel has."""

from functools import partial

import tvm
from tvm import tirx
from tvm.s_tir import SBlock

from ..cpu.cpu import ANY_CPU, Cpu
from ..graph.algebra import cancel_casts, cancel_moves, pass_scales
from ..graph.patterns import rewritten
from ..graph.relax_graph import calls_of
from ..loops.formulas import ROLE, Formulas
from ..loops.loop_nest import nodes_of
from .assembly import match_concatenation
from .attention import Attention
from .borders import match_borders
from .byte_unpacking import ByteUnpacking
from .context import Context
from .convolution import Convolution
from .dense import Dense
from .depthwise import Depthwise
from .few_bits import match_lookup
from .grouped import Grouped
from .in_order import match_running_sum, match_scatter
from .layer import Layer
from .narrow_groups import NarrowGroups
from .pooling import Pooling
from .regions import match_regions
from .rounded_attention import RoundedAttention
from .rounded_dense import RoundedDense
from .rounded_winograd import RoundedWinograd
from .transposition import Transposition
from .unpacking import Unpacking
from .winograd import Winograd

#: The first that matches a call gets it, and the first that owns a kernel writes its loops.
LAYERS: tuple[type[Layer], ...] = (
    RoundedAttention,
    RoundedDense,
    RoundedWinograd,
    Attention,
    ByteUnpacking,
    Unpacking,
    Dense,
    Winograd,
    Convolution,
    Depthwise,
    NarrowGroups,
    Grouped,
    Pooling,
    Transposition,
)

_HANDWRITTEN = (
    match_borders,
    match_concatenation,
    match_lookup,
    match_regions,
    match_running_sum,
    match_scatter,
)


def gathered(mod: tvm.IRModule) -> tvm.IRModule:
    """With the layers that span several operators as kernels."""
    for kind in LAYERS:
        if kind.spans and calls_of(mod, kind.spans):
            mod = rewritten(rewritten(mod, kind.gather), cancel_moves)
    return mod


def with_layers(mod: tvm.IRModule, context: Context) -> tvm.IRModule:
    """With all other layers as kernels, and their weights packed."""
    rules = [*(kind.match for kind in LAYERS), *_HANDWRITTEN]
    mod = rewritten(mod, *(partial(rule, context=context) for rule in rules))
    return rewritten(mod, cancel_casts, pass_scales) if calls_of(mod, "astype") else mod


def is_layer(func: tirx.PrimFunc) -> bool:
    roles = {kind.role for kind in LAYERS}
    return any(block.annotations.get(ROLE) in roles for block in nodes_of(func.body, SBlock))


def is_rounded(func: tirx.PrimFunc) -> bool:
    layer = layer_of(func)
    return layer is not None and layer.is_rounded


def layer_of(func: tirx.PrimFunc, cpu: Cpu = ANY_CPU) -> Layer | None:
    """Only its knobs and its loops depend on the CPU."""
    if not is_layer(func):
        return None
    formulas = Formulas(func)
    return next(kind for kind in LAYERS if kind.owns(formulas))(formulas, cpu)
