"""The errors that reach users as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's workload, file or option cannot be used. Exit status 2."""


class TuningError(RuntimeError):
    """The input was fine, but tuning, checking or exporting failed. Exit status 1."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The tail of an error message that offers the nearest valid name."""
    nearest = difflib.get_close_matches(word, list(valid), n=1, cutoff=0.4)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""
