"""What the timing worker does: hold one task's tensors, and run kernels on them."""

import math
import os
import pickle
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tvm
from tvm.runtime import Device, Tensor

from ..loops.loop_nest import nests_of, repackable_tensors
from ..runtime.tensors import TensorSpec
from ..runtime.threads import use_every_kind_of_core
from ..verify.inputs import Given, draw_inputs
from ..verify.reference import Reference
from ..verify.unscheduled import UnscheduledKernel
from . import repacking
from .in_model import InModelTimer, Setting, Stage
from .timing import DeviceTimer, Timer

if TYPE_CHECKING:
    from tvm.s_tir.meta_schedule.arg_info import TensorInfo


@dataclass(frozen=True)
class Kernel:
    path: str
    tensors: tuple[TensorSpec, ...]
    device: str
    reference: Path | None  # what `make_reference` has stored, if the task is known
    setting: Setting | None = None  # for a model's task


def built_kernel(
    path: str,
    args_info: Sequence["TensorInfo"],
    device: str,
    reference: Path | None,
    setting: Setting | None = None,
) -> Kernel:
    tensors = (
        TensorSpec(f"#{position}", tuple(map(int, info.shape)), str(info.dtype))
        for position, info in enumerate(args_info)
    )
    return Kernel(
        str(path), tuple(tensors), "cpu" if device == "llvm" else str(device), reference, setting
    )


class KernelHost:
    def __init__(self) -> None:
        use_every_kind_of_core(int(os.environ.get("TVM_NUM_THREADS") or 1))  # as `load()` does
        self._device = tvm.device
        self._case: object = None
        self._loading_secs = 0.0
        self._reference: Reference | None = None
        self._may_repack = False
        self._stage: Stage | None = None
        self._tensors: list[Tensor] = []
        self._loaded: dict[Kernel, Timer] = {}

    def make_reference(self, mod: tvm.IRModule, target: str, given: Given, path: Path) -> float:
        """Run the unscheduled kernel, store its reference at `path` and return its time."""
        kernel = UnscheduledKernel(mod, target)
        reference = kernel.reference(given)
        may_repack = any(repackable_tensors(nest.block, mod) for nest in nests_of(kernel.func))
        with path.open("wb") as file:
            pickle.dump((reference, may_repack), file, pickle.HIGHEST_PROTOCOL)
        tensors = list(map(tvm.runtime.tensor, reference.inputs.values()))
        return Timer(kernel.module, tensors, tvm.cpu()).probe(kernel.secs)

    def probe(self, kernel: Kernel, given: Given, cpu_secs: float) -> float:
        """A kernel cannot be interrupted, so SIGPROF ends the worker after `cpu_secs`."""
        start = time.process_time()
        timer = self._load(kernel, given)
        if isinstance(timer, DeviceTimer):  # a GPU or a server would go on without the worker
            return timer.probe()
        self._loading_secs = max(self._loading_secs, time.process_time() - start)
        if cpu_secs < math.inf:  # giving up must save more than loading again costs
            signal.setitimer(signal.ITIMER_PROF, cpu_secs + self._loading_secs)
        try:
            first_secs = timer.call()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return timer.probe(first_secs)

    def sample(self, kernel: Kernel, given: Given) -> float:
        return self._load(kernel, given).sample()

    def check(self, kernel: Kernel, given: Given) -> tuple[bool, str | None]:
        """Whether the output could be compared, and what is wrong with it."""
        loaded, reference = self._load(kernel, given), self._reference
        repackers = repacking.load(kernel.path)
        if reference is None or (repackers is None and self._may_repack):
            return False, None
        tensors = dict(zip(reference.inputs, loaded.arguments, strict=True))
        for position, (name, array) in enumerate(reference.inputs.items()):
            repacker = (repackers or {}).get(position)
            tensors[name].copyfrom(repacking.apply(repacker, array) if repacker else array)
        loaded.call_as_given()
        return True, reference.mismatch([tensors[n].numpy() for n in reference.output_names])

    def keep_only(self, kept: Kernel | None) -> None:
        self._loaded = {kernel: timer for kernel, timer in self._loaded.items() if kernel == kept}

    def _load(self, kernel: Kernel, given: Given) -> Timer:
        if kernel not in self._loaded:
            device = self._device(kernel.device)
            self._hold_tensors_of(kernel, given, device)
            # Repacked weights are views, so that all of a task's kernels use the same memory.
            arguments = [
                tensor._create_view(spec.shape)  # noqa: SLF001 (TVM has no public form)
                if math.prod(spec.shape) == math.prod(tensor.shape)
                else tvm.runtime.tensor(np.resize(tensor.numpy(), spec.fixed_shape), device)
                for tensor, spec in zip(self._tensors, kernel.tensors, strict=True)
            ]
            self._loaded[kernel] = self._timer(kernel, arguments, device)
        return self._loaded[kernel]

    def _timer(self, kernel: Kernel, arguments: list[Tensor], device: Device) -> Timer:
        if setting := kernel.setting:
            self._stage = self._stage or Stage(setting, int(os.environ["TVM_NUM_THREADS"]))
            return InModelTimer(kernel.path, arguments, setting, self._stage)
        kind = Timer if kernel.device == "cpu" else DeviceTimer
        return kind(tvm.runtime.load_module(kernel.path), arguments, device)

    def _hold_tensors_of(self, kernel: Kernel, given: Given, device: Device) -> None:
        case = kernel.reference or [(spec.dtype, math.prod(spec.shape)) for spec in kernel.tensors]
        if case == self._case:
            return
        self._case, self._reference, self._tensors, self._loaded = None, None, [], {}
        if kernel.reference:
            with kernel.reference.open("rb") as file:
                self._reference, self._may_repack = pickle.load(file)
        arrays = self._reference.inputs if self._reference else draw_blindly(kernel.tensors, given)
        self._tensors = [tvm.runtime.tensor(array, device) for array in arrays.values()]
        self._case = case


def draw_blindly(specs: tuple[TensorSpec, ...], given: Given) -> dict[str, np.ndarray]:
    """From types and shapes alone, where any integer might be an index or a divisor."""

    def integers(spec: TensorSpec) -> range:
        extents = [n for other in specs if other is not spec for n in other.fixed_shape if n > 1]
        return range(1, min([*extents, 128]) if extents else 2)

    return draw_inputs(specs, given, integers)
