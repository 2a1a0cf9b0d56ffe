"""How the loops of one stage run, and which such ways keep its dependences."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm.ir import TensorLoad

from ..loop_nest import nodes_of
from .affine import Variable, key, linear, quotients_in
from .dependences import Dependence, Kind, combining, operands_of
from .stages import Stage
from .statements import Statement

NO_LANES = -1


class Arrangement(NamedTuple):
    """Loops go by their positions among the stage's."""

    #: The loops over tiles, from the outside.
    order: tuple[int, ...]
    #: The steps of each loop that a tile has. They are written out, or lie along the lanes.
    tile: tuple[int, ...]
    lanes: int = NO_LANES
    #: Whether operands that the lanes run along are first copied into a dense panel.
    copies: bool = False
    #: Whether the cores share the outermost loop.
    is_shared: bool = False


def arrangements_from(stored: Iterable[Sequence[Any]]) -> tuple[Arrangement, ...]:
    """From what JSON has made of them."""
    return tuple(Arrangement(tuple(order), tuple(tile), *rest) for order, tile, *rest in stored)


class Rules:
    """What follows from a stage's reads and writes."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._positions = {key(loop): at for at, loop in enumerate(stage.loops)}
        self.combining = {x: combining(x) for x in stage.statements}
        self.uses = functools.cache(self._uses)
        self._places = {x: self.uses(x.place) for x in stage.statements}
        self._keepable = [x for x in stage.statements if self._has_a_place_of_its_own(x)]
        # A loop whose bounds come from data stays whole, inside the loops that they depend on.
        self._after = {
            at: self.uses(tvm.tirx.Add(loop.start, loop.end))
            for at, loop in enumerate(stage.loops)
            if loop.hull is None
        }
        self.whole = frozenset(self._after).union(*self._after.values())

    def allows(self, plan: Arrangement) -> bool:
        order, tile = plan.order, plan.tile
        if any(tile[at] > 1 for at in self.whole) or (
            plan.lanes != NO_LANES and tile[plan.lanes] < 2
        ):
            return False
        for at, outer in self._after.items():
            if any(order.index(other) > order.index(at) for other in outer):
                return False
        if plan.is_shared and not (order and self.is_independent(order[0])):
            return False
        kept = self.kept(plan)[1]
        is_sound = all(self._keeps(plan, x, kept) for x in self.stage.dependences)
        return is_sound and (not plan.copies or any(self.copied(plan)))

    def reorders_sums(self, plan: Arrangement) -> bool:
        """Whether the terms of a sum of floats meet in another order, and so round otherwise."""
        for statement, combine in self.combining.items():
            if combine is tvm.tirx.Add and "float" in str(statement.value.ty):
                terms = [at for at in plan.order if at not in self._places[statement]]
                is_tiled = any(plan.tile[at] > 1 for at in terms[:-1])
                if is_tiled or terms != sorted(terms) or self.has_partial_sums(plan, statement):
                    return True
        return False

    def is_independent(self, loop: int) -> bool:
        """Whether its steps can run at the same time."""
        is_free = not any(x.directions[loop] for x in self.stage.dependences)
        return is_free and loop not in self._after

    def kept(self, plan: Arrangement) -> tuple[int, list[Statement]]:
        """The statements whose elements stay in registers, and from which level inwards."""
        levels = {}
        for statement in self._keepable:
            moving = [level for level, at in enumerate(plan.order) if at in self._places[statement]]
            level = max(moving, default=-1) + 1
            is_others = plan.is_shared and plan.order[0] not in self._places[statement]
            if level < len(plan.order) and not is_others:
                levels[statement] = level
        level = max(levels.values(), default=len(plan.order))
        kept = [x for x in levels if self._may_wait(plan, x, level)]
        return (level if kept else len(plan.order)), kept

    def has_partial_sums(self, plan: Arrangement, statement: Statement) -> bool:
        """Whether each lane needs a result of its own, for all have the same element."""
        return plan.lanes != NO_LANES and plan.lanes not in self._places[statement]

    def copied(self, plan: Arrangement) -> Iterator[tuple[int, TensorLoad]]:
        """The loads that gain from a panel, each with the level before which that is made."""
        if not self.stage.is_safe:
            return
        changed = {x.earlier.tensor for x in self.stage.dependences if x.kind is Kind.FLOW}
        for load in operands_of(self.stage.statements):
            used = self.uses(load)
            level = next((n for n, at in enumerate(plan.order) if at not in used), None)
            if not level or used & self.whole or load.source in changed:
                continue
            if plan.lanes in plan.order[:level] and used.difference(plan.order[:level]):
                yield level, load

    def _keeps(self, plan: Arrangement, dependence: Dependence, kept: list[Statement]) -> bool:
        signs, statement = dependence.directions, dependence.earlier
        if dependence.kind is Kind.UPDATE and self.combining[statement]:
            # Any order will do, but two lanes must not store to one element.
            if self.has_partial_sums(plan, statement):
                level = self.kept(plan)[0]
                return statement in kept and plan.lanes in plan.order[level:]
            return [at for at, sign in enumerate(signs) if sign] != [plan.lanes]
        for at in plan.order:
            if signs[at] < 0:
                return False
            if signs[at] > 0 and plan.tile[at] == 1:
                return True
        # The two steps may be in one tile. Its rows run in order, and its lanes at once.
        return [at for at, sign in enumerate(signs) if sign] != [plan.lanes]

    def _may_wait(self, plan: Arrangement, statement: Statement, level: int) -> bool:
        """Whether nothing else needs its results before the loops from this level on have ended."""
        if self.has_partial_sums(plan, statement) and not (
            self.combining[statement] and plan.lanes in plan.order[level:]
        ):
            return False
        apart = [at for at in plan.order[:level] if plan.tile[at] == 1]
        return all(
            any(x.directions[at] for at in apart)
            for x in self.stage.dependences
            if x.kind is Kind.FLOW and x.earlier is statement
        )

    def _has_a_place_of_its_own(self, statement: Statement) -> bool:
        """Whether it alone stores to its tensor, with one index for each loop that moves it."""
        if sum(x.tensor.same_as(statement.tensor) for x in self.stage.statements) > 1:
            return False
        forms = [linear(at) for at in statement.place.indices]
        is_plain = all(form is not None and not any(quotients_in(form)) for form in forms)
        is_direct = all(len(self.uses(at)) <= 1 for at in statement.place.indices)
        return is_plain and is_direct and self.stage.is_inside(statement.place)

    def _uses(self, value: tvm.tirx.Expr) -> frozenset[int]:
        found = (self._positions.get(Variable(var)) for var in nodes_of(value, tvm.ir.Var))
        return frozenset(at for at in found if at is not None)
