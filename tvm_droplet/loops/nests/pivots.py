"""Cut a loop in three, where one of its steps stores an element that all the others load.

The steps before that one, and those after it, may then run at once. Shortest paths are so, and
any row that is divided by one of its own elements.
"""

from collections.abc import Iterator
from dataclasses import replace

from .affine import key, linear, quotients_in
from .dependences import Kind, dependences_of
from .inequalities import Linear, difference
from .statements import Statement


def cut_at_pivots(statements: list[Statement]) -> list[Statement]:
    """They do the same, in the same order."""
    result = []
    for statement in statements:
        loop = statement.loops[-1] if statement.loops else None
        is_alone = sum(loop in other.loops for other in statements) == 1
        result += _cut(statement) if is_alone and _is_chained(statement) else [statement]
    return result


def _cut(statement: Statement) -> list[Statement]:
    for gap in _gaps(statement):
        before = _where(statement, difference({}, gap, -1))
        pivot = _where(statement, gap, difference({}, gap))
        after = _where(statement, difference(gap, {}, -1))
        if not _is_chained(before) and not _is_chained(after):
            return [before, pivot, after]
    return [statement]


def _gaps(statement: Statement) -> Iterator[Linear]:
    """How far the innermost loop's store has gone past an element that the loop keeps loading."""
    loop = key(statement.loops[-1])
    for load in (x for x in statement.loads if x.source.same_as(statement.tensor)):
        for stored, loaded in zip(statement.place.indices, load.indices, strict=True):
            moving, fixed = linear(stored), linear(loaded)
            if moving is not None and fixed is not None and loop not in fixed:
                gap = difference(moving, fixed)
                if gap.get(loop) == 1 and not any(quotients_in(gap)):
                    yield gap


def _where(statement: Statement, *guards: Linear) -> Statement:
    """In an innermost loop of its own."""
    loops = (*statement.loops[:-1], replace(statement.loops[-1]))
    return replace(statement, loops=loops, guards=(*statement.guards, *guards))


def _is_chained(statement: Statement) -> bool:
    """Whether the steps of its innermost loop depend on each other, and not just as a sum's do."""
    return statement.loops[-1].hull is not None and any(
        x.kind is not Kind.UPDATE and not any(x.directions[:-1])
        for x in dependences_of([statement])
    )
