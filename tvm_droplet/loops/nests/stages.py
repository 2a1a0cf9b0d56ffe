"""Cut a kernel into perfect nests, inside the loops that must stay around several of them.

This is Allen and Kennedy's distribution of loops: statements stay together only where they depend
on each other both ways, or where they run in step and so can share their loads.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from ..code import Tensor, index
from ..loop_nest import nodes_of
from .affine import Loop, Range, expression, key, linear, quotients_in, range_of
from .dependences import Dependence, Kind, dependences_of
from .inequalities import ONE, Linear, unknowns
from .pivots import cut_at_pivots
from .sinking import sunk
from .statements import Reader, Statement, Unanalysable, without_indices
from .temporaries import untied

_MOST_STATEMENTS = 64  # every pair is tested
_SAMPLES = 1024
_UNKNOWN_STEPS = 16  # taken for a loop whose bounds come from data
_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


class Stage:
    """Statements with the same loops, of which the first `depth` stay as they are."""

    def __init__(self, statements: list[Statement], depth: int, found: list[Dependence]) -> None:
        first = statements[0]
        self.name = first.name
        self.outer, own = first.loops[:depth], first.loops[depth:]
        common = [
            form
            for form in first.constraints
            if all(form in x.constraints for x in statements) and not any(quotients_in(form))
        ]
        #: Of all its loops, with what its constraints cut off.
        self.ranges = _tightened({key(loop): loop.hull for loop in first.loops}, common)
        #: What else must hold, as forms that are at least 0.
        self.constraints = [x for x in common if (range_of(x, self.ranges) or (-1,))[0] < 0]
        #: Those of its own that have one step, and the others, to which `Arrangement`s refer.
        self.single = [loop for loop in own if self.steps(loop) == 1]
        self.loops = [loop for loop in own if loop not in self.single]
        self.statements = [_with_the_rest_as_conditions(x, common) for x in statements]
        renamed = dict(zip(statements, self.statements, strict=True))
        places = [first.loops.index(loop) for loop in self.loops]
        self.dependences = [
            x._replace(
                earlier=renamed[x.earlier],
                later=renamed[x.later],
                directions=tuple(x.directions[at] for at in places),
            )
            for x in found
            if x.earlier in renamed and x.later in renamed and not any(x.directions[:depth])
        ]

    def steps(self, loop: Loop) -> int:
        least, most = self.ranges[key(loop)] or (1, _UNKNOWN_STEPS)
        return max(most - least + 1, 0)

    @property
    def is_empty(self) -> bool:
        return not all(map(self.steps, self.statements[0].loops))

    @functools.cached_property
    def points(self) -> float:
        """About how often its statements run, in a call of the kernel."""
        rng, is_inside = np.random.default_rng(0), np.ones(_SAMPLES, bool)
        drawn = {x: rng.integers(r[0], r[1] + 1, _SAMPLES) for x, r in self.ranges.items() if r}
        for form in (x for x in self.constraints if drawn.keys() >= set(unknowns(x))):
            is_inside &= sum(form[x] * drawn[x] for x in unknowns(form)) >= -form.get(ONE, 0)
        volume = math.prod(map(self.steps, self.statements[0].loops))
        return volume * max(float(is_inside.mean()), 1 / _SAMPLES)

    @functools.cached_property
    def is_safe(self) -> bool:
        """Whether its values can be computed anywhere in its ranges, also where it does not run."""
        values = [[x.value, *x.conditions] for x in self.statements]
        divisors = [x.b for x in nodes_of(values, _DIVISIONS) if "int" in str(x.ty)]
        loads = [load for x in self.statements for load in (x.place, *x.loads)]
        is_inside = all(map(self.is_inside, loads))
        return is_inside and all(isinstance(x, tirx.IntImm) and x.value > 0 for x in divisors)

    def is_inside(self, load: TensorLoad) -> bool:
        """Whether it is within its tensor, anywhere in the ranges."""
        for at, size in zip(load.indices, load.source.shape, strict=True):
            reach = None if (form := linear(at)) is None else range_of(form, self.ranges)
            if reach is None or reach[0] < 0 or reach[1] >= int(size):
                return False
        return True


class Ordered(NamedTuple):
    """A loop around several stages."""

    loop: Loop
    parts: "list[Part]"
    #: The tensor through which one of its steps depends on another, if any does.
    carries: str | None


Part: TypeAlias = Stage | Ordered


@dataclass(frozen=True, eq=False)
class Nest:
    """A whole kernel."""

    func: tirx.PrimFunc
    parts: list[Part]
    scratch: list[Tensor]

    @staticmethod
    def of(func: tirx.PrimFunc) -> "Nest":
        """Raises `Unanalysable`."""
        return _analysed(tvm_ffi.StructuralKey(tirx.PrimFunc(func.params, func.body)))

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return list(stages_in(self.parts))

    @property
    def is_free(self) -> bool:
        """Whether it has only whole nests, each the one to write its tensors, in any order."""
        statements = [statement for stage in self.stages for statement in stage.statements]
        # A sum's start is a stage of its own, in the same block.
        writers = {(x.tensor, x.name) for x in statements}
        for stage in self.stages:
            is_ordered = any(
                x.kind is not Kind.UPDATE for x in stage.dependences if any(x.directions)
            )
            if stage.outer or stage.constraints or is_ordered or not stage.is_safe:
                return False
        outputs = [x for x in statements if any(map(x.tensor.same_as, self.func.params))]
        fresh = {x.tensor for x in outputs if not any(y.source.same_as(x.tensor) for y in x.loads)}
        return len(writers) == len({x.tensor for x in statements}) and all(
            x.tensor in fresh for x in outputs
        )

    @property
    def flop(self) -> float:
        return sum(x.points * sum(operations(s.value) for s in x.statements) for x in self.stages)


def stages_in(parts: Sequence[Part]) -> Iterator[Stage]:
    for part in parts:
        yield from [part] if isinstance(part, Stage) else stages_in(part.parts)


def operations(value: tirx.Expr) -> int:
    """Its arithmetic, without that of its indices."""
    kinds = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tvm.ir.Call, *_DIVISIONS
    return len(nodes_of(without_indices(value), kinds))


@functools.lru_cache(32)
def _analysed(kernel: tvm_ffi.StructuralKey) -> Nest:
    reader = Reader.read(kernel.key)
    statements, scratch = untied(reader.statements, reader.temporaries)
    if len(statements) > _MOST_STATEMENTS:
        raise Unanalysable(f"it has {len(statements)} stores, and the limit is {_MOST_STATEMENTS}")
    statements = cut_at_pivots(statements)
    return Nest(kernel.key, _distributed(statements, 0, dependences_of(statements)), scratch)


def _distributed(statements: list[Statement], depth: int, found: list[Dependence]) -> list[Part]:
    """The statements have their first `depth` loops in common."""
    inside = set(statements)
    own = [x for x in found if {x.earlier, x.later} <= inside and not any(x.directions[:depth])]
    parts: list[Part] = []
    for group in _in_step(_cycles(statements, own), own):
        if len({statement.loops for statement in group}) == 1:
            stage = Stage(group, depth, own)
            parts += [] if stage.is_empty else [stage]
        else:
            among = [x for x in own if x.earlier in group and x.later in group]
            carried = next((x.name for x in among if x.directions[depth]), None)
            if not carried and (moved := sunk(group, depth)):
                parts += _distributed(moved, depth, dependences_of(moved))
                continue
            inner = _distributed(group, depth + 1, own)
            parts.append(Ordered(group[0].loops[depth], inner, carried))
    return parts


def _cycles(statements: list[Statement], found: list[Dependence]) -> list[list[Statement]]:
    """The groups that depend on each other both ways, each after those that it depends on."""
    reaches = np.eye(len(statements), dtype=bool)
    for dependence in found:
        reaches[statements.index(dependence.earlier), statements.index(dependence.later)] = True
    for middle in range(len(statements)):
        reaches |= np.outer(reaches[:, middle], reaches[middle])
    groups, left = [], list(range(len(statements)))
    while left:
        ready = next(i for i in left if all(reaches[i, j] for j in left if reaches[j, i]))
        group = [j for j in left if reaches[j, ready]]
        groups.append([statements[j] for j in group])
        left = [j for j in left if j not in group]
    return groups


def _in_step(groups: list[list[Statement]], found: list[Dependence]) -> list[list[Statement]]:
    """Join neighbours with the same steps, unless one step of either depends on another."""
    joined = groups[:1]
    for group in groups[1:]:
        both = [*joined[-1], *group]
        pairs = {*itertools.product(joined[-1], group), *itertools.product(group, joined[-1])}
        is_alike = all((x.loops, x.guards) == (both[0].loops, both[0].guards) for x in both)
        if is_alike and not any(any(x.directions) for x in found if (x.earlier, x.later) in pairs):
            joined[-1] = both
        else:
            joined.append(group)
    return joined


def _tightened(
    ranges: dict[Hashable, Range | None], constraints: list[Linear]
) -> dict[Hashable, Range | None]:
    for form in constraints * 2:
        for unknown in unknowns(form):
            own, factor = ranges[unknown], form[unknown]
            rest = range_of({x: n for x, n in form.items() if x != unknown}, ranges)
            if own and rest and factor > 0:
                ranges[unknown] = max(own[0], -(rest[1] // factor)), own[1]
            elif own and rest:
                ranges[unknown] = own[0], min(own[1], rest[1] // -factor)
    return ranges


def _with_the_rest_as_conditions(statement: Statement, common: list[Linear]) -> Statement:
    rest = [expression(form) >= index(0) for form in statement.constraints if form not in common]
    return replace(statement, guards=(), conditions=(*rest, *statement.conditions))
