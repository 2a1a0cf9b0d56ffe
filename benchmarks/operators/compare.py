"""Compile each case without tuning, check it, and time it in turns with ONNX Runtime.

Both sides have one thread, and go from NumPy arrays to NumPy arrays. The worst ratios come first.
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

from scipy.stats import gmean

import tvm_droplet
from benchmarks.common.graphs import Graph
from benchmarks.common.tables import header, row
from benchmarks.operators.cases import CASES
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

TARGET = tvm_droplet.host_target(threads=1)
_LEAST_SECS = 50e-6  # of ONNX Runtime's, below which a call is mostly its own overhead
_ROUNDS, _BLOCK_SECS = 4, 0.01


class Timing(NamedTuple):
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def timing_of(name: str) -> Timing:
    graph = Graph(21)
    results = CASES[name](graph)
    model = graph.model(*[results] if isinstance(results, str) else results)
    with tempfile.TemporaryDirectory() as folder:
        workload, path = read_workload(model, TARGET, inputs=graph.feeds), Path(folder, "case.so")
        export(workload, None, TargetMachine(TARGET), path, {})
        library = tvm_droplet.load(path)
    calls = (
        partial(library.run, graph.feeds),
        partial(open_session(model, 1).run, None, graph.feeds),
    )
    samplers = {side: partial(timeit, call, number=1) for side, call in enumerate(calls)}
    return Timing(*in_turns(samplers, _ROUNDS, _BLOCK_SECS).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a part of the names, as a regex")
    parser.add_argument("--worst", type=int, default=20, help="how many rows to show")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    timings, refused = {}, {}
    for name in filter(re.compile(options.pattern).search, CASES):
        try:
            timings[name] = timing_of(name)
            print(f"{name}: {timings[name].ratio:.2f}", file=sys.stderr, flush=True)
        except (tvm_droplet.InputError, tvm_droplet.TuningError) as error:
            refused[name] = error
    counted = {name: x for name, x in timings.items() if x.theirs > _LEAST_SECS}
    header("µs", "ours", "ONNX Runtime", "ratio")
    for name, x in sorted(counted.items(), key=lambda item: -item[1].ratio)[: options.worst]:
        row(name, f"{x.ours * 1e6:,.0f}", f"{x.theirs * 1e6:,.0f}", f"{x.ratio:.2f}")
    for label, group in ("that take ONNX Runtime over 50 µs", counted), ("cases", timings):
        ratios = [x.ratio for x in group.values()]
        above = f"{sum(ratio > 2 for ratio in ratios)} above 2"
        row(f"all {len(group)} {label}", "", above, f"{gmean(ratios):.2f}")
    for name, error in refused.items():
        print(f"refused: {name}: {error}")


if __name__ == "__main__":
    main()
