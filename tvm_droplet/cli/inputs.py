"""The files that ``--inputs`` names."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError, cause
from ..tuner.examples import FileOfArrays
from .options import path as expanded


def read_inputs(texts: Sequence[str]) -> list[FileOfArrays]:
    """One example from each file, and from each ``.npz`` file in a folder."""
    return [_read(file) for text in texts for file in _files(expanded(text))]


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    # Hidden ones are a system's own notes on the others.
    if not (files := sorted(x for x in path.glob("[!.]*") if x.suffix.lower() == ".npz")):
        raise InputError(f"cannot read --inputs {path}: the folder has no .npz file")
    yield from files


def _read(path: Path) -> FileOfArrays:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError(
                    "it is not an .npz file; write one with numpy.savez(path, x=array)"
                )
        with np.load(path) as arrays:
            return FileOfArrays(str(path), arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read --inputs {path}: {cause(error)}") from None
