"""Write the loops of a kernel under a plan."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from ...cpu.cpu import Cpu
from ..code import Code, Kind, Tensor, index
from ..loop_nest import opaque_block
from .affine import Loop, Variable, expression, key
from .arrangement import NO_LANES, Arrangement, Rules
from .cost import lanes_of
from .dependences import is_place
from .inequalities import Linear, unknowns
from .options import NestPlan, is_shared
from .stages import Nest, Ordered, Part, Stage
from .statements import Statement
from .tiles import Span, Spans, TileLoop, shared_steps

#: For each of a stage's loops that it has, the offset within a tile.
_Offsets = Mapping[int, tirx.Expr]


def written(nest: Nest, plan: NestPlan, cpu: Cpu) -> tirx.Stmt:
    """The body of `nest.func`."""
    code, plans = Code(cpu.lanes()), dict(zip(nest.stages, plan, strict=True))
    for tensor in nest.scratch:
        code.allocate(tensor)

    def write(part: Part, around: Spans) -> None:
        if isinstance(part, Stage):
            _StageWriter(code, Rules(part), plans[part], cpu).write(around)
            return
        for span in _steps_of(
            code, part, around, cpu.cores if not around and is_shared(part, cpu) else 1
        ):
            for inner in part.parts:
                write(inner, {**around, key(part.loop): span})

    for part in nest.parts:
        write(part, {})
    return opaque_block("root", code.finish())


def _steps_of(code: Code, part: Ordered, around: Spans, cores: int) -> Iterator[Span]:
    if cores == 1:
        yield from _as_written(code, part.loop, around)
        return
    least, most = part.loop.hull or (0, 0)
    with shared_steps(code, most - least + 1, cores, by_turns=True) as step:
        yield Span(step + index(least))


def _as_written(code: Code, loop: Loop, around: Spans) -> Iterator[Span]:
    starts = {unknown: span.start for unknown, span in around.items()}
    start, end = _at(loop.start, starts), _at(loop.end, starts)
    with code.loop(end - start) as step:
        yield Span(start + step)


def _at(value: tirx.Expr, values: Mapping[Hashable, tirx.Expr]) -> tirx.Expr:
    return tvm_ffi.structural_map(value, (tvm.ir.Var, lambda var: values.get(Variable(var), var)))


class _Held(NamedTuple):
    """Scratch that stands for a tensor's elements."""

    tensor: Tensor
    #: The loops along its axes. For those that are open it has one tile, and else their range.
    loops: Sequence[int]
    is_open: frozenset[int]


class _StageWriter:
    def __init__(self, code: Code, rules: Rules, plan: Arrangement, cpu: Cpu) -> None:
        self._code, self._rules, self._plan, self._cores = code, rules, plan, cpu.cores
        self._stage, self._lanes = rules.stage, lanes_of(rules, cpu)
        self._keys = [key(loop) for loop in self._stage.loops]
        self._level, self._kept = rules.kept(plan)
        self._copied = list(rules.copied(plan)) if plan.copies else []
        self._sums: dict[Statement, _Held] = {}
        self._panels: dict[tvm_ffi.StructuralKey, _Held] = {}
        # The loops' bounds see to a constraint, unless it may cut through a tile.
        inexact = {
            self._keys[at]
            for at, loop in enumerate(self._stage.loops)
            if plan.tile[at] > 1 or loop.hull is None
        }
        self._cutting = [x for x in self._stage.constraints if not inexact.isdisjoint(x)]
        # One that is the same in all steps of a sum only has to choose among its results.
        summed = {self._keys[at] for at in plan.order[self._level :]}
        for statement in self._kept:  # the rows of a tile may be such steps too
            own = rules.uses(statement.place)
            summed |= {x for at, x in enumerate(self._keys) if at not in own and plan.tile[at] > 1}
        self._late = [x for x in self._cutting if summed.isdisjoint(x) and self._stage.is_safe]

    def write(self, around: Spans) -> None:
        stage = self._stage
        firsts = {key(x): Span(index((stage.ranges[key(x)] or (0,))[0])) for x in stage.single}
        spans = {**around, **firsts}
        starts = {unknown: span.start for unknown, span in spans.items()}
        tests = [
            expression(form, starts) >= index(0)
            for form in stage.constraints
            if starts.keys() >= set(unknowns(form))
        ]
        for loop in stage.outer:  # its range may be narrower than the loop
            if (own := stage.ranges[key(loop)]) and own != loop.hull:
                tests += [starts[key(loop)] >= index(own[0]), starts[key(loop)] <= index(own[1])]
        with self._code.when(tirx.all(*tests) if tests else True):
            self._loops(0, spans)

    def _loops(self, level: int, spans: Spans) -> None:
        for load in (load for own, load in self._copied if own == level):
            self._copy(load, level, spans)
        if level == self._level:
            for statement in self._kept:
                self._begin_sums(statement, spans)
        if level == len(self._plan.order):
            self._tile(spans, self._cutting)
        elif level == len(self._plan.order) - 1:
            self._innermost(level, spans)
        else:
            for span in self._spans(level, spans):
                self._loops(level + 1, {**spans, self._keys[self._plan.order[level]]: span})
        if level == self._level:
            for statement in self._kept:
                self._end_sums(statement, spans)

    def _spans(self, level: int, spans: Spans) -> Iterator[Span]:
        at = self._plan.order[level]
        if (loop := self._stage.loops[at]).hull is None:
            return _as_written(self._code, loop, spans)
        tiles = TileLoop(self._code, self._stage, loop, self._plan.tile[at], spans)
        return tiles.shared_tiles(self._cores) if self._is_shared(level) else tiles.tiles()

    def _innermost(self, level: int, spans: Spans) -> None:
        at = self._plan.order[level]
        loop, own = self._stage.loops[at], self._keys[at]
        if loop.hull is None or self._is_shared(level):
            for span in self._spans(level, spans):
                self._tile({**spans, own: span}, self._cutting)
            return
        tiles = TileLoop(self._code, self._stage, loop, self._plan.tile[at], spans)
        others = [form for form in self._cutting if own not in form]
        for span, is_cut in tiles.tiles_by_cut([x for x in self._cutting if own in x]):
            self._tile({**spans, own: span}, self._cutting if is_cut else others)

    def _is_shared(self, level: int) -> bool:
        return level == 0 and self._plan.is_shared

    def _tile(self, spans: Spans, cutting: Sequence[Linear]) -> None:
        """Row by row and vector by vector, each with all the statements."""
        for rows in self._rows(spans, self._plan.order):
            for first, width in self._vectors(spans, self._plan.order):
                for statement in self._stage.statements:
                    late = self._late if statement in self._kept else ()
                    tests = [expression(x) >= index(0) for x in cutting if x not in late]
                    tests += statement.conditions
                    self._statement(statement, tests, spans, rows, (first, width))

    def _statement(
        self,
        statement: Statement,
        tests: list[tirx.Expr],
        spans: Spans,
        rows: _Offsets,
        vector: tuple[int, int],
    ) -> None:
        by_lane = [self._plan.lanes in self._rules.uses(test) for test in tests]
        selects = any(by_lane) and statement in self._kept and self._stage.is_safe
        kind = Kind.SERIAL if any(by_lane) and not selects else Kind.VECTORIZED
        with self._code.loop(vector[1], kind) as lane:
            offsets = {**rows, self._plan.lanes: lane + index(vector[0])}
            place, value, *own = (
                self._value(statement, x, spans, offsets)
                for x in (statement.place, statement.value, *tests)
            )
            if selects:
                value, own = tirx.Select(functools.reduce(tirx.And, own), value, place), []
            with self._code.when_all(own):
                self._code.store(place.source, place.indices, value)

    def _value(
        self, statement: Statement, value: tirx.Expr, spans: Spans, offsets: _Offsets
    ) -> tirx.Expr:
        """At one step of a tile, with scratch for what has some."""

        def from_scratch(load: TensorLoad) -> tirx.Expr:
            if statement in self._kept and is_place(statement, load):
                return self._element(self._sums[statement], spans, offsets)
            panel = self._panels.get(tvm_ffi.StructuralKey(load)) if self._panels else None
            return self._element(panel, spans, offsets) if panel else load

        def eagerly(call: tvm.ir.Call) -> tirx.Expr:
            """TVM would take a vector apart for a condition that differs among its lanes."""
            is_choice = "if_then_else" in str(call.op.name) and self._stage.is_safe
            return tirx.Select(*call.args) if is_choice else call

        rules = [(TensorLoad, from_scratch), (tvm.ir.Call, eagerly)]
        return self._placed(tvm_ffi.structural_map(value, rules), spans, offsets)

    def _placed(self, value: tirx.Expr, spans: Spans, offsets: _Offsets) -> tirx.Expr:
        values = {unknown: span.start for unknown, span in spans.items()}
        for at, offset in offsets.items():
            if at != NO_LANES and self._keys[at] in values:
                values[self._keys[at]] += offset
        return _at(value, values)

    def _begin_sums(self, statement: Statement, spans: Spans) -> None:
        plan, used = self._plan, self._rules.uses(statement.place)
        is_partial = self._rules.has_partial_sums(plan, statement)
        spans = (
            {**spans, self._keys[plan.lanes]: Span(index(0), self._width)} if is_partial else spans
        )
        loops = self._lanes_last(used | ({plan.lanes} - {NO_LANES}))
        sums = self._sums[statement] = self._held(statement.place, loops, frozenset(loops), spans)
        for offsets in self._elements(spans, loops):
            first = self._placed(statement.place, spans, offsets)
            if is_partial and self._rules.combining[statement] is tirx.Add:
                first = tirx.const(0, str(first.ty))
            self._code.store(sums.tensor, self._element(sums, spans, offsets).indices, first)

    def _end_sums(self, statement: Statement, spans: Spans) -> None:
        sums, lanes = self._sums[statement], self._plan.lanes
        is_partial = self._rules.has_partial_sums(self._plan, statement)
        tests = [expression(form) >= index(0) for form in self._late]
        for offsets in self._elements(
            spans, [x for x in sums.loops if not is_partial or x != lanes]
        ):
            place = self._placed(statement.place, spans, offsets)
            if is_partial:
                combine = self._rules.combining[statement]
                assert combine is not None
                value = combine(place, self._across_lanes(sums, spans, offsets, combine))
            else:
                value = self._element(sums, spans, offsets)
            if tests:
                is_inside = self._placed(functools.reduce(tirx.And, tests), spans, offsets)
                value = tirx.Select(is_inside, value, place)
            self._code.store(place.source, place.indices, value)

    def _across_lanes(self, sums: _Held, spans: Spans, rows: _Offsets, combine: type) -> tirx.Expr:
        """Fold the partial results by halves."""

        def part(lane: tirx.Expr) -> TensorLoad:
            return self._element(sums, spans, {**rows, self._plan.lanes: lane})

        count = self._width
        while count > 1:
            # Whole vectors go first, so that each stays in its register.
            moved = (count % self._lanes or self._lanes) if count > self._lanes else count // 2
            with self._code.loop(moved, Kind.VECTORIZED) as lane:
                total = combine(part(lane), part(lane + index(count - moved)))
                self._code.store(sums.tensor, part(lane).indices, total)
            count -= moved
        return part(index(0))

    def _copy(self, load: TensorLoad, level: int, spans: Spans) -> None:
        loops, is_open = (
            self._lanes_last(self._rules.uses(load)),
            frozenset(self._plan.order[:level]),
        )
        panel = self._panels[tvm_ffi.StructuralKey(load)] = self._held(load, loops, is_open, spans)
        inner = [at for at in loops if at not in is_open]
        with self._code.loops([self._stage.steps(self._stage.loops[at]) for at in inner]) as steps:
            own = {
                self._keys[at]: Span(x + self._least(at))
                for at, x in zip(inner, steps, strict=True)
            }
            spans = {**spans, **own}
            for offsets in self._elements(spans, loops):
                at = self._element(panel, spans, offsets).indices
                self._code.store(panel.tensor, at, self._placed(load, spans, offsets))

    def _held(
        self, load: TensorLoad, loops: Sequence[int], is_open: frozenset[int], spans: Spans
    ) -> _Held:
        shape = [
            spans[self._keys[at]].size
            if at in is_open
            else self._stage.steps(self._stage.loops[at])
            for at in loops
        ]
        if loops and loops[-1] == self._plan.lanes:  # rows that begin where vectors do
            shape[-1] += -shape[-1] % self._lanes
        return _Held(self._code.scratch(shape or [1], str(load.ty)), loops, is_open)

    def _element(self, held: _Held, spans: Spans, offsets: _Offsets) -> TensorLoad:
        indices = [
            offsets[at]
            if at in held.is_open
            else spans[self._keys[at]].start + offsets[at] - self._least(at)
            for at in held.loops
        ]
        return held.tensor[tuple(indices or [index(0)])]

    def _elements(self, spans: Spans, loops: Sequence[int]) -> Iterator[_Offsets]:
        """All steps of these loops in a tile, in vectors."""
        for rows in self._rows(spans, loops):
            for first, width in self._vectors(spans, loops):
                with self._code.loop(width, Kind.VECTORIZED) as lane:
                    yield {**rows, self._plan.lanes: lane + index(first)}

    def _rows(self, spans: Spans, loops: Sequence[int]) -> Iterator[_Offsets]:
        rows = [at for at in loops if at != self._plan.lanes]
        for offsets in itertools.product(*(range(spans[self._keys[at]].size) for at in rows)):
            yield dict(zip(rows, map(index, offsets), strict=True))

    def _vectors(self, spans: Spans, loops: Sequence[int]) -> list[tuple[int, int]]:
        """The first lane of each, and its width."""
        size = spans[self._keys[self._plan.lanes]].size if self._plan.lanes in loops else 1
        return [(first, min(self._lanes, size - first)) for first in range(0, size, self._lanes)]

    def _lanes_last(self, loops: frozenset[int]) -> list[int]:
        return sorted(loops, key=lambda at: (at == self._plan.lanes, self._plan.order.index(at)))

    def _least(self, at: int) -> tirx.Expr:
        return index((self._stage.ranges[self._keys[at]] or (0,))[0])

    @property
    def _width(self) -> int:
        return self._plan.tile[self._plan.lanes]
