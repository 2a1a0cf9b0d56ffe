"""The core's descent, with what a policy needs to choose among several."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from .core.descent import Descent, P


class TrackedDescent(Descent[P]):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.trials_since_move = 0
        self._exhausted: P | None = None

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

    def tell(self, timings: Mapping[P, Sequence[float] | None]) -> bool:
        if has_moved := super().tell(timings):
            self.trials_since_move = 0
        return has_moved

    def _unvisited(self, stride: int) -> Iterator[P]:
        yield from super()._unvisited(stride)
        if stride == 1:
            self._exhausted = self.centre
