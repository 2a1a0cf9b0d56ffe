"""From a scheduled module to routines of steps. It does at export what TVM's machine does later."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import relax, tirx

from ..errors import InputError
from ..graph.choices import Choices, Decision, SiteKey
from ..graph.origins import Ancestry, origins_in
from ..graph.relax_graph import operator_of
from ..layers.settings import written_out
from ..loops.loop_nest import nodes_of
from ..runtime.metadata import Signature
from ..shapes.ranges import extents_of
from ..shapes.sizes import Extent, Varies, size_of, usual
from .kernels import Kernel
from .steps import Buffer, Routine, Step, Value, bytes_of, laid_out
from .views import placed, with_lasting_borders

PARALLEL, SERIAL = "parallel", "serial"
_SMALL_BYTES = 1 << 17  # a kernel with no more in its tensors may not be worth waking threads for

Nested = Any  # a Value, or a list of such, as a tuple in the graph


@dataclass
class Program:
    ancestry: Ancestry
    routines: dict[str, Routine] = field(default_factory=dict)  # each after those that it calls

    @property
    def main(self) -> Routine:
        return list(self.routines.values())[-1]

    @property
    def launches(self) -> list[Step]:
        """The steps that run a kernel, in the order of a profile."""
        return [s for routine in self.routines.values() for s in routine.steps if s.kernel]

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.launches if step.kernel]

    def calls(self) -> list[int]:
        """How often one call of the model reaches each of the launches."""
        counts = Counter([*self.routines][-1:])
        for name, routine in reversed(self.routines.items()):
            for step in routine.steps:
                counts[step.callee] += counts[name] * (step.kind == "call")
        return [counts[name] for name, r in self.routines.items() for s in r.steps if s.kernel]


def program_of(
    mod: tvm.IRModule, signature: Signature, choices: Choices, ancestry: Ancestry
) -> Program:
    program, entry = Program(ancestry), mod[signature.symbol]
    if isinstance(entry, tirx.PrimFunc):
        kernel = Kernel.of(signature.symbol, entry, is_of_model=False)
        program.routines["main"] = Routine(_around_kernel(signature, kernel))
    else:
        _Translator(mod, program, choices, ()).routine(signature.symbol)
    return program


def _around_kernel(signature: Signature, kernel: Kernel) -> list[Step]:
    specs = [*signature.inputs, *signature.outputs]
    shapes = (extents_of(spec.shape, signature.dimensions) for spec in specs)
    values = [_value(x, specs[at].dtype, argument=at) for at, x in enumerate(shapes)]
    inputs = {spec.name: value for spec, value in zip(signature.inputs, values, strict=False)}
    steps, arguments = [], [v for name, v in inputs.items() if name not in signature.updated]
    outputs = zip(signature.output_positions, signature.outputs, values[len(inputs) :], strict=True)
    for position, spec, value in outputs:
        if spec.name in signature.updated:
            steps.append(Step("copy", [inputs[spec.name], value]))
        else:
            steps.append(Step("clear", [value]))  # on other inputs it may write only a part
        arguments.insert(position, value)
    return [*steps, Step("kernel", arguments, kernel=kernel)]


class _Translator:
    def __init__(
        self, mod: tvm.IRModule, program: Program, choices: Choices, callers: tuple[str, ...]
    ) -> None:
        self._mod, self._program, self._choices, self._callers = mod, program, choices, callers
        self._origins, self._origin = origins_in(mod), ""
        self._steps: list[Step] = []
        self._scope: dict[Any, Nested] = {}

    def routine(self, name: str) -> Routine:
        if name in self._callers:
            raise InputError(f"cannot deploy it: the function {name} calls itself")
        func, self._callers = self._mod[name], (*self._callers, name)
        self._scope = {parameter: _fresh(parameter.ty) for parameter in func.params}
        inputs = list(_leaves(list(self._scope.values())))
        for at, value in enumerate(inputs):
            value.buffer.argument = at
        for at, result in enumerate(_leaves(self._visit(func.body)), len(inputs)):
            if result.buffer.weight is None and result.buffer.argument is None:
                result.buffer.argument = at  # its kernel writes straight to the caller's
            else:
                self._copy(result, _value(result.shape, result.dtype, argument=at))
        steps = placed(self._steps, self._choices)
        steps = steps if self._callers[1:] else with_lasting_borders(steps)
        self._program.routines[name] = laid_out(steps)
        return self._program.routines[name]

    def _visit(self, node: Any) -> Nested:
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
            return self._visit(node.tuple_value)[node.index]
        if isinstance(node, relax.If):
            return self._branch(node)
        if isinstance(node, relax.Call):
            return self._call(node)
        if isinstance(node, tvm.ir.GenericConst):
            value = _fresh(node.ty)
            value.buffer.weight = node.value
            return value
        raise InputError(f"cannot deploy it: a {type(node).__name__} needs TVM's runtime")

    def _call(self, call: relax.Call) -> Nested:
        operator = operator_of(call)
        if operator == "reshape":
            return _fresh(call.ty)._replace(buffer=self._visit(call.args[0]).buffer)
        if operator == "builtin.alloc_tensor":
            return _fresh(call.ty)
        if operator == "call_tir":
            name, results = call.args[0].name_hint, _fresh(call.ty)
            values = list(_leaves([self._visit(call.args[1]), results]))
            kernel = self._kernel(name, values)
            self._steps.append(Step("kernel", values, kernel=kernel, origin=self._origin))
        elif isinstance(call.op, tvm.ir.GlobalVar):
            name, results = call.op.name_hint, _fresh(call.ty)
            context = self._mod, self._program, self._choices, self._callers
            if not isinstance(self._mod[name], relax.Function):
                raise InputError(f"cannot deploy it: the call of {name} needs TVM's runtime")
            callee = self._program.routines.get(name) or _Translator(*context).routine(name)
            if callee.slots:
                raise InputError("a loop or a recurrent layer needs fixed sizes inside it")
            arena = _value((callee.arena_bytes,), "uint8")
            values = list(_leaves([*map(self._visit, call.args), results, arena]))
            self._steps.append(Step("call", values, name))
        else:
            raise InputError(f"cannot deploy it: {operator or call.op} needs TVM's runtime")
        return results

    def _kernel(self, name: str, values: list[Value]) -> Kernel:
        kernel = Kernel.of(name, self._mod[name])
        if kernel.variables or sum(usual(value.buffer.size) for value in values) > _SMALL_BYTES:
            return kernel
        kinds = {loop.kind for loop in nodes_of(written_out(kernel.func).body, tirx.For)}
        options = [PARALLEL, SERIAL][: 1 + (tirx.ForKind.PARALLEL in kinds)]
        site = SiteKey.of(Decision.THREADS, *(value.shape for value in values))
        chosen = self._choices.choose(site, options, self._origin)
        return replace(kernel, is_serial=chosen == SERIAL)

    def _branch(self, node: relax.If) -> Nested:
        results, condition = _fresh(node.ty), self._visit(node.cond)
        sides = (Step("if", [condition]), node.true_branch), (Step("else"), node.false_branch)
        for opening, side in sides:
            self._steps.append(opening)
            for source, result in zip(_leaves(self._visit(side)), _leaves(results), strict=True):
                self._copy(source, result)
        self._steps.append(Step("end"))
        return results

    def _copy(self, source: Value, destination: Value) -> None:
        self._steps.append(Step("copy", [source, destination]))


def _value(shape: tuple[Extent, ...], dtype: str, argument: int | None = None) -> Value:
    return Value(Buffer(bytes_of(shape, dtype), argument=argument), shape, dtype)


def _fresh(kind: Any) -> Nested:
    if isinstance(kind, relax.TupleType):
        return [_fresh(item) for item in kind.fields]
    sizes = kind.shape if isinstance(kind, relax.TensorType) else None
    if isinstance(sizes, relax.ShapeExpr):
        with contextlib.suppress(Varies):
            return _value(tuple(map(size_of, sizes)), str(kind.dtype))
    raise InputError(f"cannot deploy it: a value is no tensor of a known shape, but {kind}")


def _leaves(nested: Nested) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    else:
        for item in nested:
            yield from _leaves(item)
