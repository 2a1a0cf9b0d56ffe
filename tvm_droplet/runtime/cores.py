"""The cores that this process may use, container limits included."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError, require_count

CGROUPS = Path("/sys/fs/cgroup")

# What taskset allowed, before the program could pin a thread. A forked child has none, for the
# mask that it gets or sets is its share of the machine.
_cpus_at_import = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
os.register_at_fork(after_in_child=_cpus_at_import.clear)


def allowed_cpus() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    with unpinned():
        return sorted(_cpus_of_all_threads())


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """If the program has pinned all its threads to one core, lend this one the others again.

    Linux grants only those that the control group still has.
    """
    if len(_cpus_at_import) < 2 or len(pinned := _cpus_of_all_threads()) > 1:
        yield
        return
    with contextlib.suppress(OSError):  # it has none of them, or a sandbox forbids it
        os.sched_setaffinity(0, _cpus_at_import)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, pinned)


def _cpus_of_all_threads() -> set[int]:
    cpus = os.sched_getaffinity(0)
    # TVM's default pool ties the thread that starts it to half the cores. Others keep them all.
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(int(thread))
    return cpus


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """The cores in the affinity mask, cut down to the container's CPU limit."""
    limits = [
        *cgroup_limits(cgroups, "cpu.max"),
        *cgroup_limits(cgroups / "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return max(1, min([len(allowed_cpus()), *(quota // period for quota, period in limits)]))


def thread_count(asked: int | None, in_target: int | None = None) -> int:
    """What the caller asks for, else ``TVM_NUM_THREADS``, else the target's cores, else all."""
    variable = os.environ.get("TVM_NUM_THREADS")
    if asked is None and variable:
        if not variable.strip().isdecimal() or int(variable) < 1:
            raise InputError(f"TVM_NUM_THREADS must be a positive whole number, not '{variable}'")
        return int(variable)
    return require_count("threads", in_target if asked is None else asked) or usable_cores()


def cgroup_limits(root: Path, *names: str) -> Iterator[list[int]]:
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
