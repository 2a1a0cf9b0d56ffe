"""Command-line values as people type them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterable

import numpy as np

from ..errors import InputError, first_line, require_seconds

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_DURATION = re.compile(
    rf"(?:{_NUMBER} ?h(?:ours?|rs?)?)? ?(?:{_NUMBER} ?m(?:inutes?|ins?)?)? ?"
    rf"(?:{_NUMBER} ?(s(?:econds?|ecs?)?)?)?",
    re.ASCII,
)


def parse_duration(text: str) -> float:
    """``90``, ``90s``, ``1.5m`` or ``1h30m``, in seconds."""
    match = _DURATION.fullmatch(text.strip().lower())
    hours, minutes, seconds, unit = match.groups() if match else (None,) * 4
    is_ambiguous = hours and seconds and not (minutes or unit)  # is 1h30 thirty minutes?
    if not (hours or minutes or seconds) or is_ambiguous:
        raise InputError(f"--time must be like 90, 90s, 1.5m or 1h30m, not {text!r}")
    total = 3600 * float(hours or 0) + 60 * float(minutes or 0) + float(seconds or 0)
    return require_seconds("--time", total)


def parse_count(option: str, text: str, minimum: int) -> int:
    digits = text.strip()
    if not re.fullmatch(r"\d{1,9}", digits, re.ASCII) or int(digits) < minimum:
        raise InputError(
            f"{option} must be a whole number from {minimum} to 999999999, not {text!r}"
        )
    return int(digits)


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """``name=1x3x224x224`` or ``name=1,3,224,224``."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        words = re.split(r"[xX,\u00d7]", sizes.strip().strip("[]()").rstrip(","))
        if not name or not all(re.fullmatch(r" *[1-9]\d{0,9} *", word, re.ASCII) for word in words):
            raise InputError(f"--shape must be like input=1x3x224x224, not {text!r}")
        if name in shapes:
            raise InputError(f"--shape gives {name!r} twice")
        shapes[name] = tuple(map(int, words))
    return shapes


def parse_rpc(address: str | None, key: str | None) -> tuple[str, int, str] | None:
    """``HOST:PORT``, with an IPv6 host in brackets."""
    if address is None and key is None:
        return None
    if not address or not key:
        raise InputError("--rpc HOST:PORT and --rpc-key KEY go together")
    match = re.fullmatch(r"\[?([^\s/\[\]]+?)\]?:(\d{1,5})", address.strip(), re.ASCII)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise InputError(f"--rpc must be like 127.0.0.1:9190, not {address!r}")
    return match[1], int(match[2]), key


def read_inputs(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError(
                    "it is not an .npz file; write one with numpy.savez(path, name=array)"
                )
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read --inputs {path}: {first_line(error)}") from None
