"""Trials per second against the number of RPC servers, with a simulated device.

Each kernel sleeps in every call, as a stand-in for a board that is busy while this machine's
cores are free. The tracker, the servers, the uploads and the timing decisions are real.
"""

from __future__ import annotations

import argparse
import tempfile

import tvm
from tvm import te

import tvm_droplet
from benchmarks.common.local_fleet import LocalFleet


def sleeping_matmul(size: int, call_ms: float) -> tvm.tirx.PrimFunc:
    a, b, k = te.placeholder((size, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
    product = te.compute((size, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    micros = round(1000 * call_ms)
    busy = te.compute((1,), lambda _: tvm.tirx.call_extern("int32", "usleep", micros), name="busy")
    return te.create_prim_func([a, b, product, busy])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--call-ms", type=float, default=40.0, help="the device's time for a call")
    parser.add_argument("--secs", type=float, default=45.0)
    options = parser.parse_args()
    sizes = (32, 48, 64, 96)
    module = tvm.IRModule({f"matmul{n}": sleeping_matmul(n, options.call_ms) for n in sizes})
    print(f"| servers | trials in {options.secs:g} s | over the first row |\n|---|---|---|")
    with LocalFleet() as fleet:
        started, first = 0, None
        for servers in sorted(options.servers):
            fleet.add_servers("board", servers - started)
            fleet.wait_for("board", started := servers)
            with tempfile.TemporaryDirectory() as folder:
                trials = tvm_droplet.tune(
                    module,
                    target=tvm_droplet.host_target(threads=1),
                    rpc=fleet.address("board"),
                    work_dir=folder,
                    time_limit=options.secs,
                    progress=False,
                ).trials
            first = first or trials
            print(f"| {servers} | {trials} | {trials / first:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
