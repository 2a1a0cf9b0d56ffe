"""Write TIR statement by statement."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

import tvm
from tvm import tirx

from ..shapes.sizes import Extent, Size, expression_of, size_of, varies

Tensor: TypeAlias = tirx.Buffer  # a variable of TIR whose type has a shape
Kind = tirx.ForKind
HELD = "droplet.held"  # an annotation of scratch whose value comes from the sizes, not from data
_LARGEST_COUNT = 2**40 - 1  # as a mask, it tells TVM that a count is not negative


def index(value: int | tirx.Expr) -> tirx.Expr:
    return expression_of(value) if isinstance(value, int | Size) else value


def unravelled(position: tirx.Expr, shape: Sequence[Extent]) -> list[tirx.Expr]:
    """The indices of the element at a position in row-major order."""
    indices = []
    size: Extent = 1
    for axis, extent in reversed(list(enumerate(shape))):
        is_first = all(n == 1 for n in shape[:axis])
        step = index(position) // size
        indices.append(index(0) if extent == 1 else step if is_first else step % extent)
        size *= extent
    return indices[::-1]


def shape_of(tensor: Tensor) -> list[Extent]:
    return [size_of(size) for size in tensor.shape]


class Code:
    def __init__(self, lanes: int, features: Collection[str] = ()) -> None:
        self.lanes, self.features = lanes, features  # of the CPU that it is compiled for
        self.lane: tirx.Expr = index(0)  # inside `in_lanes`
        self._around_lanes: list[tirx.Stmt] = []
        self._scopes: list[list[tirx.Stmt]] = [[]]

    def finish(self) -> tirx.Stmt:
        return self._close()

    def scratch(self, shape: Sequence[Extent], dtype: str = "float32") -> Tensor:
        """It lasts to the end of the loop's step. LLVM keeps a small one in registers."""
        return self.allocate(tirx.decl_buffer([index(size) for size in shape], dtype, "scratch"))

    def allocate(self, tensor: Tensor) -> Tensor:
        self._scopes[-1].append(tirx.AllocBuffer(tensor))
        return tensor

    def vectors(self, count: int, dtype: str = "float32") -> Tensor:
        """Scratch inside `in_lanes`, whose last index is `lane`."""
        tensor = self.scratch((count, self.lanes), dtype)
        self._around_lanes.append(self._scopes[-1].pop())
        return tensor

    def let(self, value: tirx.Expr) -> tirx.Expr:
        name = tvm.ir.Var("value", value.ty)
        self._scopes[-1].append(tirx.Bind(name, value))
        return name

    def held(self, count: tirx.Expr) -> tirx.Expr:
        """A name that TVM cannot see through. Its simplifier takes minutes on nested quotients."""
        cell = tirx.decl_buffer([index(1)], "int64", "held")
        self._scopes[-1].append(tirx.AllocBuffer(cell, annotations={HELD: True}))
        self.store(cell, [0], index(count))
        return self.let(cell[0]) & _LARGEST_COUNT

    def place(self, position: tirx.Expr, shape: Sequence[Extent]) -> list[tirx.Expr]:
        """As `unravelled`, but worked out here and once, where that divides by sizes that vary."""
        if not varies(shape[1:]):
            return unravelled(position, shape)
        indices, rest = [], index(position)
        for extent in reversed(shape[1:]):
            whole, rest = (
                rest,
                rest if extent == 1 else self.held(tirx.truncdiv(rest, index(extent))),
            )
            indices.append(index(0) if extent == 1 else self.held(whole - rest * index(extent)))
        return [index(0) if shape[0] == 1 else rest, *reversed(indices)]

    def store(self, tensor: Tensor, at: Sequence[tirx.Expr], value: tirx.Expr) -> None:
        self._scopes[-1].append(tirx.BufferStore(tensor, value, list(map(index, at))))

    def prefetch(self, tensor: Tensor, offset: tirx.Expr, *, is_read_once: bool) -> None:
        """Into the second cache, or past it. An offset beyond the tensor does no harm."""
        element = tensor[(*[0] * (len(tensor.shape) - 1), offset)]
        self.prefetch_element(element, is_read_once=is_read_once)

    def prefetch_element(self, element: tirx.Expr, *, is_read_once: bool) -> None:
        address = tirx.address_of(element)
        call = tirx.call_intrin("void", "tirx.prefetch", address, 0, 0 if is_read_once else 2, 1)
        self._scopes[-1].append(tirx.Evaluate(call))

    def vector(self, start: int | tirx.Expr, length: int = 0) -> tirx.Expr:
        """The indices of one vector, by default of floats."""
        return tirx.Ramp(index(start), index(1), length or self.lanes)

    def spread(self, value: tirx.Expr) -> tirx.Expr:
        return tirx.Broadcast(value, self.lanes)

    @contextlib.contextmanager
    def loop(
        self, extent: int | tirx.Expr, kind: tirx.ForKind = Kind.SERIAL
    ) -> Iterator[tirx.Expr]:
        """One of a single step is left out."""
        if isinstance(extent, int) and extent == 1:
            yield index(0)
            return
        step = tvm.ir.Var("i", "int64")
        self._scopes.append([])
        yield step
        body = self._close()
        self._scopes[-1].append(tirx.For(step, index(0), index(extent), kind, body))

    @contextlib.contextmanager
    def loops(
        self, extents: Sequence[Extent], kind: tirx.ForKind = Kind.SERIAL
    ) -> Iterator[list[tirx.Expr]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent, kind)) for extent in extents]

    @contextlib.contextmanager
    def jobs(self, *extents: Extent) -> Iterator[list[tirx.Expr]]:
        """The cores get equal runs of these steps."""
        with self.loop(math.prod(extents), Kind.PARALLEL) as job:
            yield self.place(job, extents)

    @contextlib.contextmanager
    def when(self, condition: tirx.Expr | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        self._scopes.append([])
        yield
        body = self._close()
        self._scopes[-1].append(tirx.IfThenElse(condition, body, None))

    @contextlib.contextmanager
    def when_all(self, conditions: Sequence[tirx.Expr]) -> Iterator[None]:
        """Each is looked at only where those before it hold."""
        with contextlib.ExitStack() as stack:
            for condition in conditions:
                stack.enter_context(self.when(condition))
            yield

    def in_lanes(self, extent: Extent) -> Iterator[tirx.Expr]:
        """Each element of a row, for code that is written twice if the last vector is short."""
        whole, rest = extent // self.lanes, extent % self.lanes
        tail = (1, rest) if isinstance(rest, int) else (rest, 1)
        for first, count, width in (0, whole, self.lanes), (whole, *tail):
            if not any(isinstance(n, int) and n == 0 for n in (count, width)):
                with self.loop(count) as step:
                    self._around_lanes = self._scopes[-1]
                    with self.loop(width, Kind.VECTORIZED) as self.lane:
                        yield first * self.lanes + step * width + self.lane

    def in_tile(self, extent: int) -> Iterator[tirx.Expr]:
        """The same for a row in registers, whose vectors are all written out."""
        for first in range(0, extent, self.lanes):
            with self.loop(min(self.lanes, extent - first), Kind.VECTORIZED) as lane:
                yield first + lane

    def _close(self) -> tirx.Stmt:
        statements = self._scopes.pop() or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
