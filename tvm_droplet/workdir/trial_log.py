"""The log of trials: what the database does not keep, such as when, why and the raw times."""

import bisect
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from ..layers.layer import DEFAULT_SCHEDULE
from .database import SAME_SECS
from .json_lines import append_lines, read_lines

FILE_NAME = "droplet_trials.jsonl"
RETIMING = "retiming"  # the phase of a schedule that was timed outside the search: no trial
GIVEN_UP = "given up: many times slower than the best"  # the format's one error that is no failure


@dataclass(frozen=True, slots=True)
class Trial:
    time: float  # seconds of tuning at the end of its batch, over all runs in the directory
    task: str
    workload: int  # its line in the workload file, from 0
    phase: str
    move: str  # for a step of the descent
    secs: float | None  # the mean that the database ranks it by
    raw_secs: list[float]
    error: str | None
    spent: dict[str, float]  # its share of the batch's wall-clock: search, build and measure
    at: float | None = None  # as `time`, when its own timing ended, if that was sooner

    @property
    def instant(self) -> float:
        return self.time if self.at is None else self.at

    @property
    def has_failed(self) -> bool:
        return self.error not in (None, GIVEN_UP)


@dataclass
class TaskLog:
    """One task's part of the log."""

    entries: list[Trial] = field(default_factory=list)
    #: The median reading of the best entry. Stored times can be far from the clock.
    clock_secs: float | None = None
    _least_secs: float = math.inf

    def add(self, entry: Trial) -> None:
        self.entries.append(entry)
        if entry.secs and entry.raw_secs and entry.secs < self._least_secs:
            self._least_secs, self.clock_secs = entry.secs, statistics.median(entry.raw_secs)

    @property
    def trials(self) -> list[Trial]:
        return [entry for entry in self.entries if entry.phase != RETIMING]

    @property
    def default_secs(self) -> float | None:
        """Of the untuned kernel, on the scale of the records."""
        return next((entry.secs for entry in self.entries if entry.move == DEFAULT_SCHEDULE), None)

    @property
    def tuning_secs(self) -> float:
        return sum(sum(entry.spent.values()) for entry in self.entries)

    def entries_for(self, stored: Iterable[float | None]) -> Iterator[Trial | None]:
        """For the mean time of each of some records, the entry that was written with it."""
        left = sorted(self.entries, key=lambda entry: entry.secs or 0.0)
        for secs in (secs or 0.0 for secs in stored):
            at = bisect.bisect_left(left, secs * (1 - SAME_SECS), key=lambda e: e.secs or 0.0)
            is_logged = at < len(left) and (left[at].secs or 0.0) <= secs * (1 + SAME_SECS)
            yield left.pop(at) if is_logged else None


def read_trials(folder: Path) -> Iterator[tuple[bytes, Trial | None]]:
    """Each line, with its trial if it can be read."""
    for line in read_lines(folder / FILE_NAME, r'\{"time"'):
        try:
            yield line.text, msgspec.convert(line.value, Trial)
        except msgspec.ValidationError:
            yield line.text, None


def append_trials(folder: Path, trials: Iterable[Trial]) -> None:
    append_lines(folder / FILE_NAME, (json.dumps(asdict(trial)).encode() for trial in trials))
