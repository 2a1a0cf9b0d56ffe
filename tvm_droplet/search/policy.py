"""What one task tries next: it explores, and then descents and exploration bid for the trials."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .batch import Batch
from .core.explorer import Explorer
from .core.history import Samples
from .core.space import Point
from .exploration import Exploration
from .history import History
from .relatives import Relatives
from .space import Space
from .tracked_descent import TrackedDescent

# After the first descent has begun, each portion of a batch goes to the best bid. A descent bids
# its centre's share of the best speed, less a little for each trial since it last moved, and
# more if its latest trials were slow: the ranking offers those last.
_PORTION = 8
_FATIGUE = 0.002
_DISAPPOINTMENT = 0.3
_RESTART_DISCOUNT = 0.05
_FAR_DISCOUNT = 0.04  # for looking beyond an optimum
_EXPLORATION_BID = 0.88

_GAIN = 1.01
_WELL_EXPLAINED, _COLLAPSE = 0.6, 0.5  # modelled shares: of the peak, and of the centre's


@dataclass(eq=False)
class SearchPolicy:
    space: Space
    history: History
    explorer: Explorer
    rng: np.random.Generator
    explore_trials: int  # still to go before the descent
    descent_trials: int | None  # with a number, the search ends with the descent
    pvalue: float
    exploration: Exploration
    relatives: Relatives
    is_exact: bool  # otherwise `explore_trials` is rounded up to whole batches

    def __post_init__(self) -> None:
        self._descents: list[TrackedDescent[Point]] = []
        self._askers: dict[Point, TrackedDescent[Point]] = {}
        self._starts = [point for point, samples in self.history.timings.items() if samples]
        self._shortfalls: dict[TrackedDescent[Point], float] = {}
        self._entered: set[object] = set()
        self._spent: set[Point] = set()  # centres with no neighbour left, at any stride
        self._follow_ups: dict[Point, list[Point]] = {}  # by the centre that they are tried from
        self._fruitless_exploration = 0
        for point in self._starts:
            self.relatives.note_trial(point, self.history.timings[point] or ())

    def propose(self, size: int) -> Batch:
        """An empty batch ends the search."""
        if self.explore_trials > 0:
            batch = self._new_batch(min(size, self.explore_trials) if self.is_exact else size)
            explored = self.exploration.fill(batch, batch.room)
            self.explore_trials = self.explore_trials - explored if explored else 0
            return batch if explored or not self.history.best else self.propose(size)
        limit, best = self.descent_trials, self.history.best
        batch = self._new_batch(size if limit is None else min(size, limit))
        if best is None:
            self.exploration.fill(batch, batch.room)
        elif limit is None:
            self._share(batch)
        elif batch.room:
            descent = self._descents[0] if self._descents else self._start(best)
            self._descend(descent, batch, batch.room)
        if limit is not None:
            self.descent_trials = limit - len(batch.points)
        return batch

    def tell(self, points: Sequence[Point], timings: Sequence[Samples]) -> None:
        former_best = self.history.best
        for point, samples in zip(points, timings, strict=True):
            self.history.add(point, samples)
        for point, samples in zip(points, timings, strict=True):
            # A first plan may be behind a centre that has had many steps, and still lead further.
            asker = self._askers.get(point)
            if samples and not (asker and self.space.are_alike(asker.centre, point)):
                self._starts.append(point)
            if samples:
                self.relatives.note_trial(point, samples)
            if samples and asker and point != asker.centre:
                speedup = statistics.fmean(asker.samples) / statistics.fmean(samples)
                self.relatives.note_move(asker.centre, point, speedup)
        for descent in self._descents:
            asked = [point for point, asker in self._askers.items() if asker is descent]
            former = descent.centre
            if descent.tell({point: self.history.timings[point] for point in asked}):
                self._combine(former, descent.centre, asked)
                self._entered.add(self.space.basin(descent.centre))
                self._shortfalls[descent] = 0.0
            elif asked:
                typical = statistics.median(map(self.history.speed, asked))
                self._shortfalls[descent] = max(self.history.speed(descent.centre) - typical, 0.0)
        best = self.history.best
        if best and best != former_best and best not in self._askers:
            self._fruitless_exploration = 0
            self._entered.discard(self.space.basin(best))
        self._askers = {}

    def _new_batch(self, size: int) -> Batch:
        options = {"any_step": self._is_thorough, "settles": not self.exploration.leads}
        return Batch(size, self.space, self.history, self.rng, **options)

    def _combine(self, former: Point, centre: Point, asked: list[Point]) -> None:
        """A batch may find several gains, and the centre takes one. The others may add to it."""
        speed = self.history.speed
        asked = [p for p in asked if self.space.are_alike(p, former)]
        if centre not in asked:
            return
        gains = sorted((p for p in asked if speed(p) > _GAIN * speed(former)), key=speed)[::-1]
        each = [self.space.combined(former, point, centre) for point in gains if point != centre]
        together = functools.reduce(lambda a, b: self.space.combined(centre, a, b), each, centre)
        self._follow_ups[centre] = [together, *each] if each else []

    @property
    def _is_thorough(self) -> bool:
        """A lone descent must end at a true optimum, so it skips no neighbour."""
        return self.descent_trials is not None

    def _share(self, batch: Batch) -> None:
        closed: set[object] = set()
        while batch.room:
            count = min(batch.room, _PORTION)
            bids = {bidder: bid for bidder, bid in self._bids().items() if bidder not in closed}
            if not bids:
                return
            winner = max(bids, key=bids.__getitem__)
            if isinstance(winner, Exploration):
                added = winner.fill(batch, count)
                self._fruitless_exploration += added
            else:
                winner = winner if isinstance(winner, TrackedDescent) else self._start(winner)
                added = self._descend(winner, batch, count)
                if added < count:
                    self._spent.add(winner.centre)
            if added < count:
                closed.add(winner)

    def _bids(self) -> dict[TrackedDescent[Point] | Point | Exploration, float]:
        speed = self.history.speed
        bids: dict[TrackedDescent[Point] | Point | Exploration, float] = {
            descent: speed(descent.centre)
            - _FATIGUE * descent.trials_since_move
            - _DISAPPOINTMENT * self._shortfalls.get(descent, 0.0)
            - _FAR_DISCOUNT * descent.at_optimum
            for descent in self._descents
            if descent.centre not in self._spent
        }
        self._starts = [p for p in self._starts if self.space.basin(p) not in self._entered]
        if self._starts:
            start = max(self._starts, key=speed)
            is_best = start == self.history.best
            bids[start] = math.inf if is_best else speed(start) - _RESTART_DISCOUNT
        bids[self.exploration] = _EXPLORATION_BID - _FATIGUE * self._fruitless_exploration
        return bids

    def _start(self, start: Point) -> TrackedDescent[Point]:
        # A bound method would make a cycle, and keep the task's schedules until the collector runs.
        neighbours = functools.partial(
            _neighbours,
            *(self.space, self.history, self.relatives),
            *(self._follow_ups, self._is_thorough),
        )
        self._descents.append(
            TrackedDescent(start, self.history.timings[start] or (), neighbours, self.pvalue)
        )
        self._entered.add(self.space.basin(start))
        return self._descents[-1]

    def _descend(self, descent: TrackedDescent[Point], batch: Batch, count: int) -> int:
        first = len(batch.points)
        offer = functools.partial(batch.offer, centre=descent.centre)
        if not self._is_thorough and (doubtful := descent.doubt()):
            batch.offer_again(doubtful)
        descent.ask(count - (len(batch.points) - first), offer, beyond=not self._is_thorough)
        self._askers |= dict.fromkeys(batch.points[first:], descent)
        return len(batch.points) - first


def _neighbours(
    space: Space,
    history: History,
    relatives: Relatives,
    follow_ups: Mapping[Point, list[Point]],
    thorough: bool,
    centre: Point,
    stride: int,
) -> list[Point]:
    # Where the model explains why the centre is fast, it can be trusted to spot a collapse.
    efficiency = space.efficiency(centre)
    floor = _COLLAPSE * efficiency if efficiency > _WELL_EXPLAINED and not thorough else 0.0
    points = space.neighbours(centre, stride)
    ranked = history.rank([point for point in points if space.efficiency(point) >= floor])
    own = space.own_points_like(centre) if stride == 1 and not thorough else []
    return [*follow_ups.get(centre, ()), *own, *relatives.winners_first(centre, ranked)]
