"""From a scheduled module to nested steps. It does at export what TVM's machine does later."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import tvm
from tvm import relax, tirx

from ..errors import InputError
from ..graph.origins import Ancestry, origins_in
from ..graph.relax_graph import operator_of
from ..graph.repeats import CONDITION, Repeats, repeats_of, step_of
from ..runtime.carried import Carried
from ..runtime.metadata import Signature
from ..shapes.ranges import extents_of
from ..shapes.sizes import Varies, size_of, usual
from .carrying import copied_outputs, with_carrying
from .kernels import Kernel
from .memory import Layout, layout_of
from .steps import (
    Arena,
    Argument,
    Clear,
    Copy,
    If,
    Launch,
    Loop,
    Stack,
    Step,
    Value,
    Weight,
    launches_in,
    walk,
)
from .views import placed, with_lasting_borders

#: A value, or a tuple of the graph.
Nested: TypeAlias = "Value | list[Nested]"


@dataclass
class Program:
    ancestry: Ancestry
    steps: Sequence[Step]
    functions: Collection[str] = ()  # of the graph, that it has taken in

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_of(self.steps)

    @property
    def launches(self) -> list[Launch]:
        """In the order of a profile."""
        return launches_in(self.steps)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.launches]

    def calls(self) -> list[int]:
        """How often a usual call of the model reaches each launch. An open loop counts once."""
        counts = dict.fromkeys(self.launches, 1)
        for step in walk(self.steps):
            if isinstance(step, Loop) and step.times is not None:
                counts |= {x: counts[x] * usual(step.times) for x in launches_in(step.body)}
        return list(counts.values())


def program_of(mod: tvm.IRModule, signature: Signature, ancestry: Ancestry) -> Program:
    """Raises `InputError` if the module does something that only TVM's runtime can."""
    entry = mod[signature.symbol]
    if isinstance(entry, tirx.PrimFunc):
        kernel = Kernel.of(signature.symbol, entry, is_of_model=False)
        return Program(ancestry, _around_kernel(signature, kernel))
    translator = _Translator(mod)
    inputs, steps = translator.steps_of(signature.symbol, signature.carried)
    if signature.carried:
        steps = with_carrying(steps, inputs, signature.carried, signature.dimensions)
    return Program(ancestry, with_lasting_borders(placed(steps)), translator.functions)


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
    return [*steps, Launch(kernel, arguments, results=len(arguments))]


class _Translator:
    """It writes out each call of another function of the graph in its place."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.functions: set[str] = set()
        self._mod = mod
        self._origins, self._origin = origins_in(mod), ""
        self._scope: dict[relax.Var, Nested] = {}
        self._callers: list[str] = []
        self._steps: list[Step] = []  # of the branch or the loop that is being translated
        # A model launches most of its kernels many times.
        self._kernel_named = functools.cache(lambda name: Kernel.of(name, mod[name]))

    def steps_of(self, name: str, carried: Carried | None) -> tuple[list[Value], list[Step]]:
        """The inputs and the steps of the function that the library's users call."""
        arguments = [_fresh(parameter.ty) for parameter in self._mod[name].params]
        inputs = list(_leaves(arguments))
        for at, value in enumerate(inputs):
            value.buffer.storage = Argument(at)
        results = list(enumerate(_leaves(self._inlined(name, arguments)), len(inputs)))
        positions = copied_outputs(carried, len(inputs))
        copied = {result.buffer for at, result in results if at in positions}
        for at, result in results:
            if isinstance(result.buffer.storage, Arena) and result.buffer not in copied:
                result.buffer.storage = Argument(at)  # its kernel writes straight to the caller's
            else:
                self._steps.append(
                    Copy(result, Value.new(result.shape, result.dtype, Argument(at)))
                )
        return inputs, self._steps

    def _inlined(self, name: str, arguments: Sequence[Nested]) -> Nested:
        if name in self._callers:
            raise InputError(f"cannot deploy it: the function {name} calls itself")
        func, callers_scope, callers_origin = self._mod[name], self._scope, self._origin
        self._scope = dict(zip(func.params, arguments, strict=True))
        self.functions.add(name)
        self._callers.append(name)
        results = self._visit(func.body)
        self._callers.pop()
        self._scope, self._origin = callers_scope, callers_origin
        return results

    @contextlib.contextmanager
    def _apart(self) -> Iterator[list[Step]]:
        """The steps of this context go into a list of their own."""
        outer, self._steps = self._steps, []
        yield self._steps
        self._steps = outer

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
            self._steps.append(Launch(kernel, values, self._origin, len(list(_leaves(results)))))
            return results
        if isinstance(call.op, tvm.ir.GlobalVar):
            return self._call_of_graph(call)
        raise InputError(f"cannot deploy it: {operator or call.op} needs TVM's runtime")

    def _call_of_graph(self, call: relax.Call) -> Nested:
        name = call.op.name_hint
        if not isinstance(self._mod[name], relax.Function):
            raise InputError(f"cannot deploy it: the call of {name} needs TVM's runtime")
        arguments = list(map(self._visit, call.args))
        if (repeats := repeats_of(self._mod[name])) is None:
            return self._inlined(name, arguments)
        results = _fresh(call.ty)
        self._loop(step_of(self._mod, name), repeats, arguments, list(_leaves(results)))
        return results

    def _loop(
        self, step: str, repeats: Repeats, arguments: list[Nested], results: list[Value]
    ) -> None:
        split = repeats.states
        states, stacks = results[:split], results[split:]
        self._steps += map(Copy, _leaves(arguments[:split]), states)
        with self._apart() as body:
            after = list(_leaves(self._inlined(step, [*states, *arguments[split:]])))
            body += map(Stack, after[split:], stacks)
            body += _updates(states, after[:split])
        condition = states[CONDITION] if repeats.is_conditional else None
        self._steps.append(Loop(repeats.times, condition, body))

    def _branch(self, node: relax.If) -> Nested:
        results, sides = _fresh(node.ty), []
        (condition,) = _leaves(self._visit(node.cond))
        for side in node.true_branch, node.false_branch:
            with self._apart() as steps:
                sources = list(_leaves(self._visit(side)))
                steps += map(Copy, sources, _leaves(results))
            sides.append(steps)
        self._steps.append(If(condition, *sides))
        return results


def _updates(states: list[Value], new: list[Value]) -> list[Step]:
    """A state that is to become another one is set aside before any is written over."""
    asides: list[Step] = []
    updates: list[Step] = []
    for state, value in zip(states, new, strict=True):
        if value.buffer is state.buffer:
            continue
        if any(value.buffer is other.buffer for other in states):
            asides.append(Copy(value, value := Value.new(state.shape, state.dtype)))
        updates.append(Copy(value, state))
    return asides + updates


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
