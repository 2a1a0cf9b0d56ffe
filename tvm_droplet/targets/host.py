"""The memory that this process may use, and how its workers get their threads."""

import os
from pathlib import Path

import psutil

from ..runtime.cores import CGROUPS, allowed_cpus, cgroup_limits


def available_memory(cgroups: Path = CGROUPS) -> int:
    """The bytes that are free, cut down to the container's memory limit."""
    limits = [
        *cgroup_limits(cgroups, "memory.max"),
        *cgroup_limits(cgroups / "memory", "memory.limit_in_bytes"),
    ]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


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
