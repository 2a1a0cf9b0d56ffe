"""From a scheduled module to routines of steps. It does at export what TVM's machine does later."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import tvm
from tvm import relax, tirx

from ..errors import InputError
from ..graph.origins import Ancestry, origins_in
from ..graph.relax_graph import operator_of
from ..graph.repeats import Repeats, repeats_of, step_of
from ..runtime.metadata import Signature
from ..shapes.ranges import extents_of
from ..shapes.sizes import Varies, size_of
from .kernels import Kernel
from .memory import Layout, Slots, layout_of
from .steps import (
    Arena,
    Argument,
    Call,
    Carried,
    Clear,
    Copy,
    If,
    Launch,
    Loop,
    Stacked,
    Step,
    Value,
    Weight,
    launches_in,
    walk,
)
from .views import placed, with_lasting_borders

#: A value, or a tuple of the graph.
Nested: TypeAlias = "Value | list[Nested]"


class Routine(NamedTuple):
    """A function of the graph."""

    steps: Sequence[Step]
    layout: Layout


@dataclass
class Program:
    ancestry: Ancestry
    routines: dict[str, Routine] = field(default_factory=dict)  # each after those that it calls

    @property
    def main(self) -> Routine:
        return list(self.routines.values())[-1]

    @property
    def launches(self) -> list[Launch]:
        """In the order of a profile."""
        return [step for routine in self.routines.values() for step in launches_in(routine.steps)]

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.launches]

    def calls(self) -> list[int]:
        """How often one call of the model reaches each of the launches."""
        counts = Counter({list(self.routines)[-1]: 1})
        for name, routine in reversed(self.routines.items()):
            for step in walk(routine.steps):
                if isinstance(step, Call):
                    counts[step.callee] += counts[name]
                elif isinstance(step, Loop):
                    counts[step.callee] += counts[name] * step.times
        return [counts[name] for name, x in self.routines.items() for _ in launches_in(x.steps)]


def program_of(mod: tvm.IRModule, signature: Signature, ancestry: Ancestry) -> Program:
    """Raises `InputError` if the module does something that only TVM's runtime can."""
    entry = mod[signature.symbol]
    if isinstance(entry, tirx.PrimFunc):
        steps = _around_kernel(signature, Kernel.of(signature.symbol, entry, is_of_model=False))
        return Program(ancestry, {"main": Routine(steps, layout_of(steps))})
    translator = _Translator(mod)
    translator.routine(signature.symbol)
    return Program(ancestry, translator.routines)


def _around_kernel(signature: Signature, kernel: Kernel) -> list[Step]:
    values = [
        Value.new(extents_of(spec.shape, signature.dimensions), spec.dtype, Argument(at))
        for at, spec in enumerate([*signature.inputs, *signature.outputs])
    ]
    inputs = {spec.name: value for spec, value in zip(signature.inputs, values, strict=False)}
    arguments = [value for name, value in inputs.items() if name not in signature.updated]
    outputs = zip(signature.output_positions, signature.outputs, values[len(inputs) :], strict=True)
    steps: list[Step] = []
    for position, spec, value in outputs:
        if spec.name in signature.updated:
            steps.append(Copy(inputs[spec.name], value))
        else:
            steps.append(Clear(value))  # on other inputs it may write only a part
        arguments.insert(position, value)
    return [*steps, Launch(kernel, arguments)]


class _Translator:
    def __init__(self, mod: tvm.IRModule) -> None:
        self.routines: dict[str, Routine] = {}
        self._mod = mod
        self._origins, self._origin = origins_in(mod), ""
        self._scope: dict[relax.Var, Nested] = {}
        self._callers: list[str] = []
        self._steps: list[Step] = []  # of the routine or the branch that is being translated
        # A model launches most of its kernels many times.
        self._kernel_named = functools.cache(lambda name: Kernel.of(name, mod[name]))

    def routine(self, name: str) -> Routine:
        if name in self._callers:
            raise InputError(f"cannot deploy it: the function {name} calls itself")
        if name not in self.routines:
            callers_scope, callers_origin = self._scope, self._origin
            self._callers.append(name)
            steps = placed(self._steps_of(self._mod[name]))
            self._callers.pop()
            self._scope, self._origin = callers_scope, callers_origin
            if not self._callers:  # the arenas of the others last for one call only
                steps = with_lasting_borders(steps)
            self.routines[name] = Routine(steps, layout_of(steps))
        return self.routines[name]

    def _steps_of(self, func: relax.Function) -> list[Step]:
        self._scope = {parameter: _fresh(parameter.ty) for parameter in func.params}
        self._origin = ""
        inputs = list(_leaves(list(self._scope.values())))
        for at, value in enumerate(inputs):
            value.buffer.storage = Argument(at)
        steps, results = self._block(func.body)
        for at, result in enumerate(results, len(inputs)):
            if isinstance(result.buffer.storage, Arena):
                result.buffer.storage = Argument(at)  # its kernel writes straight to the caller's
            else:
                steps.append(Copy(result, Value.new(result.shape, result.dtype, Argument(at))))
        return steps

    def _block(self, node: relax.Expr) -> tuple[list[Step], list[Value]]:
        """The steps that compute an expression, and its tensors."""
        outer, self._steps = self._steps, []
        results = list(_leaves(self._visit(node)))
        inner, self._steps = self._steps, outer
        return inner, results

    def _visit(self, node: relax.Expr) -> Nested:
        if isinstance(node, relax.SeqExpr):
            for binding in (binding for block in node.blocks for binding in block.bindings):
                self._origin = self._origins.get(binding.var, self._origin)
                self._scope[binding.var] = self._visit(binding.value)
            return self._visit(node.body)
        if isinstance(node, relax.Var):
            return self._scope[node]
        if isinstance(node, relax.Tuple):
            return [self._visit(item) for item in node.fields]
        if isinstance(node, relax.TupleGetItem):
            fields = self._visit(node.tuple_value)
            assert isinstance(fields, list)
            return fields[node.index]
        if isinstance(node, relax.If):
            return self._branch(node)
        if isinstance(node, relax.Call):
            return self._call(node)
        if isinstance(node, tvm.ir.GenericConst):
            value = _tensor(node.ty)
            value.buffer.storage = Weight(node.value)
            return value
        raise InputError(f"cannot deploy it: a {type(node).__name__} needs TVM's runtime")

    def _call(self, call: relax.Call) -> Nested:
        operator = operator_of(call)
        if operator == "reshape":
            (source,) = _leaves(self._visit(call.args[0]))
            return _tensor(call.ty)._replace(buffer=source.buffer)
        if operator == "builtin.alloc_tensor":
            return _fresh(call.ty)
        if operator == "call_tir":
            results = _fresh(call.ty)
            values = list(_leaves([self._visit(call.args[1]), results]))
            kernel = self._kernel_named(call.args[0].name_hint)
            self._steps.append(Launch(kernel, values, self._origin))
            return results
        if isinstance(call.op, tvm.ir.GlobalVar):
            return self._call_of_graph(call)
        raise InputError(f"cannot deploy it: {operator or call.op} needs TVM's runtime")

    def _call_of_graph(self, call: relax.Call) -> Nested:
        name, results = call.op.name_hint, _fresh(call.ty)
        if not isinstance(self._mod[name], relax.Function):
            raise InputError(f"cannot deploy it: the call of {name} needs TVM's runtime")
        inputs, outputs = list(_leaves(list(map(self._visit, call.args)))), list(_leaves(results))
        if repeats := repeats_of(self._mod[name]):
            self._steps.append(self._loop(step_of(self._mod, name), repeats, inputs, outputs))
        else:
            self._steps.append(Call(name, [*inputs, *outputs], self._arena_for(name)))
        return results

    def _loop(self, step: str, repeats: Repeats, inputs: list[Value], outputs: list[Value]) -> Loop:
        times, split = repeats
        states = [
            Carried(first, Value.new(last.shape, last.dtype), last)
            for first, last in zip(inputs[:split], outputs[:split], strict=True)
        ]
        stacked = [Stacked(Value.new(x.shape[1:], x.dtype), x) for x in outputs[split:]]
        return Loop(step, times, states, inputs[split:], stacked, self._arena_for(step))

    def _arena_for(self, callee: str) -> Value:
        layout = self.routine(callee).layout
        if isinstance(layout, Slots):
            raise InputError("a loop or a recurrent layer needs fixed sizes inside it")
        return Value.new((layout.size,), "uint8")

    def _branch(self, node: relax.If) -> Nested:
        results, sides = _fresh(node.ty), []
        (condition,) = _leaves(self._visit(node.cond))
        for side in node.true_branch, node.false_branch:
            steps, sources = self._block(side)
            steps += [Copy(*pair) for pair in zip(sources, _leaves(results), strict=True)]
            sides.append(steps)
        self._steps.append(If(condition, *sides))
        return results


def _fresh(kind: tvm.ir.Type) -> Nested:
    """Room in the arena for a value of the graph."""
    if isinstance(kind, relax.TupleType):
        return [_fresh(item) for item in kind.fields]
    return _tensor(kind)


def _tensor(kind: tvm.ir.Type) -> Value:
    sizes = kind.shape if isinstance(kind, relax.TensorType) else None
    if isinstance(sizes, relax.ShapeExpr):
        with contextlib.suppress(Varies):
            return Value.new(tuple(map(size_of, sizes)), str(kind.dtype))
    raise InputError(f"cannot deploy it: a value is no tensor of a known shape, but {kind}")


def _leaves(nested: Nested) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    else:
        for item in nested:
            yield from _leaves(item)
