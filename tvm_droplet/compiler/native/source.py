"""Programs as C text. Users' names enter it only as escaped strings."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import tvm

from .program import Program
from .steps import Buffer, Step, bytes_of
from .weights import Weights
from .work import described


class Variant(NamedTuple):
    cpu: str
    features: Sequence[str]
    program: Program
    target: Any


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def graph_source(variants: Sequence[Variant], threads: int, weights: Weights) -> str:
    writer, routines, entries = _Writer(weights), {}, []
    for number, variant in enumerate(variants):
        program, writer.launches, writer.target = variant.program, 0, variant.target
        called = {name: f"routine_{number}_{at}" for at, name in enumerate(program.routines)}
        for name, routine in program.routines.items():
            routines[called[name]] = [writer.statement(step, called) for step in routine.steps]
        kernels = json.dumps(described(program))
        entries.append((variant, list(called.values())[-1], kernels))
    parts = {"types": writer.types, "routines": routines, "entries": entries}
    return render("graph.c", threads=threads, kernels=writer.symbols, **parts)


class _Writer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.types: dict[tuple[tuple[int, ...], str], int] = {}
        self.symbols: dict[str, None] = {}
        self.launches, self.target = 0, None  # of the variant that is being written

    def statement(self, step: Step, symbols: dict[str, str]) -> str:
        at = [self._address(value.buffer) for value in step.values]
        match step.kind:
            case "kernel" if step.kernel:
                numbers = (self.types.setdefault(v[1:], len(self.types)) for v in step.values)
                types = _array("const DLTensor *", [f"&type_{number}" for number in numbers])
                kernel, addresses = (
                    f"__tvm_ffi_{step.kernel.symbol(self.target)}",
                    _array("char *", at),
                )
                self.symbols[kernel], self.launches = None, self.launches + 1
                arguments = f"{self.launches - 1}, {kernel}, {len(at)}, {types}, {addresses}"
                return f"if (launch({arguments})) return -1;"
            case "call":
                return f"if ({symbols[step.callee]}({_array('char *', at)}, {at[-1]})) return -1;"
            case "copy":
                return f"memcpy({at[1]}, {at[0]}, {step.values[0].buffer.size}u);"
            case "clear":
                return f"memset({at[0]}, 0, {step.values[0].buffer.size}u);"
            case "once":
                return f"if (!*({at[0]})) {{ *({at[0]}) = 1;"
            case "if":
                zero = _array("char ", ["0"] * step.values[0].buffer.size)
                return f"if (memcmp({at[0]}, ({zero}), {step.values[0].buffer.size})) {{"
        return "} else {" if step.kind == "else" else "}"

    def _address(self, buffer: Buffer) -> str:
        if buffer.weight is not None:
            return self._weights.address_of(buffer.weight)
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
