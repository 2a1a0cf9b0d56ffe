"""What has been learnt on each machine: one entry for a CPU, a target and a number of threads."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import msgspec
import tvm
from tvm.target import Target

from ..cpu.cpu import read_caches
from ..experience.experience import Experience
from ..targets.target import cpu_name, features, runs_here, threads_of
from .folder import MACHINES, private_folder, read_entry, trim, write_entry

_FORMAT = 1  # a part of an entry's name, so that another format only finds the cache empty
_MOST_KERNELS = 2000  # of one machine, at up to 2 KB each
_MOST_BYTES = 1 << 25
_LOCK_SECS = 5.0  # a holder needs milliseconds
_CPU_INFO = Path("/proc/cpuinfo")
_TELLING = re.compile(r"(vendor_id|cpu family|model|model name|CPU implementer|CPU part)\s*:")


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    experience: Experience


@dataclass(frozen=True)
class Memory:
    """The entry of this machine, for one target."""

    path: Path
    cpu: str
    threads: int

    @staticmethod
    def of(target: Target) -> "Memory | None":
        """`None` where nothing could be kept, or the target is not this machine's CPU."""
        if target.kind.name != "llvm" or not runs_here(target):
            return None
        if (folder := private_folder(MACHINES)) is None or not os.access(folder, os.W_OK):
            return None
        cpu, threads = cpu_name(target), threads_of(target)
        key = [_FORMAT, tvm.__version__, _silicon(), cpu, sorted(features(target)), threads]
        return Memory(folder / hashlib.sha256(json.dumps(key).encode()).hexdigest(), cpu, threads)

    def recall(self) -> Experience:
        machine = read_machine(self.path)
        return machine.experience if machine else Experience()

    def keep(self, learnt: Experience, before: Experience) -> None:
        """Add what a run has learnt since `before`. Others may have added theirs meanwhile."""
        lock = filelock.FileLock(self.path.with_name("lock"), timeout=_LOCK_SECS)
        with contextlib.suppress(OSError), lock:  # a timeout is one too
            merged = self.recall().with_changes(learnt, before)
            latest = dict(list(merged.kernels.items())[-_MOST_KERNELS:])
            machine = Machine(self.cpu, self.threads, replace(merged, kernels=latest))
            write_entry(self.path, msgspec.json.encode(machine))
            trim(self.path.parent, _MOST_BYTES)


def read_machine(path: Path) -> Machine | None:
    try:
        return msgspec.json.decode(read_entry(path) or b"", type=Machine)
    except msgspec.DecodeError:
        return None


def _silicon() -> list[object]:
    """LLVM has one name for several CPUs, and machines may share a home folder."""
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return [*sorted(set(filter(_TELLING.match, lines))), read_caches()]
