"""Plans and their files in the cache.

A plan is an entry with a checksum, which only this user can have written. Each of its files has the
digest of its content in its name, and so the plan vouches for it.
"""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from blake3 import blake3

from ..cache.folder import read_entry, trim, write_entry
from ..cache.version import PACKAGE_DIGEST
from ..errors import InputError
from .plan import Plan, Settings

MOST_BYTES = 8 << 30  # a library holds its model's weights
_CPU_FIELDS = "model name", "flags", "CPU implementer", "CPU part", "Features"


class Store:
    """The place of one model's plan, under one set of options."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._key = folder, key

    def read(self) -> Plan | None:
        content = read_entry(self.folder / self._key)
        return msgspec.json.decode(content, type=Plan) if content else None

    def write(self, plan: Plan) -> None:
        """Its files are here already. Those of earlier plans go."""
        write_entry(self.folder / self._key, msgspec.json.encode(plan))
        own = {stage.file for stage in plan.stages}
        for path in self.folder.glob(f"{self._key}-*"):
            if path.name not in own:
                path.unlink(missing_ok=True)

    def take(self, path: Path) -> str:
        """Move a file here, from the `scratch` folder, and return its new name."""
        name = f"{self._key}-{digest_of_file(path)}"
        path.chmod(0o600)
        os.replace(path, self.folder / name)
        return name

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder, prefix="draft-") as folder:
            yield Path(folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of all the processes that want this plan, one compiles it, and the others wait."""
        from filelock import FileLock  # slow to import, and a start from the cache needs none

        with FileLock(self.folder / f"lock-{self._key}", mode=0o600):
            with contextlib.suppress(OSError):  # another may be trimming too
                trim(self.folder, MOST_BYTES)
            yield


def require_whole(path: Path, content: memoryview | bytes) -> None:
    if not path.name.endswith(f"-{digest_of(content)}"):
        raise InputError(f"{path} is damaged")
    with contextlib.suppress(OSError):
        os.utime(path)  # `trim` goes by this


def key_of(model_digest: str, settings: Settings) -> str:
    examples = [
        [(name, x.shape, x.dtype.name, _digest_of_array(x)) for name, x in sorted(feed.items())]
        for feed in (settings.examples if settings.tolerance else ())
    ]
    options = settings.threads, settings.time_limit, settings.tolerance, settings.is_for_pytorch
    recipe = PACKAGE_DIGEST, _cpu(), model_digest, options, sorted(settings.sizes.items()), examples
    return digest_of(repr(recipe).encode())


def digest_of(content: memoryview | bytes) -> str:
    """Every start reads the model and its library once. SHA-256 would take longer than the rest."""
    return str(blake3(content, max_threads=_threads_for(len(content))).hexdigest())


def digest_of_file(path: Path | str) -> str:
    threads = _threads_for(os.path.getsize(path))
    return str(blake3(max_threads=threads).update_mmap(path).hexdigest())


def _threads_for(size: int) -> int:
    """A number, since the pool that it shares by default hangs after a fork."""
    return 1 if size < 1 << 22 else min(len(os.sched_getaffinity(0)), 4)


def _digest_of_array(array: np.ndarray) -> str:
    return digest_of(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def _cpu() -> list[str]:
    """As Linux describes the first core."""
    lines = [platform.machine()]
    with open("/proc/cpuinfo") as file:
        while line := file.readline().strip():
            if line.startswith(_CPU_FIELDS):
                lines.append(line)
    return lines
