"""Files of one JSON value a line: read what is whole, and write so that a kill loses nothing."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Line:
    text: bytes
    value: Any  # `None` if it cannot be read


def read_lines(path: Path, start: str, *, keep_blank: bool = False) -> Iterator[Line]:
    """Every value in the file, and every piece that is not one.

    A writer that found no final newline has put its value on the line before. `start` is a pattern
    for how a value begins, which finds it even behind a piece that was cut.
    """
    if not path.exists():
        return
    beginning = re.compile(start)
    with path.open("rb") as file:
        for raw in file:
            text = raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")
            if keep_blank and not text:
                yield Line(b"", None)
            yield from _split(text.decode("utf-8", "surrogateescape"), beginning)


def rewrite(path: Path, lines: Sequence[bytes]) -> bool:
    """Leave only these lines, which were read from the file, and say whether there was more."""
    content = path.read_bytes() if path.exists() else b""
    if is_changed := content != b"\n".join([*lines, b""]):
        replace_file(path, lines)
    return is_changed


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        _write(partial, "wb", lines, sync=True)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_lines(path: Path, lines: Iterable[bytes], *, sync: bool = False) -> None:
    _write(path, "ab", lines, sync=sync)


def _write(path: Path, mode: str, lines: Iterable[bytes], *, sync: bool) -> None:
    with path.open(mode) as file:
        file.writelines(line + b"\n" for line in lines)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def _split(text: str, beginning: re.Pattern[str]) -> Iterator[Line]:
    while text:
        try:
            value, end = _DECODER.raw_decode(text)
            text[:end].encode()
            if end < len(text) and not beginning.match(text):
                raise ValueError("only a fragment of a damaged value")
        except (ValueError, RecursionError):
            following = beginning.search(text, 1)
            value, end = None, following.start() if following else len(text)
        yield Line(text[:end].encode("utf-8", "surrogateescape"), value)
        text = text[end:].lstrip()
