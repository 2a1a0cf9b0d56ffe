"""Time every point of one small design space, as data for the tests of the search.

Usage: python -m benchmarks.landscape.small tests/search/core/landscape.json
"""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path

from tvm.s_tir import Schedule

from benchmarks.landscape.store import TARGET, Landscape
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.search.core.axes import divisors
from tvm_droplet.zoo.kernels import make_kernel

KERNEL = "matmul:m=96,k=128,n=192"
EXTENTS, LIMITS = (96, 192, 128), (16, 64, 128)  # of the rows, the columns and the sum


def schedule_tiles(schedule: Schedule, sizes: tuple[int, ...] | None = None) -> None:
    """A tile of sums in registers. Without `sizes` they are drawn, as a design space does."""
    block, parts = schedule.get_sblock("C"), []
    for axis, loop in enumerate(schedule.get_loops(block)):
        chosen = sizes and [EXTENTS[axis] // sizes[axis], sizes[axis]]
        factors = schedule.sample_perfect_tile(loop, 2, LIMITS[axis], decision=chosen)
        parts.append(schedule.split(loop, factors))
    (i0, i1), (j0, j1), (k0, k1) = parts
    schedule.reorder(j0, k0, i0, k1, i1, j1)
    schedule.unroll(i1)
    schedule.vectorize(j1)
    schedule.decompose_reduction(block, k0)


def main() -> None:
    mod = as_workload(make_kernel(KERNEL))
    landscape, times = Landscape("small", mod), {}
    options = (
        [size for size in divisors(extent) if size <= limit]
        for extent, limit in zip(EXTENTS, LIMITS, strict=True)
    )
    for sizes in itertools.product(*options):
        schedule_tiles(schedule := Schedule(mod), sizes)
        time = landscape.time_of(schedule.mod)
        times["x".join(map(str, sizes))] = time and round(time, 3)
    landscape.close()
    data = {"cpu": str(TARGET.attrs["mcpu"]), "times": times}
    Path(sys.argv[1]).write_text(json.dumps(data) + "\n")


if __name__ == "__main__":
    main()
