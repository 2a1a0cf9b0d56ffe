"""Time a kernel as a model runs it: on cold weights, fresh inputs and the library's own threads."""

import ctypes
import itertools
import math
import time
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Tensor

from .stand_ins import share_runtime
from .timing import Timer

_MOST_COLD_BYTES = 256 << 20  # more than a cache holds
_LEAST_COLD_BYTES = 1 << 12  # of one tensor
_MOST_COPIES = 1024
_PAGE = 4096


@dataclass(frozen=True)
class Setting:
    runtime: str  # the path of a library with the threads
    weights: frozenset[int]  # the positions of the constants among the kernel's parameters
    model_bytes: int  # that the model reads between two uses of a weight


class Stage:
    """What the timers of one worker share."""

    def __init__(self, setting: Setting, threads: int) -> None:
        self.runtime = ctypes.CDLL(setting.runtime)
        self.runtime.create_team.restype = ctypes.c_void_p
        self.runtime.lead_team(ctypes.c_void_p(self.runtime.create_team(threads)))
        self._ring, self.turns = np.empty(0, "uint8"), itertools.count()

    def copies(self, tensor: Tensor, total_bytes: int) -> list[Tensor]:
        """Stand-ins for a weight that together take so many bytes. Their values are arbitrary."""
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        step = max(size + -size % _PAGE, total_bytes // _MOST_COPIES // _PAGE * _PAGE)
        count = total_bytes // step
        if (
            count < 2
            or size < _LEAST_COLD_BYTES
            or str(tensor.dtype) not in ("float32", "int8", "int32")
        ):
            return [tensor]
        if self._ring.size < total_bytes + _PAGE:
            values = np.random.default_rng(0).normal(0, 0.05, 1 << 16).astype("float32")
            self._ring = np.resize(values.view("uint8"), total_bytes + _PAGE)
        first = -self._ring.ctypes.data % _PAGE
        places = (first + number * step for number in range(count))
        views = (np.ndarray(tensor.shape, str(tensor.dtype), self._ring, at) for at in places)
        return list(map(tvm_ffi.from_dlpack, views))


class InModelTimer(Timer):
    def __init__(self, path: str, arguments: list[Tensor], setting: Setting, stage: Stage) -> None:
        super().__init__(tvm.runtime.load_module(path), arguments, tvm.cpu())
        code, self._stage = ctypes.CDLL(path), stage
        share_runtime(stage.runtime, code)
        stage.runtime.dlclose(ctypes.c_void_p(code._handle))  # noqa: SLF001 (public all the same)
        total = min(setting.model_bytes, _MOST_COLD_BYTES)
        self._choices = [
            stage.copies(tensor, total) if position in setting.weights else [tensor]
            for position, tensor in enumerate(arguments)
        ]
        self._inputs = [
            (tensor, tensor.numpy())
            for position, tensor in enumerate(arguments[:-1])
            if position not in setting.weights
        ]

    def call_as_given(self) -> None:
        self._function(*self.arguments)

    def call(self) -> float:
        turn = next(self._stage.turns)
        arguments = [choices[turn % len(choices)] for choices in self._choices]
        for tensor, values in self._inputs:
            addresses = map(ctypes.c_void_p, (tensor.data_ptr(), values.ctypes.data))
            self._stage.runtime.produce(*addresses, ctypes.c_size_t(values.nbytes))
        start = time.perf_counter()
        self._function(*arguments)
        return time.perf_counter() - start

    def _evaluate(self, calls: int) -> float:
        return sum(self.call() for _ in range(calls)) / calls
