"""Object files that earlier runs have compiled, in the user's cache folder.

They are native code, so nothing is read that another user could have written. Whatever goes
wrong with the folder or with an entry only means that the code is compiled again.
"""

import contextlib
import hashlib
import itertools
import json
import os
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
import tvm_ffi

_MOST_BYTES = 1 << 28  # a kernel has some 10 KB, and a large model 1 or 2 MB
_STORES_PER_TRIM = 256  # a trim looks at every entry
_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compiler_digest() -> str:
    """Of the programs that make the code: TVM, and this package's own files."""
    digest = hashlib.sha256(f"{tvm.__version__} {tvm_ffi.__version__}".encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".c", ".h") and path.is_file():
            digest.update(f"\0{path.relative_to(package)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


# At import, or a run that outlasts an upgrade would store its code as the new version's.
_COMPILER = _compiler_digest()
_stores = itertools.count()


def cached(recipe: Sequence[str], compile_it: Callable[[], bytes]) -> bytes:
    """What `compile_it` gives, or gave in an earlier run.

    Beside the versions of TVM and of this package, the `recipe` must hold all that decides that.
    """
    if (folder := _private_folder()) is None:
        return compile_it()
    path = folder / hashlib.sha256(json.dumps([_COMPILER, *recipe]).encode()).hexdigest()
    if (code := _read(path)) is None:
        code = compile_it()
        with contextlib.suppress(OSError):
            _write(path, code)
            if next(_stores) % _STORES_PER_TRIM == 0:
                _trim(folder)
    return code


def pass_config() -> str | None:
    """The current one, for a recipe. `None` if it holds objects, such as a user's own pass."""
    config = dict(tvm.transform.PassContext.current().config)
    if all(isinstance(value, bool | int | float | str) for value in config.values()):
        return json.dumps(config, sort_keys=True)
    return None


def _read(path: Path) -> bytes | None:
    """`None` unless there is a whole entry that only this user can have written."""
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `_trim` goes by this
    return code if checksum == _checksum(path.name, code) else None


def _write(path: Path, code: bytes) -> None:
    """Others see the whole entry or none. A draft that is left behind is trimmed in its turn."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(_checksum(path.name, code) + code)
    os.replace(draft, path)


def _private_folder() -> Path | None:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():  # XDG's specification says to ignore it then
        base = Path(os.path.expanduser("~/.cache"))
    if not base.is_absolute():  # the user has no home
        return None
    folder = base / "tvm_droplet" / "objects"
    try:
        for level in base, folder.parent, folder:
            level.mkdir(_PRIVATE, exist_ok=True)
        is_private = _is_private(folder.parent.stat()) and _is_private(folder.stat())
    except OSError:
        return None
    return folder if is_private else None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE_BY_OTHERS


def _checksum(name: str, code: bytes) -> bytes:
    """With the name in it, one entry cannot pass for another."""
    return hashlib.sha256(name.encode() + code).digest()


def _trim(folder: Path) -> None:
    """Keep the entries that were used last, as many as fit."""
    entries = [(path, path.lstat()) for path in folder.iterdir()]
    total = 0
    for path, status in sorted(entries, key=lambda entry: entry[1].st_mtime_ns, reverse=True):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
