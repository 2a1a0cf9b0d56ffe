"""A kernel's plain loops as the C that a person would write, compiled by gcc."""

import ctypes
import subprocess
from collections.abc import Iterator
from pathlib import Path

import tvm
from tvm import tirx
from tvm.s_tir import SBlockRealize

FLAGS = "-O3 -march=native -ffast-math"
_OPERATORS = {tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Div: "/"}
_FUNCTIONS = {tirx.Min: "fmin", tirx.Max: "fmax"}


def compiled(func: tirx.PrimFunc, folder: Path) -> ctypes.CDLL:
    """Its function `kernel` takes the tensors' addresses. They are known not to overlap."""
    parameters = (f"double {x.name}{_shape(x).replace('[', '[restrict ', 1)}" for x in func.params)
    lines = ["#include <math.h>", "#define rsqrt(x) (1 / sqrt(x))"]
    lines += [f"void kernel({', '.join(parameters)}) {{", *_statements(func.body), "}"]
    (folder / "kernel.c").write_text("\n".join(lines))
    command = ["gcc", *FLAGS.split(), "-fPIC", "-c", "kernel.c"]
    subprocess.run(command, cwd=folder, check=True)
    # Linked with that flag, it would change how this whole process treats tiny numbers.
    subprocess.run(["gcc", "-shared", "kernel.o", "-lm", "-o", "gcc.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "gcc.so"))


def _statements(node: tirx.Stmt) -> Iterator[str]:
    if isinstance(node, tirx.SeqStmt):
        for inner in node.seq:
            yield from _statements(inner)
    elif isinstance(node, tirx.For):
        name, start = node.loop_var.name, _value(node.min)
        end = _value(tvm.sym.Analyzer().simplify(node.min + node.extent))
        yield f"for (long {name} = {start}; {name} < {end}; {name}++) {{"
        yield from _statements(node.body)
        yield "}"
    elif isinstance(node, SBlockRealize):
        yield from (f"double {x.name}{_shape(x)};" for x in node.block.alloc_buffers)
        yield from _statements(node.block.body)
    elif isinstance(node, tirx.AllocBuffer):
        yield f"double {node.buffer.name}{_shape(node.buffer)};"
    elif isinstance(node, tirx.Bind):
        yield f"double {node.var.name} = {_value(node.value)};"
    else:
        yield f"{_value(node.buffer[tuple(node.indices)])} = {_value(node.value)};"


def _value(node: tirx.Expr) -> str:
    if isinstance(node, tirx.IntImm | tirx.FloatImm):
        return repr(node.value)
    if isinstance(node, tvm.ir.Var):
        return str(node.name)
    if isinstance(node, tvm.ir.TensorLoad):
        return node.source.name + "".join(f"[{_value(at)}]" for at in node.indices)
    if isinstance(node, tvm.ir.Call):
        return f"{node.op.name.removeprefix('tirx.')}({', '.join(map(_value, node.args))})"
    if isinstance(node, tirx.Cast):
        return _value(node.value)
    if type(node) in _FUNCTIONS:
        return f"{_FUNCTIONS[type(node)]}({_value(node.a)}, {_value(node.b)})"
    return f"({_value(node.a)} {_OPERATORS[type(node)]} {_value(node.b)})"


def _shape(tensor: tirx.Var) -> str:
    return "".join(f"[{int(size)}]" for size in tensor.shape)
