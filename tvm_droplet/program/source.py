"""Programs as C text. Users' names enter it only as escaped strings."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import tvm
from tvm.runtime import Tensor
from tvm.target import Target

from ..runtime.dimensions import Formula, evaluate
from ..runtime.metadata import Signature
from ..shapes.sizes import Extent, Size, Variable
from .memory import Offsets
from .needs import needs_of
from .program import Program
from .steps import (
    Argument,
    Clear,
    Copy,
    If,
    Launch,
    Loop,
    Move,
    Once,
    Stack,
    Step,
    Value,
    Weight,
    bytes_of,
)
from .work import described, values_that_tell_work


class Variant(NamedTuple):
    cpu: str
    features: Sequence[str]
    program: Program
    target: Target


_WORTH_THREADS = 1 << 16  # the bytes of all tensors of a kernel that is no layer
_ENDS_EARLY = "with these inputs a Loop ends before it has collected all of its outputs"
_IN_C = {symbol: f"({{}} {symbol} {{}})".format for symbol in "+-*"} | {
    symbol: f"size_{name}({{}}, {{}})".format
    for symbol, name in {"//": "div", "%": "mod", "min": "min", "max": "max"}.items()
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def graph_source(
    variants: Sequence[Variant], threads: int, signature: Signature
) -> tuple[str, list[Tensor]]:
    """The routine of each variant, and the tensors that they expect in the table `weights`."""
    routines, entries, kernels = {}, [], dict[str, None]()
    weights: list[Tensor] = []
    for number, variant in enumerate(variants):
        writer, symbol = _Writer(variant, weights, signature), f"routine_{number}"
        routines[symbol] = writer.routine()
        kernels |= dict.fromkeys(writer.kernels)
        entries.append((variant, symbol, json.dumps(described(variant.program))))
    text = render("graph.c", threads=threads, kernels=kernels, routines=routines, entries=entries)
    return text, weights


#: A size in C: a number, or an expression of the call's `sizes`.
_Size = int | str
#: A tensor's shape and element type.
_Type = tuple[tuple[_Size, ...], str]


class _Written(NamedTuple):
    """A routine, as the template takes it."""

    types: dict[_Type, int]
    statements: list[str]
    slots: list[_Size]
    fixed_bytes: int
    needs: dict[str, int]  # the number of each set of outputs, which has a digit for each


class _Writer:
    """Writes the routine of one variant, and adds the weights that it reads to `weights`."""

    def __init__(self, variant: Variant, weights: list[Tensor], signature: Signature) -> None:
        self._target, self._weights = variant.target, weights
        self._dimensions, self._outputs = signature.dimensions, len(signature.outputs)
        self._steps, self._layout = variant.program.steps, variant.program.layout
        self._needs = needs_of(self._steps, len(signature.inputs), self._outputs)
        self._sets: dict[str, int] = {}
        self._types: dict[_Type, int] = {}
        self.kernels: list[str] = []  # the symbol of each launch so far

    def routine(self) -> _Written:
        statements, layout = list(self._block(self._steps)), self._layout
        if isinstance(layout, Offsets):
            return _Written(self._types, statements, [], layout.size, self._sets)
        slots = [functools.reduce(_IN_C["max"], map(self._size, x)) for x in layout.sizes]
        return _Written(self._types, statements, slots, 0, self._sets)

    def _block(self, steps: Sequence[Step]) -> Iterator[str]:
        everything = (1 << self._outputs) - 1
        for outputs, run in itertools.groupby(steps, lambda x: self._needs.get(x, everything)):
            statements = (statement for step in run for statement in self._statements(step))
            if outputs == everything:
                yield from statements
            else:
                digits = f"{outputs:0{self._outputs}b}"[::-1]
                yield f"if (needs_{self._sets.setdefault(digits, len(self._sets))}) {{"
                yield from statements
                yield "}"

    def _statements(self, step: Step) -> Iterator[str]:
        at = self._address
        match step:
            case Launch():
                yield self._launch(step)
            case Stack(row, stack):
                size = self._bytes(row)
                yield f"memcpy({at(stack)} + turn * {size}, {at(row)}, {size});"
            case Loop():
                yield from self._loop(step)
            case Copy(source, destination):
                yield f"memcpy({at(destination)}, {at(source)}, {self._bytes(source)});"
            case Move():
                yield self._move(step)
            case Clear(tensor):
                yield f"memset({at(tensor)}, 0, {self._bytes(tensor)});"
            case Once(mark, body):
                yield f"if (!*({at(mark)})) {{ *({at(mark)}) = 1;"
                yield from self._block(body)
                yield "}"
            case If(condition, then, otherwise):
                yield f"if ({self._holds(condition)}) {{"
                yield from self._block(then)
                yield "} else {"
                yield from self._block(otherwise)
                yield "}"

    def _loop(self, loop: Loop) -> Iterator[str]:
        times = "INT64_MAX" if loop.times is None else self._size(loop.times)
        yield f"for (int64_t turn = 0; turn < {times}; turn++) {{"
        if loop.condition is not None:  # after an early end, rows would stay unwritten
            end = f"return fail(BAD_INPUT, {_literal(_ENDS_EARLY)}), -1" if loop.stacks else "break"
            yield f"if (!{self._holds(loop.condition)}) {end};"
        yield from self._block(loop.body)
        yield "}"

    def _move(self, move: Move) -> str:
        shape, axis = move.source.shape, move.axis
        runs, row = math.prod(shape[:axis]), bytes_of(shape[axis + 1 :], move.source.dtype)

        def place(value: Value, start: Extent) -> str:
            offset, pitch = (
                f"(int64_t){self._size(row)} * {self._size(n)}" for n in (start, value.shape[axis])
            )
            return f"(Runs){{{self._address(value)} + {offset}, {pitch}}}"

        to = place(move.destination, 0 if move.starts else move.to)
        sides = f"{to}, {place(move.source, move.first)}"
        if move.starts is None:
            return f"move({sides}, {self._size(runs)}, {self._size(move.count * row)});"
        starts, each = f"(int64_t *)({self._address(move.starts)})", math.prod(shape[1:axis])
        arguments = [
            self._size(runs),
            self._size(row),
            starts,
            self._size(each),
            self._size(move.to),
        ]
        return f"move_to_starts({sides}, {', '.join(map(str, arguments))});"

    def _holds(self, condition: Value) -> str:
        size = self._bytes(condition)
        return f"memcmp({self._address(condition)}, (char[{size}]){{0}}, {size})"

    def _launch(self, step: Launch) -> str:
        kinds = ((tuple(map(self._size, v.shape)), v.dtype) for v in step.values)
        types = [f"&type_{self._types.setdefault(kind, len(self._types))}" for kind in kinds]
        addresses = list(map(self._address, step.values))
        scalars = [
            self._size(step.sizes[x]) if x in step.sizes else self._variable(x)
            for x in step.kernel.variables
        ]
        number, symbol = len(self.kernels), f"__tvm_ffi_{step.kernel.symbol(self._target)}"
        self.kernels.append(symbol)
        arguments = [number, symbol, self._is_small(step)]
        arguments += [len(scalars), _array("int64_t ", scalars) if scalars else 0]
        arguments += [len(types), _array("const DLTensor *", types), _array("char *", addresses)]
        return f"if (launch({', '.join(map(str, arguments))})) return -1;"

    def _is_small(self, step: Launch) -> int | str:
        """Where sizes vary, a schedule cannot know if its work is worth the other threads."""
        if not step.kernel.variables or (counted := values_that_tell_work(step)) is None:
            return 0
        return f"{' + '.join(str(self._bytes(value)) for value in counted)} < {_WORTH_THREADS}"

    def _bytes(self, value: Value) -> _Size:
        return self._size(value.buffer.size)

    def _size(self, size: Extent) -> _Size:
        if not isinstance(size, Size):
            return int(size)
        return str(_in_c(size.formula, {x.name: self._variable(x) for x in size.variables}))

    def _variable(self, variable: Variable) -> str:
        is_dimension = variable.number < len(self._dimensions)
        step = self._dimensions[variable.number].step if is_dimension else 1
        return f"(sizes[{variable.number}] / {step})"

    def _address(self, value: Value) -> str:
        storage = value.buffer.storage
        if isinstance(storage, Weight):
            self._weights.append(storage.tensor)
            return f"weights[{len(self._weights) - 1}]"
        if isinstance(storage, Argument):
            return f"io[{storage.position}]"
        if isinstance(self._layout, Offsets):
            return f"arena + {self._layout.offset_of[value.buffer]}u"
        return f"arena + slots[{self._layout.slot_of[value.buffer]}]"


def _in_c(formula: Formula, names: Mapping[str, str]) -> int | str:
    return evaluate(formula, names, _IN_C)


def _fixed(shape: Sequence[Formula]) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in shape]


def _array(kind: str, items: Sequence[object]) -> str:
    return f"({kind}[]){{{', '.join(map(str, items))}}}"


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


def _dlpack(dtype: str) -> str:
    kind = tvm.DataType(dtype)
    return f"{{{kind.type_code}, {kind.bits}, 1}}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals["bytes_of"] = bytes_of
_TEMPLATES.filters.update(
    literal=_literal,
    in_c=_in_c,
    fixed=_fixed,
    dlpack=_dlpack,
    sizes=lambda shape: _array("int64_t ", shape or [1]),
)
