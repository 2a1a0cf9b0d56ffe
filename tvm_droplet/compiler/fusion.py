"""Fuse operators into kernels: by TVM's rules, and then a layer with the kernel before it."""

import re
from collections.abc import Hashable

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from ..graph.choices import Choices, Decision, SiteKey
from ..graph.origins import bindings_of, graphs_of, origins_in, with_origins
from ..graph.patterns import Found, Graph, rewritten
from ..graph.relax_graph import BROADCAST, ELEMENTWISE, operator_of
from ..layers.catalogue import is_layer, layer_of
from ..layers.layer import Layer
from ..layers.transposition import Transposition
from ..loops.code import shape_of
from ..loops.formulas import Formulas, written
from ..loops.loop_nest import nests_of, nodes_of, tensor_dtypes
from ..loops.plans.stages import stages_of
from ..shapes.sizes import at_usual_sizes, vars_of

_PLAIN_TYPES = {"float32", "int32", "int16", "int8", "uint8"}
FUSED, APART = "fused", "apart"


def fuse_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's pass forgets the variables' names, so they are found again by what they compute."""
    mod, numbers = _without_growing_epilogues(mod), _Numbering()
    by_variable, known = origins_in(mod), numbers.of(mod)
    origins = {number: by_variable.get(variable, "") for variable, number in known.items()}
    mod = transform.FuseOps()(mod)
    mod = with_origins(mod, {x: origins.get(number, "") for x, number in numbers.of(mod).items()})
    return transform.FuseTIR()(mod)


def fuse_producers(mod: tvm.IRModule, choices: Choices) -> tvm.IRModule:
    """The consumer then makes a part of its operand at a time, which stays in the cache."""

    def rule(graph: Graph, call: relax.Call) -> relax.Expr | None:
        if operator_of(call) != "call_tir" or not call.args[1].fields:
            return None
        consumer, arguments = mod[call.args[0]], call.args[1].fields
        layer = layer_of(consumer)
        for position in _operands(consumer, layer):
            if not (earlier := graph.producer(arguments[position], "call_tir")):
                continue
            name = earlier.args[0].name_hint
            if name not in mod or not (options := _options(mod[name], layer)):
                continue
            shapes = (shape_of(func.params[-1]) for func in (mod[name], consumer))
            site = SiteKey.of(Decision.FUSION, *shapes)
            if choices.choose(site, options, graph.origin) == FUSED:
                return _joined(graph.builder, earlier, call, position)
        return None

    return transform.DeadCodeElimination()(transform.FuseTIR()(rewritten(mod, rule)))


def stem_of(call: relax.Call | Found) -> str:
    """A kernel's name without TVM's marks and numbers. The bits of an arithmetic stay."""
    name = re.sub(r"^(fused_)+", "", call.args[0].name_hint)
    return re.sub(r"(?<=[a-z])(?<!^int)(?<!_int)\d+(?=_|$)", "", name)


def _without_growing_epilogues(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM would fuse a layer with a product that broadcasts it, as in squeeze-and-excite."""
    mod, after_layer = mod.clone(), set()
    for binding in (binding for _, func in graphs_of(mod) for binding in bindings_of(func)):
        if not isinstance(call := binding.value, relax.Call) or operator_of(call) != "call_tir":
            continue
        func = mod[call.args[0]]
        sources = [x for x in call.args[1].fields if x in after_layer]
        if is_layer(func):
            after_layer.add(binding.var)
        elif sources and func.attrs.get("op_pattern") == ELEMENTWISE:
            if all(tvm_ffi.structural_equal(x.ty.shape, call.ty.shape) for x in sources):
                after_layer.add(binding.var)
            else:
                mod[call.args[0]] = func.with_attr("op_pattern", BROADCAST)
    return mod


def _operands(func: tirx.PrimFunc, layer: Layer | None) -> list[int]:
    """The parameters that it could make itself."""
    if layer is None:
        first = 1 if vars_of(func) else 0  # after the carrier of any sizes
        return [first] if _is_norm(func) else []
    if (source := layer.operand) is None:
        return []
    readers = [n for n in nests_of(func) if any(r.source.same_as(source) for r in n.block.reads)]
    positions = [i for i, parameter in enumerate(func.params) if parameter.same_as(source)]
    return positions if len(readers) == 1 else []


def _is_norm(func: tirx.PrimFunc) -> bool:
    """Whether it sums squares. It then reads its rows again, and so can as well make them."""
    sums = [nest.block.body for nest in nests_of(func) if nest.reduced]
    return any(tvm_ffi.structural_equal(x.a, x.b) for x in nodes_of(sums, tirx.Mul))


def _options(producer: tirx.PrimFunc, consumer: Layer | None) -> list[str]:
    """The rule's first. None if the two cannot be fused."""
    formulas = Formulas(producer)
    loads = nodes_of(producer.body, tvm.ir.TensorLoad)
    if tensor_dtypes(producer) - _PLAIN_TYPES or any(nodes_of(x.indices, type(x)) for x in loads):
        return []
    nests = list(formulas.nests.values())
    if sum(any(map(written(nest).same_as, producer.params)) for nest in nests) != 1:
        return []
    if layer := layer_of(producer):
        gains = consumer.gains_from_making(layer) if consumer else None
        return [] if gains is None else [FUSED, APART] if gains else [APART, FUSED]
    is_plain = not any(nest.reduced or nest.branches for nest in nests)
    alone = tvm.IRModule({"main": at_usual_sizes(producer)})
    if not (is_plain and stages_of(alone)):
        return []
    # Inside its consumer, a transposition would gather its values one by one.
    return [APART, FUSED] if Transposition.suits(producer) else [FUSED, APART]


def _joined(
    builder: relax.BlockBuilder, first: Found, second: relax.Call, position: int
) -> relax.Expr:
    later = list(second.args[1].fields)
    arguments = [*first.args[1].fields, *later[:position], *later[position + 1 :]]
    parameters = [relax.Var(f"x{i}", value.ty) for i, value in enumerate(arguments)]
    own, rest = parameters[: len(first.args[1])], parameters[len(first.args[1]) :]
    inner = relax.BlockBuilder()
    with inner.function("joined", parameters, {"Primitive": True}, private=True):
        with inner.dataflow():
            rest.insert(position, inner.emit(relax.call_tir(first.args[0], own, first.ty)))
            result = inner.emit_output(relax.call_tir(second.args[0], rest, second.ty))
        inner.emit_func_output(result)
    name = f"{stem_of(first)}_{stem_of(second)}"
    return relax.Call(builder.add_func(inner.get()["joined"], name), arguments)


class _Numbering:
    """Equal numbers for the values that the same calls make, inside fused functions or not."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, mod: tvm.IRModule) -> dict[relax.Var, Hashable]:
        values: dict[relax.Var, Hashable] = {}
        for name, func in graphs_of(mod):
            values |= {x: (name.name_hint, i) for i, x in enumerate(func.params)}
            self._run(mod, func, values)
        return values

    def _run(
        self, mod: tvm.IRModule, func: relax.Function, values: dict[relax.Var, Hashable]
    ) -> Hashable:
        for binding in bindings_of(func):
            values[binding.var] = self._number(mod, binding.value, values)
        return self._number(mod, func.body.body, values)

    def _number(
        self, mod: tvm.IRModule, node: relax.Expr, values: dict[relax.Var, Hashable]
    ) -> Hashable:
        if isinstance(node, tvm.ir.GlobalVar):
            return node.name_hint
        if isinstance(node, relax.Var):
            return values.get(node)
        if isinstance(node, relax.Tuple):
            return tuple(self._number(mod, item, values) for item in node.fields)
        if isinstance(node, relax.TupleGetItem):
            return self._number(mod, node.tuple_value, values), node.index
        if not isinstance(node, relax.Call):
            return hash(node)
        arguments = tuple(self._number(mod, item, values) for item in node.args)
        callee = mod[node.op] if isinstance(node.op, tvm.ir.GlobalVar) else None
        if isinstance(callee, relax.Function) and callee.attrs.get("Primitive"):
            return self._run(mod, callee, dict(zip(callee.params, arguments, strict=True)))
        return self._numbers.setdefault((operator_of(node), arguments), len(self._numbers))
