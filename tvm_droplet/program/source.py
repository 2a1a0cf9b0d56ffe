"""Programs as C text. Users' names enter it only as escaped strings."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import tvm

from ..runtime.dimensions import Dimension, Formula, evaluate
from ..shapes.sizes import Extent, Size, Variable
from .kernels import Kernel
from .program import Program
from .steps import Buffer, Routine, Step, bytes_of
from .weights import Weights
from .work import described


class Variant(NamedTuple):
    cpu: str
    features: Sequence[str]
    program: Program
    target: Any


_IN_C = {symbol: f"({{}} {symbol} {{}})".format for symbol in "+-*"} | {
    symbol: f"size_{name}({{}}, {{}})".format
    for symbol, name in {"//": "div", "%": "mod", "min": "min", "max": "max"}.items()
}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def graph_source(
    variants: Sequence[Variant], threads: int, weights: Weights, dimensions: Sequence[Dimension]
) -> str:
    writer, routines, entries = _Writer(weights, dimensions), {}, []
    for number, variant in enumerate(variants):
        program, writer.launches, writer.target = variant.program, 0, variant.target
        called = {name: f"routine_{number}_{at}" for at, name in enumerate(program.routines)}
        for name, routine in program.routines.items():
            routines[called[name]] = writer.routine(routine, called)
        kernels = json.dumps(described(program))
        entries.append((variant, list(called.values())[-1], kernels))
    parts = {"routines": routines, "entries": entries}
    return render("graph.c", threads=threads, kernels=writer.symbols, **parts)


class _Writer:
    def __init__(self, weights: Weights, dimensions: Sequence[Dimension]) -> None:
        self._weights, self._dimensions = weights, dimensions
        self._types: dict[tuple[tuple[int | str, ...], str], int] = {}
        self.symbols: dict[str, None] = {}
        self.launches, self.target = 0, None  # of the variant that is being written

    def routine(self, routine: Routine, symbols: dict[str, str]) -> tuple[Any, ...]:
        self._types = {}
        statements = [self._statement(step, symbols) for step in routine.steps]
        slots = [functools.reduce(_IN_C["max"], map(self._size, x)) for x in routine.slots]
        return self._types, statements, slots, routine.arena_bytes

    def _statement(self, step: Step, symbols: dict[str, str]) -> str:
        at = [self._address(value.buffer) for value in step.values]
        size = self._size(step.values[0].buffer.size) if step.values else 0
        match step.kind:
            case "kernel" if step.kernel:
                return self._launch(step, step.kernel, at)
            case "call":
                arguments = f"{_array('char *', at)}, {at[-1]}, sizes"
                return f"if ({symbols[step.callee]}({arguments})) return -1;"
            case "copy":
                return f"memcpy({at[1]}, {at[0]}, {size});"
            case "clear":
                return f"memset({at[0]}, 0, {size});"
            case "once":
                return f"if (!*({at[0]})) {{ *({at[0]}) = 1;"
            case "if":
                return f"if (memcmp({at[0]}, ({_array('char ', ['0'] * int(size))}), {size})) {{"
        return "} else {" if step.kind == "else" else "}"

    def _launch(self, step: Step, kernel: Kernel, at: list[str]) -> str:
        kinds = ((tuple(map(self._size, v.shape)), v.dtype) for v in step.values)
        types = [f"&type_{self._types.setdefault(kind, len(self._types))}" for kind in kinds]
        scalars = [self._variable(variable) for variable in kernel.variables]
        symbol = f"__tvm_ffi_{kernel.symbol(self.target)}"
        self.symbols[symbol], self.launches = None, self.launches + 1
        arguments = [self.launches - 1, symbol, len(scalars)]
        arguments += [_array("int64_t ", scalars) if scalars else 0, len(at)]
        arguments += [_array("const DLTensor *", types), _array("char *", at)]
        return f"if (launch({', '.join(map(str, arguments))})) return -1;"

    def _size(self, size: Extent) -> int | str:
        if not isinstance(size, Size):
            return int(size)
        return str(_in_c(size.formula, {x.name: self._variable(x) for x in size.variables}))

    def _variable(self, variable: Variable) -> str:
        return f"(sizes[{variable.number}] / {self._dimensions[variable.number].step})"

    def _address(self, buffer: Buffer) -> str:
        if buffer.weight is not None:
            return self._weights.address_of(buffer.weight)
        if buffer.argument is not None:
            return f"io[{buffer.argument}]"
        return (
            f"arena + {buffer.offset}u" if buffer.slot is None else f"arena + slots[{buffer.slot}]"
        )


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
