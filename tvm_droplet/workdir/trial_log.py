"""The log of trials: what the database does not keep, such as when, why and the raw times."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from .json_lines import append_lines, read_lines

FILE_NAME = "droplet_trials.jsonl"
RETIMING = "retiming"  # the phase of a stored schedule that was timed again, which is no trial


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


def read_trials(folder: Path) -> Iterator[tuple[bytes, Trial | None]]:
    """Each line, with its trial if it can be read."""
    for line in read_lines(folder / FILE_NAME, r'\{"time"'):
        match line.value:
            case {
                "time": int() | float(),
                "task": str(),
                "workload": int(),
                "phase": str(),
                "move": str(),
                "secs": int() | float() | None,
                "raw_secs": list(raw_secs),
                "error": str() | None,
                "spent": dict(spent),
            } if all(isinstance(secs, int | float) for secs in (*raw_secs, *spent.values())):
                yield line.text, Trial(*(line.value[name] for name in Trial.__slots__))
            case _:
                yield line.text, None


def append_trials(folder: Path, trials: Iterable[Trial]) -> None:
    append_lines(folder / FILE_NAME, (json.dumps(asdict(trial)).encode() for trial in trials))
