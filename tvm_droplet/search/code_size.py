"""How much code a schedule unrolls into. LLVM's time grows faster than that size."""

import math
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.s_tir import SBlockRealize

from ..loops.registers import is_power_of_two

_LIMIT = "pragma_auto_unroll_max_step"
_ODD_COST = 3  # LLVM takes a vector apart unless its length is a power of two


class _Code(NamedTuple):
    steps: float  # as TVM's unroller counts them; infinite around a loop that it keeps
    size: int  # in stores of one register


def unrolled_size(mod: tvm.IRModule, lanes: int) -> int:
    return sum(_code_of(func.body, 0, lanes).size for func in mod.functions.values())


def _code_of(node: tirx.Stmt, limit: int, lanes: int) -> _Code:
    if isinstance(node, SBlockRealize):
        return _code_of(node.block.body, limit, lanes)
    if isinstance(node, tirx.SeqStmt):
        parts = [_code_of(part, limit, lanes) for part in node.seq]
        return _Code(sum(part.steps for part in parts), sum(part.size for part in parts))
    if not isinstance(node, tirx.For):
        return _Code(1, 1)
    limit = int(node.annotations.get(_LIMIT, limit))
    body = _code_of(node.body, limit, lanes)
    if not isinstance(node.extent, tirx.IntImm):
        return _Code(math.inf, body.size)
    extent = int(node.extent)
    if node.kind == tirx.ForKind.VECTORIZED:
        registers = math.ceil(extent / lanes) * (1 if is_power_of_two(extent) else _ODD_COST)
        return _Code(body.steps, body.size * registers)
    is_automatic = node.kind == tirx.ForKind.SERIAL and extent * body.steps <= limit
    if extent == 1 or is_automatic or node.kind == tirx.ForKind.UNROLLED:
        return _Code(extent * body.steps, extent * body.size)
    return _Code(math.inf, body.size)
