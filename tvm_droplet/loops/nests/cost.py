"""A rough count of a stage's cycles under an arrangement. It draws the starts, and the default."""

import functools
import math
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import TensorLoad

from ...cpu.cpu import LATENCY_CYCLES, LINE_BYTES, LOADS_PER_CYCLE, OPERATIONS_PER_CYCLE, Cpu
from ..loop_nest import nodes_of
from .affine import Loop, key, linear, quotients_in
from .arrangement import NO_LANES, Arrangement, Rules
from .dependences import Kind, operands_of
from .stages import operations
from .statements import Statement

_DIVISION, _FUNCTION = 8, 16  # as so many multiply-adds
_FORWARDED_CYCLES = 10  # from a store, through the load of that element, to the next store
_LOOP_CYCLES = 12  # to enter and leave an inner loop
_STREAM_BYTES, _JUMP_BYTES = 24, 12  # for each cycle, from beyond the first cache
_COPY_CYCLES = 1.0  # for an element that lies across the lanes
_CODE_COST = 0.0015  # the share of its speed that a plan would give for one statement less


class _Access(NamedTuple):
    load: TensorLoad
    of: Statement | None  # if it is that one's place
    uses: frozenset[int]
    #: The loop whose steps are neighbours in memory, if one is.
    along: int | None
    item_bytes: int
    is_far: bool  # whether its tensor is too large for the first cache


class StageCost:
    def __init__(self, rules: Rules, cpu: Cpu) -> None:
        self.rules, self.stage, self.cpu = rules, rules.stage, cpu
        statements = self.stage.statements
        self.steps = list(map(self.stage.steps, self.stage.loops))
        self._accesses = [self._access(load, None) for load in operands_of(statements)]
        self._accesses += [self._access(x.place, x) for x in statements]
        self.lanes = lanes_of(rules, cpu)
        self._work = sum(map(_work, statements))
        self._runs = math.prod(map(self.stage.steps, self.stage.outer))
        self.cycles = functools.cache(self._cycles)

    def statements(self, plan: Arrangement) -> int:
        """How many a tile has, of vectors or of scalars."""
        return self._count(plan, frozenset(plan.order)) * len(self.stage.statements)

    def _cycles(self, plan: Arrangement) -> float:
        """In a call of the kernel."""
        if not plan.order:
            return self.stage.points * self._work
        level, kept = self.rules.kept(plan)
        tiles = [math.ceil(n / size) for n, size in zip(self.steps, plan.tile, strict=True)]
        # Tiles that a constraint cuts through run whole, or more slowly still.
        cut = [at for at, x in enumerate(self.stage.loops) if self._is_constrained(x)]
        waste = math.prod(
            1 + (1 if kept else 4) * (plan.tile[at] - 1) / self.steps[at] for at in cut
        )
        count = self.stage.points * waste * math.prod(tiles) / math.prod(self.steps)
        copied = [load for _, load in self.rules.copied(plan)] if plan.copies else []
        total = count * (self._step(plan, kept, copied) + _LOOP_CYCLES / tiles[plan.order[-1]])
        for access in (x for x in self._accesses if x.of in kept):
            assert access.of is not None
            each = self._count(plan, access.uses | {plan.lanes})
            each *= (
                8
                if self.rules.has_partial_sums(plan, access.of)
                else 2 * self._pieces(plan, access)
            )
            total += count / math.prod(tiles[at] for at in plan.order[level:]) * each
        for access in (x for x in self._accesses if any(map(x.load.same_as, copied))):
            elements = self._runs * math.prod(self.steps[at] for at in access.uses)
            total += elements * (2 / self.lanes if access.along == plan.lanes else _COPY_CYCLES)
        if plan.is_shared:
            jobs = tiles[plan.order[0]]
            total = (
                total / (self.cpu.cores * self.cpu.balance(jobs))
                + self._runs * self.cpu.launch_cycles
            )
        return total * (1 + _CODE_COST * self.statements(plan))

    def _step(self, plan: Arrangement, kept: list[Statement], copied: list[TensorLoad]) -> float:
        """The cycles of one tile."""
        inner, moves, traffic, registers = plan.order[-1], 0.0, 0.0, 0
        for access in self._accesses:
            count = self._count(plan, access.uses)
            if access.of in kept:
                registers += self._count(plan, access.uses | {plan.lanes})
            elif inner not in access.uses and not access.of:
                registers += count
            elif any(map(access.load.same_as, copied)):
                moves, registers = moves + count, registers + count
                traffic += count * self.lanes * access.item_bytes / (2 * _STREAM_BYTES)
            else:
                moves += count * self._pieces(plan, access) * (3 if access.of else 1)
                registers += count if kept and plan.lanes in access.uses else 0
                traffic += self._traffic(plan, access)
        work = self._count(plan, frozenset(plan.order)) * self._work
        moves += 2 * max(registers + 1 - self.cpu.registers, 0)
        busiest = max(work / OPERATIONS_PER_CYCLE, moves / LOADS_PER_CYCLE, traffic)
        cycles = max(busiest, self._latency(plan, kept), 1) + 0.1 * moves + 0.3 * traffic
        return cycles * (plan.tile[plan.lanes] if self._runs_by_lane(plan, kept) else 1)

    def _traffic(self, plan: Arrangement, access: _Access) -> float:
        size = access.item_bytes * math.prod(plan.tile[at] for at in access.uses)
        if not access.is_far:
            return 0.0
        if access.along == plan.order[-1]:
            return size / _STREAM_BYTES
        run = access.item_bytes * (1 if access.along is None else plan.tile[access.along])
        return size * max(LINE_BYTES / run, 1) / _JUMP_BYTES

    def _latency(self, plan: Arrangement, kept: list[Statement]) -> float:
        """Of the chain from one tile to the next."""
        inner = plan.order[-1]
        steps = 1 if inner == plan.lanes else plan.tile[inner]
        chains = [
            LATENCY_CYCLES if x.earlier in kept else _FORWARDED_CYCLES
            for x in self.stage.dependences
            if x.kind is not Kind.ANTI
            and [at for at, sign in enumerate(x.directions) if sign] == [inner]
        ]
        return steps * max(chains, default=0)

    def _runs_by_lane(self, plan: Arrangement, kept: list[Statement]) -> bool:
        """Whether a condition on its lanes makes a statement run for one lane at a time."""
        if plan.lanes == NO_LANES:
            return False
        lane, inner = (key(self.stage.loops[at]) for at in (plan.lanes, plan.order[-1]))
        is_cut = any(lane in form and inner not in form for form in self.stage.constraints)
        return any(
            is_cut or any(plan.lanes in self.rules.uses(x) for x in statement.conditions)
            for statement in self.stage.statements
            if statement not in kept or not self.stage.is_safe
        )

    def _count(self, plan: Arrangement, loops: frozenset[int]) -> int:
        """The vectors or scalars in a tile of what depends on these loops."""
        sizes = (
            math.ceil(size / self.lanes) if at == plan.lanes else size
            for at, size in enumerate(plan.tile)
            if at in loops
        )
        return math.prod(sizes)

    def _pieces(self, plan: Arrangement, access: _Access) -> int:
        """The instructions that move one of its vectors."""
        is_scattered = plan.lanes in access.uses and access.along != plan.lanes
        return 2 * min(self.lanes, plan.tile[plan.lanes]) if is_scattered else 1

    def _is_constrained(self, loop: Loop) -> bool:
        return any(key(loop) in form for form in self.stage.constraints)

    def _access(self, load: TensorLoad, of: Statement | None) -> _Access:
        tensor, along = load.source, None
        long = [at for at, size in zip(load.indices, tensor.shape, strict=True) if int(size) > 1]
        if long and (form := linear(long[-1])) is not None and not any(quotients_in(form)):
            outer = frozenset[int]().union(*map(self.rules.uses, long[:-1]))
            loops = enumerate(self.stage.loops)
            along = next(
                (n for n, x in reversed([*loops]) if form.get(key(x)) == 1 and n not in outer), None
            )
        uses, item_bytes = self.rules.uses(load), int(tensor.dtype.itemsize)
        touched = item_bytes * math.prod(self.steps[at] for at in uses)
        return _Access(load, of, uses, along, item_bytes, touched > self.cpu.caches.usable_first)


def lanes_of(rules: Rules, cpu: Cpu) -> int:
    """Those of its widest results. Narrower types than 32 bits are mostly computed in 32."""
    bits = max(8 * int(x.tensor.dtype.itemsize) for x in rules.stage.statements)
    return cpu.lanes(max(bits, 32))


def _work(statement: Statement) -> float:
    """In multiply-adds."""
    value = statement.value
    fused = min(len(nodes_of(value, tirx.Mul)), len(nodes_of(value, (tirx.Add, tirx.Sub))))
    calls = [x for x in nodes_of(value, tvm.ir.Call) if "if_then_else" not in str(x.op.name)]
    dear = _DIVISION * len(nodes_of(value, tirx.Div)) + _FUNCTION * len(calls)
    return max(operations(value) - min(fused, operations(value) // 2), 1) + dear
