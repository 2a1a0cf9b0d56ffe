"""Whether the values that an output had before a call can matter, on any data.

A shadow of the kernel runs its loops without any data, and only marks which elements have been
stored. A store that depends on data may not happen, and a load that does may be of any element.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from ..loops.code import Code, Tensor, index
from ..loops.loop_nest import nodes_of, uses
from ..loops.nests.affine import expression
from ..loops.nests.statements import Reader, Statement


def former_values_matter(func: tirx.PrimFunc, tensor: Tensor) -> bool:
    """Raises `Unanalysable`."""
    statements = [
        statement
        for statement in _with_joined_branches(Reader.read(func).statements)
        if any(x.source.same_as(tensor) for x in (statement.place, *statement.loads))
    ]
    shadow, size = _Shadow(tensor), math.prod(map(int, tensor.shape))
    shadow.write(statements, 0)
    own = tirx.PrimFunc([shadow.marks, shadow.counts], shadow.code.finish())
    marks = tvm.runtime.tensor(np.zeros(size, "int8"))
    counts = tvm.runtime.tensor(np.array([size, 0], "int64"))
    tvm.tirx.build(own.with_attr("global_symbol", "shadow"), "llvm")["shadow"](marks, counts)
    return bool(counts.numpy().any())


class _Shadow:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.code = tensor, Code(1)
        self.marks = tirx.decl_buffer([index(math.prod(map(int, tensor.shape)))], "int8", "marks")
        #: The elements that have not been stored yet, and whether one of them has been loaded.
        self.counts = tirx.decl_buffer([index(2)], "int64", "counts")
        self._steps: dict[tvm.ir.Var, tirx.Expr] = {}

    def write(self, statements: Sequence[Statement], depth: int) -> None:
        for loops, group in groupby(statements, lambda x: x.loops[depth : depth + 1]):
            if not loops:
                for statement in group:
                    self._statement(statement)
            elif (loop := loops[0]).hull is None:  # its bounds come from data
                self.write(list(group), depth + 1)
            else:
                start = self._placed(loop.start)
                with self.code.loop(self._placed(loop.end) - start) as step:
                    self._steps[loop.var] = start + step
                    self.write(list(group), depth + 1)

    def _statement(self, statement: Statement) -> None:
        open_loops = [loop.var for loop in statement.loops if loop.hull is None]

        def is_known(value: object) -> bool:
            return not nodes_of(value, TensorLoad) and not any(uses(value, x) for x in open_loops)

        tests = [*(expression(x) >= index(0) for x in statement.guards), *statement.conditions]
        with self.code.when_all([self._placed(x) for x in tests if is_known(x)]):
            for value in (statement.value, *statement.place.indices, *statement.conditions):
                for path, load in _loads(value, []):
                    if load.source.same_as(self._tensor):
                        with self.code.when_all([self._placed(x) for x in path if is_known(x)]):
                            self._load(load.indices if is_known(list(load.indices)) else None)
            is_sure = not open_loops and is_known([*tests, *statement.place.indices])
            if is_sure and statement.tensor.same_as(self._tensor):
                at, inside = self._position(statement.place.indices)
                with self.code.when_all([*inside, self.marks[at] == tirx.const(0, "int8")]):
                    self.code.store(self.marks, [at], tirx.const(1, "int8"))
                    self.code.store(self.counts, [0], self.counts[index(0)] - index(1))

    def _load(self, indices: Sequence[tirx.Expr] | None) -> None:
        tests = [self.counts[index(0)] > index(0)]
        if indices is not None:
            at, inside = self._position(indices)
            tests += [*inside, self.marks[at] == tirx.const(0, "int8")]
        with self.code.when_all(tests):
            self.code.store(self.counts, [1], index(1))

    def _position(self, indices: Sequence[tirx.Expr]) -> tuple[tirx.Expr, list[tirx.Expr]]:
        """Among the marks, and the tests of whether it is inside the tensor."""
        pairs = [
            (self._placed(at), index(int(n)))
            for at, n in zip(indices, self._tensor.shape, strict=True)
        ]
        flat = functools.reduce(lambda total, pair: total * pair[1] + pair[0], pairs, index(0))
        return flat, [tirx.And(at >= index(0), at < size) for at, size in pairs]

    def _placed(self, value: tirx.Expr) -> tirx.Expr:
        return tvm_ffi.structural_map(value, (tvm.ir.Var, lambda x: self._steps.get(x, x)))


def _loads(value: tirx.Expr, path: list[tirx.Expr]) -> Iterator[tuple[list[tirx.Expr], TensorLoad]]:
    """Each with the conditions under which it is made."""
    calls = nodes_of(value, tvm.ir.Call)
    if not (choices := [x for x in calls if "if_then_else" in str(x.op.name)]):
        yield from ((path, load) for load in nodes_of(value, TensorLoad))
        return
    outermost = choices[-1]
    condition, then, otherwise = outermost.args
    yield from _loads(condition, path)
    yield from _loads(then, [*path, condition])
    yield from _loads(otherwise, [*path, tirx.Not(condition)])
    # A load of something else stands for it, so that what it is part of still depends on data.
    other = tirx.decl_buffer((), str(outermost.ty), "other")[()]
    rule = tvm.ir.Call, lambda x: other if x.same_as(outermost) else x
    yield from _loads(tvm_ffi.structural_map(value, rule), path)


def _with_joined_branches(statements: list[Statement]) -> list[Statement]:
    """Where both branches of a condition store to an element, one more statement surely does."""
    result: list[Statement] = []
    for statement in statements:
        result.append(statement)
        while any(_are_branches(earlier, result[-1]) for earlier in result):
            last = result[-1]
            nothing = tirx.const(0, str(last.value.ty))
            result.append(replace(last, conditions=last.conditions[:-1], value=nothing))
    return result


def _are_branches(then: Statement, otherwise: Statement) -> bool:
    if not then.conditions or (then.loops, then.guards) != (otherwise.loops, otherwise.guards):
        return False
    opposite = [*then.conditions[:-1], tirx.Not(then.conditions[-1])]
    return tvm_ffi.structural_equal(
        [then.place, opposite], [otherwise.place, list(otherwise.conditions)]
    )
