"""Keep a kernel's own scratch from tying its loops together.

A scalar that only names a value is replaced by that value. Any other scratch that each step of a
loop fills anew gets a place for every step.
"""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from ..code import Tensor, index
from ..loop_nest import nodes_of
from .affine import Loop, key, linear
from .statements import Statement, Temporary, shared_loops, without_indices

_MOST_NODES = 400  # of a value that is written out wherever its name stood
_MOST_NODES_FURTHER_IN = 12  # where it would also be computed again, in an inner loop
_MOST_BYTES = 1 << 26


def untied(
    statements: list[Statement], temporaries: Sequence[Temporary]
) -> tuple[list[Statement], list[Tensor]]:
    """The new statements, and the scratch that they need."""
    kept = []
    for temporary in temporaries:
        if (shorter := _substituted(statements, temporary.tensor)) is None:
            kept.append(temporary)
        else:
            statements = shorter
    tensors = []
    for temporary in kept:
        statements, tensor = _expanded(statements, temporary)
        tensors.append(tensor)
    return statements, tensors


def _substituted(statements: list[Statement], tensor: Tensor) -> list[Statement] | None:
    writers = [x for x in statements if x.tensor.same_as(tensor)]
    if _size(tensor) != 1 or len(writers) != 1:
        return None
    (writer,), at = writers, statements.index(writers[0])
    readers = [x for x in statements if _reads(x, tensor)]
    if not all(_sees_the_same(statements, at, reader) for reader in readers):
        return None

    def value(load: TensorLoad) -> tirx.Expr:
        return writer.value if load.source.same_as(tensor) else load

    return [x.with_loads(value) if x in readers else x for x in statements if x is not writer]


def _sees_the_same(statements: list[Statement], at: int, reader: Statement) -> bool:
    """Whether the writer's value, computed at the reader, is what the writer stored."""
    writer, depth = statements[at], len(statements[at].loops)
    is_covered = (
        reader.loops[:depth] == writer.loops
        and reader.guards[: len(writer.guards)] == writer.guards
        and tvm_ffi.structural_equal(reader.conditions[: len(writer.conditions)], writer.conditions)
    )
    if not is_covered or statements.index(reader) <= at:
        return False
    between, inner = statements[at + 1 : statements.index(reader)], reader.loops[depth:]
    between += [x for x in statements if inner and inner[0] in x.loops]
    nodes = len(nodes_of(without_indices(writer.value), tvm.ir.Expr))
    is_small = nodes <= (_MOST_NODES_FURTHER_IN if inner else _MOST_NODES)
    return is_small and not any(_reads(writer, other.tensor) for other in between)


def _expanded(statements: list[Statement], own: Temporary) -> tuple[list[Statement], Tensor]:
    tensor = own.tensor
    users = [x for x in statements if x.tensor.same_as(tensor) or _reads(x, tensor)]
    shared = shared_loops(users)
    loops = shared if users and _is_filled_first(tensor, users, shared) else own.loops
    hulls = [loop.hull for loop in loops if loop.hull]
    extents = [max(most - least + 1, 1) for least, most in hulls]
    size = math.prod(extents) * _size(tensor) * tensor.dtype.itemsize
    if not loops or len(hulls) < len(loops) or size > _MOST_BYTES:
        return statements, tensor
    is_scalar = _size(tensor) == 1
    shape = [*map(index, extents), *([] if is_scalar else tensor.shape)]
    larger = tirx.decl_buffer(shape, str(tensor.dtype), str(tensor.name))
    steps = [loop.var - index(least) for loop, (least, _) in zip(loops, hulls, strict=True)]

    def moved(load: TensorLoad) -> TensorLoad:
        if not load.source.same_as(tensor):
            return load
        return larger[(*steps, *([] if is_scalar else load.indices))]

    return [x.with_loads(moved) if x in users else x for x in statements], larger


def _is_filled_first(tensor: Tensor, users: list[Statement], shared: Sequence[Loop]) -> bool:
    """Whether no step of the shared loops can see what an earlier one has stored."""
    first, *others = users
    inner = first.loops[len(shared) :]
    if first.guards or first.conditions or _reads(first, tensor):
        return False
    long = [
        (at, int(n)) for at, n in zip(first.place.indices, tensor.shape, strict=True) if int(n) > 1
    ]
    if len(long) != len(inner):
        return False
    for loop, (at, size) in zip(inner, long, strict=True):
        is_whole = loop.hull == (0, size - 1) and isinstance(loop.start, tirx.IntImm)
        if not (is_whole and isinstance(loop.end, tirx.IntImm) and linear(at) == {key(loop): 1}):
            return False
    # One that shares a loop of the filling must keep to the element that has just been filled.
    for other in others:
        depth = len(shared_loops([first, other]))
        loads = [load for load in other.loads if load.source.same_as(tensor)]
        is_apart = depth == len(shared)
        if not (is_apart or all(tvm_ffi.structural_equal(x, first.place) for x in loads)):
            return False
    return True


def _reads(statement: Statement, tensor: Tensor) -> bool:
    return any(load.source.same_as(tensor) for load in statement.loads)


def _size(tensor: Tensor) -> int:
    return math.prod(map(int, tensor.shape))
