"""What the timing worker does: hold one task's tensors, and run kernels on them."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..targets.rpc import Tracker
from ..targets.sites import RemoteSite, Site
from ..verify.inputs import Supplied, guess_parameters, make_arguments
from ..verify.reference import Reference
from . import repacking
from .timing import DeviceTimer, Timer


@dataclass(frozen=True)
class Kernel:
    path: str
    tensors: tuple[tuple[str, tuple[int, ...]], ...]  # type and shape of each argument
    device: str
    reference: Path | None  # the task's stored `Reference`, if the task is known


class Bench:
    def __init__(self) -> None:
        self._site = Site()
        self._case: object = None
        self._loading_secs = 0.0
        self._reference: Reference | None = None
        self._tensors: list[Any] = []
        self._loaded: dict[Kernel, Timer] = {}

    def make_reference(
        self, mod: tvm.IRModule, target_json: str, supplied: Supplied, path: Path
    ) -> float:
        """Run the unscheduled kernel, store its `Reference` at `path` and return its time."""
        reference = Reference.compute(mod, target_json, supplied)
        reference.save(path)
        return reference.secs

    def look(self, kernel: Kernel, supplied: Supplied, cpu_secs: float) -> float:
        """A kernel cannot be interrupted, so SIGPROF ends the worker after `cpu_secs`."""
        start = time.process_time()
        timer = self._load(kernel, supplied)
        if isinstance(timer, DeviceTimer):  # a GPU or a server would go on without the worker
            return timer.look()
        self._loading_secs = max(self._loading_secs, time.process_time() - start)
        if cpu_secs < math.inf:  # giving up must save more than loading again costs
            signal.setitimer(signal.ITIMER_PROF, cpu_secs + self._loading_secs)
        try:
            first_secs = timer.call()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return timer.look(first_secs)

    def sample(self, kernel: Kernel, supplied: Supplied) -> float:
        return self._load(kernel, supplied).sample()

    def check(self, kernel: Kernel, supplied: Supplied) -> tuple[bool, str | None]:
        """Whether the output could be compared, and what is wrong with it."""
        loaded, reference = self._load(kernel, supplied), self._reference
        repackings = repacking.load(kernel.path)
        if reference is None or (repackings is None and reference.may_repack):
            return False, None
        arrays = list(reference.arguments)
        for change in repackings or []:
            arrays[change.position] = change.apply(arrays[change.position])
        for tensor, array in zip(loaded.arguments, arrays, strict=True):
            tensor.copyfrom(array)
        loaded.call()
        return True, reference.judge({i: loaded.arguments[i].numpy() for i in reference.outputs})

    def keep_only(self, kernels: Collection[Kernel]) -> None:
        self._loaded = {k: loaded for k, loaded in self._loaded.items() if k in kernels}

    def _load(self, kernel: Kernel, supplied: Supplied) -> Timer:
        if kernel not in self._loaded:
            self._hold_tensors_of(kernel, supplied)
            device = self._site.device(kernel.device)
            # Repacked weights are views, so that all of a task's kernels use the same memory.
            arguments = [
                tensor._create_view(shape)
                if math.prod(shape) == math.prod(tensor.shape)
                else tvm.runtime.tensor(np.resize(tensor.numpy(), shape), device)
                for tensor, (_, shape) in zip(self._tensors, kernel.tensors, strict=True)
            ]
            timer = DeviceTimer if self._site.is_remote or kernel.device != "cpu" else Timer
            self._loaded[kernel] = timer(self._site.load(kernel.path), arguments, device)
        return self._loaded[kernel]

    def _hold_tensors_of(self, kernel: Kernel, supplied: Supplied) -> None:
        case = kernel.reference or [(dtype, math.prod(shape)) for dtype, shape in kernel.tensors]
        if case == self._case:
            return
        self._case, self._tensors, self._loaded = None, [], {}
        self._reference = Reference.load(kernel.reference) if kernel.reference else None
        if self._reference:
            arrays = self._reference.arguments
        else:
            arrays = make_arguments(guess_parameters(kernel.tensors), supplied)
        device = self._site.device(kernel.device)
        self._tensors = [tvm.runtime.tensor(array, device) for array in arrays]
        self._case = case


class RemoteBench(Bench):
    """The tensors and the kernels are on one RPC server, for as long as the worker lives."""

    def connect(self, tracker: Tracker, lease_secs: float, threads: int | None) -> int | None:
        """Returns the threads that the server has given."""
        self._site = site = RemoteSite(tracker.request(lease_secs))
        return threads and site.use_threads(threads)

    def ping(self) -> None:
        """Raise if the session has ended, or a kernel has left the GPU unusable."""
        assert isinstance(self._site, RemoteSite)
        self._site.threads()
        for tensor in self._tensors[:1]:
            tensor.device.sync()
