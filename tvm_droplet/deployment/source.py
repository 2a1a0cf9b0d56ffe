"""Programs as C text. Users' names enter it only as escaped strings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2
import tvm

from .program import Program
from .steps import Buffer, Step, bytes_of


class Variant(NamedTuple):
    cpu: str
    features: Sequence[str]
    program: Program


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def kernel_symbols(number: int, program: Program) -> dict[str, str]:
    return {name: f"kernel_{number}_{at}" for at, name in enumerate(program.kernels)}


def graph_source(variants: Sequence[Variant], threads: int, offset_of: Callable[[Any], int]) -> str:
    """`offset_of` says where a tensor lies among the weights."""
    writer, routines, entries = _Writer(offset_of), {}, []
    kernels: list[str] = []
    for number, variant in enumerate(variants):
        program = variant.program
        launched = kernel_symbols(number, program)
        called = {name: f"routine_{number}_{at}" for at, name in enumerate(program.routines)}
        for name, routine in program.routines.items():
            routines[called[name]] = [
                writer.statement(step, (called if step.kind == "call" else launched))
                for step in routine.steps
            ]
        kernels += launched.values()
        entries.append((variant, list(called.values())[-1]))
    parts = {"types": writer.types, "kernels": kernels, "routines": routines, "entries": entries}
    return render("graph.c", threads=threads, **parts)


class _Writer:
    def __init__(self, offset_of: Callable[[Any], int]) -> None:
        self._offset_of = offset_of
        self.types: dict[tuple[tuple[int, ...], str], int] = {}

    def statement(self, step: Step, symbols: dict[str, str]) -> str:
        at = [self._address(value.buffer) for value in step.values]
        match step.kind:
            case "kernel":
                numbers = (self.types.setdefault(v[1:], len(self.types)) for v in step.values)
                types = _array("const DLTensor *", [f"&type_{number}" for number in numbers])
                kernel, addresses = f"__tvm_ffi_{symbols[step.callee]}", _array("char *", at)
                return f"if (launch({kernel}, {len(at)}, {types}, {addresses})) return -1;"
            case "call":
                return f"if ({symbols[step.callee]}({_array('char *', at)}, {at[-1]})) return -1;"
            case "copy":
                return f"memcpy({at[1]}, {at[0]}, {step.values[0].buffer.size}u);"
            case "clear":
                return f"memset({at[0]}, 0, {step.values[0].buffer.size}u);"
            case "if":
                zero = _array("char ", ["0"] * step.values[0].buffer.size)
                return f"if (memcmp({at[0]}, ({zero}), {step.values[0].buffer.size})) {{"
        return "} else {" if step.kind == "else" else "}"

    def _address(self, buffer: Buffer) -> str:
        if buffer.weight is not None:
            return f"weights + {self._offset_of(buffer.weight)}u"
        return f"arena + {buffer.offset}u" if buffer.argument is None else f"io[{buffer.argument}]"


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
    literal=_literal, dlpack=_dlpack, sizes=lambda shape: _array("int64_t ", shape or [1])
)
