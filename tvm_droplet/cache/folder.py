"""The cache's folders, and entries that are whole or absent.

Some entries are native code, so nothing is read that another user could have written. Whatever
goes wrong with a folder or an entry only means that there is nothing in the cache.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

VARIABLE, OFF = "TVM_DROPLET_CACHE", "off"
OBJECTS, MACHINES, SESSIONS = "objects", "machines", "sessions"  # its parts
_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """`None` if it is turned off, or the user has no home. It need not exist."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen.lower() == OFF else Path(os.path.expanduser(chosen)).absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():  # XDG's specification says to ignore it then
        base = Path(os.path.expanduser("~/.cache"))
    return base / "tvm_droplet" if base.is_absolute() else None


def private_folder(part: str) -> Path | None:
    """It is made if need be. `None` unless only this user can write there."""
    if (root := cache_folder()) is None:
        return None
    folder = root / part
    try:
        for level in root.parent, root, folder:
            level.mkdir(_PRIVATE, exist_ok=True)
        is_private = _is_private(root.stat()) and _is_private(folder.stat())
    except OSError:
        return None
    return folder if is_private else None


def read_entry(path: Path) -> bytes | None:
    """`None` unless there is a whole entry that only this user can have written."""
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `trim` goes by this
    return content if checksum == _checksum(path.name, content) else None


def write_entry(path: Path, content: bytes) -> None:
    """Others see the whole entry or none. A draft that is left behind is trimmed in its turn."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
    with open(descriptor, "wb") as file:
        file.write(_checksum(path.name, content) + content)
    os.replace(draft, path)


def entries_in(folder: Path) -> list[Path]:
    """With their drafts. The user may have chosen a folder that holds other files too."""
    return sorted(folder.glob("[0-9a-f]" * 2 * _CHECKSUM_BYTES + "*"))


def trim(folder: Path, most_bytes: int) -> None:
    """Keep the entries that were used last, as many as fit."""
    entries = [(path, path.lstat()) for path in entries_in(folder)]
    total = 0
    for path, status in sorted(entries, key=lambda entry: entry[1].st_mtime_ns, reverse=True):
        total += status.st_size
        if total > most_bytes:
            path.unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE_BY_OTHERS


def _checksum(name: str, content: bytes) -> bytes:
    """With the name in it, one entry cannot pass for another."""
    return hashlib.sha256(name.encode() + content).digest()
