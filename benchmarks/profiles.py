"""Where a finished model's time goes, by timing each kernel inside whole calls."""

from __future__ import annotations

import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import tvm
from libraries import Tuned
from tvm import relax

from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.inputs import draw_inputs

_CALLS = 40


@dataclass(frozen=True)
class KernelTimes:
    tasks: float
    others: list[tuple[str, float]]  # by kind, the dearest first


def kernel_times(run: Tuned) -> KernelTimes:
    (signature,) = read_metadata(run.library).functions
    inputs = [tvm.runtime.tensor(array) for array in draw_inputs(signature.inputs, {}).values()]
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(run.library)), tvm.cpu())
    calls: list[Counter[str]] = []

    def note(_function: Any, name: str, is_start: bool, *_: Any) -> int:
        calls[-1][name] += time.perf_counter() * (-1 if is_start else 1)
        return 0

    machine.set_instrument(note)
    for _ in range(_CALLS):
        calls.append(Counter())
        machine["main"](*inputs)
    kinds: Counter[str] = Counter()
    for name in calls[0]:
        if not name.startswith("vm."):  # those take less than the timing itself
            is_task = name.removesuffix("_prepacked") in run.tasks
            kind = "" if is_task else re.sub(r"(_add|_relu)*_\d+$", "", name)
            kinds[kind] += statistics.median(call[name] for call in calls)
    return KernelTimes(kinds.pop("", 0.0), kinds.most_common())
