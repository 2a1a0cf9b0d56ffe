"""When failing trials mean that a task, or the whole run, should be given up."""

from __future__ import annotations

import re
from collections import Counter

from ..errors import first_line

ALIKE_LIMIT, _ANY_LIMIT = 16, 64


def cause_of(error: str) -> str:
    """An error's gist, without the numbers and paths that differ between trials."""
    return re.sub(r"\S*/\S+|-?\b\d[\w.+-]*", "_", first_line(error))[:160]


class FailureTally:
    def __init__(self) -> None:
        self._causes: Counter[str] = Counter()
        self._succeeded = False

    def add(self, error: str | None) -> None:
        if error is None:
            self._succeeded = True
        else:
            self._causes[cause_of(error)] += 1

    @property
    def is_hopeless(self) -> bool:
        limit = ALIKE_LIMIT if len(self._causes) == 1 else _ANY_LIMIT
        return not self._succeeded and self._causes.total() >= limit
