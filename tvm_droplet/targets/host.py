"""The cores and the memory that this process may use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..errors import InputError, require_count
from ..runtime.host import allowed_cpus

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """The cores in the affinity mask, cut down to the container's CPU limit."""
    limits = [
        *_limits(cgroups, "cpu.max"),
        *_limits(cgroups / "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return max(1, min([len(allowed_cpus()), *(quota // period for quota, period in limits)]))


def available_memory(cgroups: Path = _CGROUPS) -> int:
    """The bytes that are free, cut down to the container's memory limit."""
    limits = [
        *_limits(cgroups, "memory.max"),
        *_limits(cgroups / "memory", "memory.limit_in_bytes"),
    ]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def thread_count(asked: int | None, in_target: int | None = None) -> int:
    """What the caller asks for, else ``TVM_NUM_THREADS``, else the target's cores, else all."""
    variable = os.environ.get("TVM_NUM_THREADS")
    if asked is None and variable:
        if not variable.strip().isdecimal() or int(variable) < 1:
            raise InputError(f"TVM_NUM_THREADS must be a positive whole number, not '{variable}'")
        return int(variable)
    return require_count("threads", in_target if asked is None else asked) or usable_cores()


def thread_environment(threads: int) -> dict[str, str]:
    """The variables that make TVM's runtime use `threads` threads, on cores that are ours."""
    # TVM pins its threads to the machine's first cores, whatever the affinity mask says.
    pin = threads == len(allowed_cpus()) == os.cpu_count()
    return {
        "TVM_NUM_THREADS": str(threads),
        "TVM_BIND_THREADS": os.environ.get("TVM_BIND_THREADS", str(int(pin))),
        # Long enough to bridge two samples. By default they would spin on into the next builds.
        "TVM_THREAD_POOL_SPIN_COUNT": os.environ.get("TVM_THREAD_POOL_SPIN_COUNT", "20000"),
    }


def _limits(root: Path, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group above us that sets a limit."""
    groups = {Path()}
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        groups |= {group, *group.parents}
    for group in groups:
        try:
            words = " ".join((root / group / name).read_text() for name in names).split()
        except OSError:
            continue
        if words and all(word.isdecimal() for word in words):  # "max" and -1 mean no limit
            yield [int(word) for word in words]
