"""Values as people type them, as argparse types."""

import contextlib
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from ..errors import InputError
from ..shapes.settling import RANGE

T = TypeVar("T")
_SIZE = re.compile(r" *(0|[1-9]\d{0,9}) *", re.ASCII)
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_DURATION = re.compile(
    rf"(?:{_NUMBER} ?h(?:ours?|rs?)?)? ?(?:{_NUMBER} ?m(?:inutes?|ins?)?)? ?"
    rf"(?:{_NUMBER} ?(s(?:econds?|ecs?)?)?)?",
    re.ASCII,
)


def duration(text: str) -> float:
    match = _DURATION.fullmatch(text.strip().lower())
    hours, minutes, seconds, unit = match.groups() if match else (None,) * 4
    is_ambiguous = hours and seconds and not (minutes or unit)  # is 1h30 thirty minutes?
    total = 3600 * float(hours or 0) + 60 * float(minutes or 0) + float(seconds or 0)
    if is_ambiguous or not 0 < total < float("inf"):
        raise ArgumentTypeError(f"must be like 90, 90s, 1.5m or 1h30m, not {text!r}")
    return total


def count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text.strip(), re.ASCII):
        raise ArgumentTypeError(f"must be a whole number up to 999999999, not {text!r}")
    return int(text)


def share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) < 1:
            return value
    raise ArgumentTypeError(f"must be a number between 0 and 1, such as 2e-3, not {text!r}")


def shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    """``name=1x3x224x224``, ``name=1,3,224,224``, ``name=1..8x1..512`` or ``total=past+1``."""
    name, _, given = text.rpartition("=")
    if name and re.match(
        r" *[^\W\d]|.*\+|[\d.:x]+x[^\W\dx]", given
    ):  # other dimensions, which only the model knows
        return name, (given,)
    words = _words(given)
    if not name or not all(_SIZE.fullmatch(word) or RANGE.fullmatch(word) for word in words):
        raise ArgumentTypeError(f"must be like input=1x3x224x224 or length=1..512, not {text!r}")
    return name, tuple(word.strip() if ".." in word else int(word) for word in words)


def sizes(text: str) -> tuple[str, tuple[int, ...]]:
    """``name=16`` or ``name=16,64``."""
    name, _, given = text.rpartition("=")
    if not name or not all(map(_SIZE.fullmatch, words := _words(given))):
        raise ArgumentTypeError(f"must be like length=16, not {text!r}")
    return name, tuple(map(int, words))


def pair(text: str) -> tuple[str, str]:
    first, _, second = text.partition("=")
    if not (first and second):
        raise ArgumentTypeError(f"must be like hidden=next_hidden, not {text!r}")
    return first, second


def by_name(flag: str, entries: Sequence[tuple[str, T]]) -> dict[str, T]:
    """The values of a flag that may be repeated."""
    names = [name for name, _ in entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{flag} gives {twice[0]!r} twice")
    return dict(entries)


def address(text: str) -> tuple[str, int]:
    """``HOST:PORT``, with an IPv6 host in brackets."""
    match = re.fullmatch(r"\[?([^\s/\[\]]+?)\]?:(\d{1,5})", text.strip(), re.ASCII)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise ArgumentTypeError(f"must be like 127.0.0.1:9190, not {text!r}")
    return match[1], int(match[2])


def path(text: str) -> Path:
    """A shell leaves the ``~`` in ``--option=~/file``."""
    return Path(os.path.expanduser(text))


def _words(text: str) -> list[str]:
    return re.split(r"[xX,\u00d7]", text.strip().strip("[]()").rstrip(","))
