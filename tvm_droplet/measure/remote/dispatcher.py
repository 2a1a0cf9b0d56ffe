"""Run one batch's contest on several servers, any of which may be lost.

The batch is dealt out in heats. Each heat is a whole contest against the task's best on one
server, so its times are ratios on that server, and a slow board changes none of them.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, Generic, Protocol

from ..contest import Contest, K, Outcome, T
from ..errors import MeasureError, NotMeasured

KILLED_A_SERVER = "run failed: it may have killed its server"

_LARGEST_HEAT = 4
_MOST_LOSSES = 4  # of servers under one heat, whichever kernel was running


class ServerLost(Exception):
    def __init__(self, running: object | None) -> None:
        super().__init__()
        self.running = running  # the kernel that may be to blame


class Servers(Protocol):
    @property
    def live(self) -> int: ...
    def submit(self, job: Callable[[Any], T], *, risky: bool = False) -> Future[T]:
        """Call `job` with a free server's stopwatch. A risky job never gets the last live one."""


def on_any_server(servers: Servers, contest: Contest[K], action: Callable[[Contest[K]], T]) -> T:
    """For what concerns the best alone. A loss is the server's fault, and never the record's."""
    for attempt in range(2):
        try:
            return servers.submit(partial(contest.on, action=action), risky=attempt > 0).result()
        except ServerLost:
            continue
        except NotMeasured:
            if not attempt:
                raise
    raise MeasureError(KILLED_A_SERVER)


class Dispatcher(Generic[K]):
    def __init__(self, servers: Servers, contest: Contest[K], kernels: Sequence[K]) -> None:
        self._servers, self._contest, self._kernels = servers, contest, kernels
        self._outcomes = [Outcome() for _ in kernels]
        self._waiting = list(range(len(kernels)))
        self._heats: dict[Future[list[Outcome]], list[int]] = {}
        self._suspects: set[int] = set()
        self._losses: Counter[int] = Counter()

    def run(self) -> list[Outcome]:
        # Two heats for each server, so that a quick one takes over from a slow one.
        size = min(math.ceil(len(self._kernels) / (2 * max(self._servers.live, 1))), _LARGEST_HEAT)
        while self._waiting or self._heats:
            # Until there is a best, the times of two servers could not be compared.
            while self._waiting and (self._contest.best is not None or not self._heats):
                heat = self._next_heat(size)
                play = partial(Contest.run, kernels=[self._kernels[i] for i in heat])
                job = partial(self._contest.on, action=play)
                self._heats[self._servers.submit(job, risky=heat[0] in self._suspects)] = heat
            for future in wait(self._heats, return_when=FIRST_COMPLETED).done:
                self._settle(future, self._heats.pop(future))
        return self._outcomes

    def _next_heat(self, size: int) -> list[int]:
        """A suspect runs alone, and last."""
        heat = [i for i in self._waiting if i not in self._suspects][:size] or self._waiting[:1]
        self._waiting = [i for i in self._waiting if i not in heat]
        return heat

    def _settle(self, future: Future[list[Outcome]], heat: list[int]) -> None:
        try:
            for index, outcome in zip(heat, future.result(), strict=True):
                self._outcomes[index] = outcome
        except NotMeasured as reason:
            for index in heat:
                error = MeasureError(KILLED_A_SERVER) if index in self._suspects else reason
                self._outcomes[index] = Outcome(error=error)
        except ServerLost as loss:
            for index in heat:
                self._retry(index, was_running=self._kernels[index] == loss.running)

    def _retry(self, index: int, *, was_running: bool) -> None:
        self._losses[index] += 1
        if (was_running and index in self._suspects) or self._losses[index] >= _MOST_LOSSES:
            self._outcomes[index] = Outcome(error=MeasureError(KILLED_A_SERVER))
            return
        if was_running:
            self._suspects.add(index)
        self._waiting.append(index)
