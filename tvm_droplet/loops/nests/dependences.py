"""Which steps of a kernel touch the same element, so that their order matters.

The test errs only to the safe side: an index that is no linear form may be any.
"""

import enum
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from .affine import key, linear, quotients_in
from .inequalities import ONE, Linear, combined, difference, may_hold
from .statements import Statement, shared_loops

_GROWING = tirx.Add, tirx.Max, tirx.Min


class Kind(enum.Enum):
    #: The earlier step stores what the later one loads, or stores over.
    FLOW = enum.auto()
    #: The earlier step loads what the later one stores over.
    ANTI = enum.auto()
    #: Both are one statement's steps, which store to an element and at most load that same one.
    UPDATE = enum.auto()


class Dependence(NamedTuple):
    earlier: Statement
    later: Statement
    kind: Kind
    #: For each loop around both: whether the later step's value is larger (1), equal or smaller.
    directions: tuple[int, ...]
    name: str  # of the tensor


def dependences_of(statements: Sequence[Statement]) -> list[Dependence]:
    found: dict[Dependence, None] = {}
    for (first, a), (second, b) in itertools.product(enumerate(statements), repeat=2):
        for kind, one, other in _conflicts(a, b):
            for directions in _directions(a, one, b, other):
                if any(directions) or first < second:
                    found[Dependence(a, b, kind, directions, str(one.source.name))] = None
    return list(found)


def combining(statement: Statement) -> type | None:
    """`Add`, `Max` or `Min`, if it does that to its own element, and so in any order."""
    own = [load for load in statement.loads if is_place(statement, load)]
    if len(own) != 1 or str(statement.value.ty) == "bool":
        return None
    return next((kind for kind in _GROWING if _grows(statement, statement.value, kind)), None)


def is_place(statement: Statement, load: TensorLoad) -> bool:
    """Whether it is the element that the statement stores to."""
    is_same_tensor = load.source.same_as(statement.tensor)
    return is_same_tensor and tvm_ffi.structural_equal(load.indices, statement.place.indices)


def operands_of(statements: Sequence[Statement]) -> list[TensorLoad]:
    """What they load beside their own places, each once."""
    return _distinct([x for s in statements for x in s.loads if not is_place(s, x)])


def _grows(statement: Statement, value: tirx.Expr, kind: type[tirx.Expr]) -> bool:
    if isinstance(value, TensorLoad):
        return is_place(statement, value)
    if kind is tirx.Add and isinstance(value, tirx.Sub):
        # TVM tells LLVM that unsigned numbers never wrap, as a part of such a difference may.
        return "uint" not in str(value.ty) and _grows(statement, value.a, kind)
    return isinstance(value, kind) and any(_grows(statement, x, kind) for x in (value.a, value.b))


def _conflicts(a: Statement, b: Statement) -> Iterator[tuple[Kind, TensorLoad, TensorLoad]]:
    """The accesses of an earlier and of a later step to one tensor, of which one is a store."""
    if a.tensor.same_as(b.tensor):
        yield Kind.UPDATE if a is b else Kind.FLOW, a.place, b.place
    for load in _distinct(b.loads):
        if load.source.same_as(a.tensor) and not (a is b and is_place(a, load)):
            yield Kind.FLOW, a.place, load
    for load in _distinct(a.loads):
        if load.source.same_as(b.tensor) and not (a is b and is_place(a, load)):
            yield Kind.ANTI, load, b.place


def _distinct(loads: list[TensorLoad]) -> list[TensorLoad]:
    return list({tvm_ffi.StructuralKey(load): load for load in loads}.values())


def _directions(
    a: Statement, one: TensorLoad, b: Statement, other: TensorLoad
) -> Iterator[tuple[int, ...]]:
    """Those in which a step of `b` can come no sooner than one of `a`, at the same element."""
    pairs = [(linear(i), linear(j)) for i, j in zip(one.indices, other.indices, strict=True)]
    known = [(i, j) for i, j in pairs if i is not None and j is not None]
    zeros = [difference(_on_side(i, 0), _on_side(j, 1)) for i, j in known]
    forms = [
        _on_side(form, side)
        for side, statement in enumerate((a, b))
        for form in _with_quotients(statement.constraints, [pair[side] for pair in known])
    ]
    steps: list[Linear] = [{(key(x), 1): 1, (key(x), 0): -1} for x in shared_loops([a, b])]

    def extended(start: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        chosen = list(zip(start, steps, strict=False))
        equal = [step for sign, step in chosen if not sign]
        apart = [combined((sign, step), (-1, {ONE: 1})) for sign, step in chosen if sign]
        if not may_hold(zeros + equal, forms + apart):
            return
        if len(start) == len(steps):
            yield start
            return
        for sign in (0, 1, -1) if any(start) else (0, 1):
            yield from extended((*start, sign))

    return extended(())


def _with_quotients(constraints: list[Linear], indices: list[Linear]) -> Iterator[Linear]:
    """The constraints, and what defines the quotients in all these forms."""
    yield from constraints
    for quotient in {x for form in (*constraints, *indices) for x in quotients_in(form)}:
        remainder = difference(dict(quotient.terms), {quotient: quotient.divisor})
        yield remainder
        yield difference({}, remainder, quotient.divisor - 1)


def _on_side(form: Linear, side: int) -> Linear:
    """With unknowns of its own for the earlier and for the later step."""
    renamed: dict[Hashable, int] = {(x if x == ONE else (x, side)): n for x, n in form.items()}
    return renamed
