"""Droplet coordinate descent, as ask and tell over any points."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from .core.significance import is_faster

P = TypeVar("P", bound=Hashable)

MAX_STRIDE = 4


@dataclass(eq=False)
class Descent(Generic[P]):
    """Move the centre to significantly faster neighbours (Canesche et al., ACM TACO 2024)."""

    centre: P
    samples: Sequence[float]  # its timings
    #: The points at a stride from a point, the most promising first. It may learn between calls.
    neighbours: Callable[[P, int], Iterable[P]]
    pvalue: float  # the level of the test that a move must pass

    def __post_init__(self) -> None:
        self._visited = {self.centre}
        self._batch_open = False

    def ask(self, count: int, admit: Callable[[P], bool] = lambda _: True) -> list[P]:
        """Up to `count` unvisited points, of those that `admit` accepts.

        Where there are neighbours, but too few, points at longer strides follow (speculation).
        """
        batch: list[P] = []
        for stride in range(1, MAX_STRIDE + 1):
            fresh = filter(admit, self._unvisited(stride))
            while len(batch) < count and (point := next(fresh, None)) is not None:
                batch.append(point)
            if len(batch) == count or not (batch or self._batch_open):
                break
        self._batch_open = self._batch_open or bool(batch)
        return batch

    def tell(self, timings: Mapping[P, Sequence[float] | None]) -> bool:
        """Take timings, with `None` for a failure, and say whether the centre moved."""
        self._batch_open = False
        self._visited.update(timings)
        measured = [(point, samples) for point, samples in timings.items() if samples]
        for point, samples in sorted(measured, key=lambda pair: statistics.fmean(pair[1])):
            if is_faster(samples, self.samples, self.pvalue):
                self.centre, self.samples = point, samples
                return True
        return False

    def _unvisited(self, stride: int) -> Iterator[P]:
        for point in self.neighbours(self.centre, stride):
            if point not in self._visited:
                self._visited.add(point)
                yield point
