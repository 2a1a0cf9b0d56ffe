"""Time one loaded kernel."""

import math
import time

from tvm.runtime import Device, Module, Tensor

_SAMPLE_SECS = 1.5e-3  # shorter kernels are called repeatedly for one sample
_COLD_SECS = 4e-3  # in a first call shorter than this, page faults and waking threads weigh much
_SHORTEST_SECS = 1e-7  # a device's clock can read zero


class Timer:
    def __init__(self, module: Module, arguments: list[Tensor], device: Device) -> None:
        self.arguments = arguments
        self._module = module
        self._function = module[module.entry_name]
        self._device = device
        self._calls = 0  # in one sample

    def call(self) -> float:
        start = time.perf_counter()
        self._function(*self.arguments)
        self._device.sync()
        return time.perf_counter() - start

    def call_as_given(self) -> None:
        """On `arguments`, for a check."""
        self.call()

    def probe(self, first_secs: float | None = None) -> float:
        """The quickest usable time, which is one call of a long kernel. It sizes the samples."""
        first_secs = first_secs or self.call()
        self._calls = 1
        if first_secs > _COLD_SECS:
            return first_secs
        self._calls = math.ceil(_SAMPLE_SECS / min(first_secs, self.call()))
        return self.sample()

    def sample(self) -> float:
        if not self._calls:
            self.probe()
        # TVM's timer would add a warm-up call.
        return self.call() if self._calls == 1 else self._evaluate(self._calls)

    def _evaluate(self, calls: int) -> float:
        timer = self._module.time_evaluator(self._module.entry_name, self._device, number=calls)
        return max(float(timer(*self.arguments).mean), _SHORTEST_SECS)


class DeviceTimer(Timer):
    """By the device's own clock, which leaves out the network and the wait for a GPU."""

    def probe(self, first_secs: float | None = None) -> float:
        secs = self._evaluate(1)
        self._calls = math.ceil(_SAMPLE_SECS / secs)
        return secs if self._calls == 1 else self.sample()

    def sample(self) -> float:
        return self._evaluate(self._calls) if self._calls else self.probe()
