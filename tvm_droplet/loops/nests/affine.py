"""Indices and conditions as linear forms, whose unknowns are loops and quotients."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import tvm
from tvm import tirx

from ..code import index
from .inequalities import ONE, Linear, combined, difference, unknowns

#: The least and the greatest value.
Range: TypeAlias = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Loop:
    name: str
    var: tvm.ir.Var  # of 64 bits
    #: Its first value, and that after its last.
    start: tirx.Expr
    end: tirx.Expr
    #: The same, as forms that are at least 0. Bounds that come from data have none.
    bounds: tuple[Linear, ...]
    #: Over all steps of the loops around it, unless its bounds come from data.
    hull: Range | None


class Quotient(NamedTuple):
    """Rounded down."""

    terms: frozenset[tuple[Hashable, int]]
    divisor: int


def linear(value: tirx.Expr) -> Linear | None:
    """Its unknowns are variables, and quotients of such forms. `None` for any other value."""
    if isinstance(value, tirx.IntImm):
        return combined((int(value.value), {ONE: 1}))
    if str(value.ty) not in ("int32", "int64"):  # narrower and unsigned ones are meant to wrap
        return None
    if isinstance(value, tvm.ir.Var):
        return {Variable(value): 1}
    if isinstance(value, tirx.Cast):
        return linear(value.value)
    if not isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        return None
    if (a := linear(value.a)) is None or (b := linear(value.b)) is None:
        return None
    return _applied(value, a, b)


class Variable:
    """A key for one of TVM's, whose ``==`` would make an expression."""

    def __init__(self, var: tvm.ir.Var) -> None:
        self.var, self._hash = var, hash(var)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self._hash == other._hash


def _applied(operation: tirx.Expr, a: Linear, b: Linear) -> Linear | None:
    if isinstance(operation, tirx.Add | tirx.Sub):
        return combined((1, a), (1 if isinstance(operation, tirx.Add) else -1, b))
    if isinstance(operation, tirx.Mul):
        a, b = (b, a) if unknowns(b) else (a, b)
        return None if unknowns(b) else combined((b.get(ONE, 0), a))
    if unknowns(b) or (divisor := b.get(ONE, 0)) < 1:
        return None
    quotient: Linear = a if divisor == 1 else {Quotient(frozenset(a.items()), divisor): 1}
    is_quotient = isinstance(operation, tirx.FloorDiv)
    return quotient if is_quotient else combined((1, a), (-divisor, quotient))


def inequalities_of(condition: tirx.Expr) -> list[Linear] | None:
    """Forms that are all at least 0 just where it holds, if there are such."""
    if isinstance(condition, tirx.IntImm):
        return [] if condition.value else [{ONE: -1}]
    is_negated = isinstance(condition, tirx.Not)
    test = condition.a if is_negated else condition
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE | tirx.EQ):
        return None
    if (a := linear(test.a)) is None or (b := linear(test.b)) is None:
        return None
    if isinstance(test, tirx.EQ):
        return None if is_negated else [difference(a, b), difference(b, a)]
    small, large = (a, b) if isinstance(test, tirx.LT | tirx.LE) else (b, a)
    form = difference(large, small, -isinstance(test, tirx.LT | tirx.GT))
    return [difference({}, form, -1) if is_negated else form]


def expression(form: Linear, values: Mapping[Hashable, tirx.Expr] | None = None) -> tirx.Expr:
    """In 64 bits. `values` may stand for some of its variables."""

    def term(unknown: Hashable) -> tirx.Expr:
        if isinstance(unknown, Quotient):
            return expression(dict(unknown.terms), values) // index(unknown.divisor)
        assert isinstance(unknown, Variable)
        return (values or {}).get(unknown, unknown.var)

    terms = (term(unknown) * index(form[unknown]) for unknown in unknowns(form))
    return functools.reduce(lambda a, b: a + b, terms, index(form.get(ONE, 0)))


def range_of(form: Linear, ranges: Mapping[Hashable, Range | None]) -> Range | None:
    """`None` if one of its variables has none."""
    least = most = form.get(ONE, 0)
    for unknown in unknowns(form):
        if isinstance(unknown, Quotient):
            whole = range_of(dict(unknown.terms), ranges)
            own = whole and (whole[0] // unknown.divisor, whole[1] // unknown.divisor)
        else:
            own = ranges.get(unknown)
        if own is None:
            return None
        low, high = sorted(form[unknown] * end for end in own)
        least, most = least + low, most + high
    return least, most


def without_needless_quotients(form: Linear, ranges: Mapping[Hashable, Range | None]) -> Linear:
    """As in ``(n i + j) // n``, by which a flat index is taken apart again."""
    parts: list[tuple[int, Linear]] = []
    for unknown, factor in form.items():
        own: Linear = {unknown: 1}
        if isinstance(unknown, Quotient):
            terms, divisor = (
                without_needless_quotients(dict(unknown.terms), ranges),
                unknown.divisor,
            )
            whole = {x: n // divisor for x, n in terms.items() if n % divisor == 0}
            rest = range_of({x: n for x, n in terms.items() if x not in whole}, ranges)
            if rest and rest[0] // divisor == rest[1] // divisor:
                own = combined((1, whole), (rest[0] // divisor, {ONE: 1}))
        parts.append((factor, own))
    return combined(*parts)


def quotients_in(form: Linear) -> Iterator[Quotient]:
    for unknown in form:
        if isinstance(unknown, Quotient):
            yield unknown
            yield from quotients_in(dict(unknown.terms))


def key(loop: Loop) -> Hashable:
    return Variable(loop.var)
