"""The errors that reach users as one line, without a traceback."""

import contextlib
import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path

_LONGEST_CAUSE = 300
# ONNX Runtime's status code, and the places in C++ that it and onnx name in their errors.
_SOURCE_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Check failed: .*?(?:\) :|is false:) "
    r"|/\S+:\d+: \w+: Assertion `.*?` failed: "
    r"|/\S+\.(cc|h):\d+ [^()]*\(([^()]|\([^()]*\))*\)( const)?"
)

# From here on, one of TVM's errors is a print of its own objects.
_TVMS_OBJECTS = re.compile(r"\b(?:[RTI]\.[A-Za-z_.]+\(|ir\.[A-Z]\w+\(|metadata\[)|# from tvm")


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


def require_share(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < 1:
        raise InputError(f"{name} must be a number between 0 and 1, such as 2e-3, not {value!r}")
    return float(value)


def require_names(name: str, value: object, content: str) -> None:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(
            f"{name} must be a dict of {content} by name, not a {type(value).__name__}"
        )


def cause(error: BaseException | str) -> str:
    """The gist of a long error of TVM, ONNX Runtime or a compiler, for a message of one line."""
    # Before nvcc's words, TVM puts the whole source.
    text = str(error).rpartition("\nCompilation error:\n")[2].strip()
    gist = text.splitlines()[-1] if "Traceback" in text else _SOURCE_NOISE.sub("", text)
    gist = _TVMS_OBJECTS.split(gist)[0].rstrip(" :,")
    gist = " ".join(gist.split()) or type(error).__name__
    return gist if len(gist) <= _LONGEST_CAUSE else gist[: _LONGEST_CAUSE - 3] + "..."


@contextlib.contextmanager
def writing_to(place: object) -> Iterator[None]:
    """A full disk ends a run with a message."""
    try:
        yield
    except OSError as error:
        if isinstance(place, Path) and not place.exists():
            raise TuningError(f"{place} is gone: it was deleted or moved during the run") from None
        reason = error.strerror or error
        raise TuningError(f"cannot write to {place}: {reason}; what was stored is safe") from None
