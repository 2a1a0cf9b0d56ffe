"""The errors that reach users as one line, without a traceback."""

import contextlib
import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real


class InputError(ValueError):
    """The user's workload, file or option cannot be used. Exit status 2."""


class TuningError(RuntimeError):
    """The input was fine, but tuning, checking or exporting failed. Exit status 1."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The tail of an error message that offers the nearest valid name."""
    nearest = difflib.get_close_matches(word, list(valid), n=1, cutoff=0.4)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def require_count(name: str, value: int | None, minimum: int = 1) -> int | None:
    """Pass on `None` or a whole number of at least `minimum`."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def require_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def require_names(name: str, value: object, content: str) -> None:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(
            f"{name} must be a dict of {content} by name, not a {type(value).__name__}"
        )


def first_line(error: BaseException | str) -> str:
    """The gist of an error, for a message of one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return lines[-1] if any("Traceback" in line for line in lines) else lines[0]


@contextlib.contextmanager
def writing_to(place: object) -> Iterator[None]:
    """A full disk ends a run with a message."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise TuningError(f"cannot write to {place}: {cause}; what was stored is safe") from None
