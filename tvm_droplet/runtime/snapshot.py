"""A library's file, copied into memory that nobody else can write to.

The system's loader maps a file and remembers its path. So writing over a loaded library would
crash the process, and loading the path again would give the old code.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, cause
from .cores import unpinned
from .metadata import Metadata, metadata_in, reading

_libc = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1


class Snapshot(NamedTuple):
    path: Path
    stamp: tuple[int, int]  # differs once the file has changed
    metadata: Metadata
    data: mmap.mmap
    alias: str  # the copy's name for the loader

    def open_code(self) -> ctypes.CDLL:
        """It stays loaded until `close_code`."""
        try:
            with unpinned():  # as it loads, the code notes the cores for its workers
                return ctypes.CDLL(self.alias)
        except OSError as error:
            raise self.unloadable(error) from None

    def unloadable(self, error: Exception) -> InputError:
        if needed := re.search(r"GLIBC_([\d.]+)' not found", str(error)):
            return _too_old(self.path, needed[1])
        reason = cause(str(error).replace(self.alias, self.path.name))
        return InputError(f"cannot load {self.path}: {reason}")


def close_code(code: ctypes.CDLL) -> None:
    _libc.dlclose(ctypes.c_void_p(code._handle))  # noqa: SLF001 (public, despite its name)


@contextlib.contextmanager
def snapshot_of(path: Path) -> Iterator[Snapshot]:
    with open(_file_in_memory(path), "r+b", buffering=0) as copy:
        with reading(path) as file:
            status = os.fstat(file.fileno())
            while os.sendfile(copy.fileno(), file.fileno(), None, status.st_size - copy.tell()):
                pass
        if not copy.tell():
            raise InputError(f"{path} is empty")
        # Descriptors are reused, so idle steps in the path spell out the inode, which is not.
        steps = ("./" if bit == "1" else "/" for bit in f"{os.fstat(copy.fileno()).st_ino:b}")
        alias = f"/proc/self/fd/{''.join(steps)}{copy.fileno()}"
        with mmap.mmap(copy.fileno(), 0) as data:
            stamp = status.st_size, status.st_mtime_ns
            yield Snapshot(path, stamp, metadata_in(data, path), data, alias)


def _file_in_memory(path: Path) -> int:
    """Many builds of Python, such as conda's, have no ``os.memfd_create``."""
    if not hasattr(_libc, "memfd_create"):
        raise _too_old(path, "2.27")
    if (descriptor := _libc.memfd_create(b"library", _CLOSE_ON_EXEC)) < 0:
        raise InputError(f"cannot load {path}: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _too_old(path: Path, needed: str) -> InputError:
    return InputError(
        f"{path} needs glibc {needed} or later, and this machine has "
        f"{os.confstr('CS_GNU_LIBC_VERSION')}"
    )
