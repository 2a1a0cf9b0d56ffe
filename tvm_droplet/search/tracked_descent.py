"""A descent, with what a policy needs to choose among several, and to doubt a centre."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from .descent import Descent, P

_STALLED = 16  # trials without a move
_TRUSTED_SAMPLES = 4  # a runner that takes so many has timed a centre in turns with its rivals


class TrackedDescent(Descent[P]):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.trials_since_move = 0
        self._exhausted: P | None = None
        self._former: P | None = None
        self._rivals: dict[P, Sequence[float] | None] = {}  # that this centre has held off
        self._doubted: set[P] = set()

    @property
    def at_optimum(self) -> bool:
        """No unvisited neighbour is left. The next `tell` can still move it."""
        return self._exhausted == self.centre

    def ask(
        self, count: int, admit: Callable[[P], bool] = lambda _: True, *, beyond: bool = False
    ) -> list[P]:
        """With `beyond`, an optimum too has points, at longer strides."""
        was_open = self._batch_open
        self._batch_open = was_open or beyond  # the core takes longer strides to fill an open batch
        batch = super().ask(count, admit)
        self._batch_open = was_open or bool(batch)
        self.trials_since_move += len(batch)
        return batch

    def doubt(self) -> P | None:
        """What to time again, once for each centre that nothing has beaten for a while.

        A lucky reading would hold off every rival. So that is the centre, if it has few samples,
        and else the centre before, which such a reading may have displaced.
        """
        if self.trials_since_move < _STALLED or self.centre in self._doubted:
            return None
        self._doubted.add(self.centre)
        return self.centre if len(self.samples) < _TRUSTED_SAMPLES else self._former

    def tell(self, timings: Mapping[P, Sequence[float] | None]) -> bool:
        """A new timing of the centre takes the place of its old one."""
        centre, rivals = self.centre, dict(timings)
        if fresh := rivals.pop(centre, None):
            self.samples, rivals = fresh, self._rivals | rivals
        self._rivals |= rivals
        if has_moved := super().tell(rivals):
            self.trials_since_move, self._former, self._rivals = 0, centre, {}
        return has_moved

    def _unvisited(self, stride: int) -> Iterator[P]:
        yield from super()._unvisited(stride)
        if stride == 1:
            self._exhausted = self.centre
