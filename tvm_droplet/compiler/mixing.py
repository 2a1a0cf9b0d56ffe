"""A lowered model with another arithmetic in each of its layers.

A layer takes and gives the same floats in any arithmetic. So the model is lowered once in each, and
any mixture is put together from those kernels. A layer is named by the node that its kernel ends
with.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..cpu.arithmetics import Arithmetic
from ..cpu.cpu import Cpu
from ..experience.mixtures import Mixture
from ..graph.choices import Choices
from ..graph.origins import bindings_of, graphs_of, origins_in
from ..graph.patterns import Graph, rewritten
from ..graph.relax_graph import operator_of
from ..layers.catalogue import is_rounded, layer_of
from ..layers.channels import Channels
from ..layers.context import Rounding
from .variants import Lowered


class _Kernel(NamedTuple):
    name: str
    func: tirx.PrimFunc
    arguments: list[relax.Expr]


class Mixer:
    def __init__(self, model: Lowered, cpu: Cpu) -> None:
        self.exact = model
        #: By layer, the arithmetics that this CPU has for it.
        self.offers: dict[str, set[Arithmetic]] = defaultdict(set)
        self._calls = list(_calls_in(model.mod))
        self._kernels: dict[str, dict[relax.Call, _Kernel]] = {}
        self._offered: dict[str, list[Arithmetic]] = {}  # by the name of a kernel
        for origin, call in self._calls:
            if (name := call.args[0].name_hint) not in self._offered:
                layer = layer_of(model.mod[name])
                offered = layer.arithmetics if layer else ()
                self._offered[name] = [x for x in offered if x.microkernel_on(cpu)]
            for arithmetic in self._offered[name]:
                self.offers[origin].add(arithmetic)

    def has(self, arithmetic: Arithmetic) -> bool:
        return arithmetic.name in self._kernels

    def add(self, arithmetic: Arithmetic, channels: Mapping[relax.Expr, Channels]) -> None:
        """Lower the model in it."""
        choices = Choices({key: site.value for key, site in self.exact.sites.items()})
        mod = self.exact.lowerings.rounded(choices, Rounding(arithmetic, channels))
        kernels = self._kernels[arithmetic.name] = {}
        for (origin, ours), (its_origin, theirs) in zip(self._calls, _calls_in(mod), strict=False):
            name, arguments = theirs.args[0].name_hint, list(theirs.args[1].fields)
            is_offered = arithmetic in self._offered[ours.args[0].name_hint]
            is_twin = origin == its_origin and _are_twins(ours, theirs)
            if is_offered and is_twin and is_rounded(mod[name]):
                kernels[ours] = _Kernel(name, mod[name], arguments)

    def mixed(self, mixture: Mixture) -> Lowered:
        """Its arithmetics must have been added."""

        def rule(graph: Graph, call: relax.Call) -> relax.Expr | None:
            kernels = self._kernels.get(mixture.get(graph.origin, ""), {})
            if (kernel := kernels.get(graph.original)) is None:
                return None
            values = iter(_variables(call))
            arguments = [x if _is_constant(x) else next(values) for x in kernel.arguments]
            callee = graph.builder.add_func(kernel.func, kernel.name)
            return relax.Call(call.op, [callee, relax.Tuple(arguments)], call.attrs, call.ty_args)

        return replace(self.exact, mod=rewritten(self.exact.mod, rule)) if mixture else self.exact


def _calls_in(mod: tvm.IRModule) -> Iterator[tuple[str, relax.Call]]:
    """Those of kernels, each after its origin."""
    origins = origins_in(mod)
    for _, func in sorted(graphs_of(mod), key=lambda item: item[0].name_hint):
        for binding in bindings_of(func):
            if isinstance(call := binding.value, relax.Call) and operator_of(call) == "call_tir":
                yield origins[binding.var], call


def _are_twins(ours: relax.Call, theirs: relax.Call) -> bool:
    kinds = ([call.ty, *(x.ty for x in _variables(call))] for call in (ours, theirs))
    return bool(tvm_ffi.structural_equal(*kinds, map_free_vars=True))


def _variables(call: relax.Call) -> list[relax.Expr]:
    return [x for x in call.args[1].fields if not _is_constant(x)]


def _is_constant(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)
