"""Time kernels on one RPC server, through a worker that holds its session."""

import contextlib
import time
from typing import Any

from tvm.runtime import Device, Tensor

from ...targets.rpc import Tracker, load_remotely
from ..errors import OutOfTime, WorkerError
from ..kernel_host import Kernel, KernelHost
from ..local import RunSettings, WorkerStopwatch
from ..process.workers import Worker
from ..timing import DeviceTimer, Timer
from .dispatcher import ServerLost

_ANSWER_SECS = 10.0
_GRACE_SECS = 2.0  # a call may end after the deadline: cutting it off could kill the server
_BIG_CORES_FIRST = 1  # TVM's affinity mode kBig


class RemoteKernelHost(KernelHost):
    """The tensors and the kernels are on the server, for as long as the worker lives."""

    def connect(self, tracker: Tracker, lease_secs: float, threads: int | None) -> int:
        """Shrink the server's pool to `threads`, and return its size: it cannot grow."""
        self._session = tracker.request(lease_secs)
        self._device = self._session.device
        if threads and self.ping() > threads:
            self._session.get_function("runtime.config_threadpool")(_BIG_CORES_FIRST, threads)
        return self.ping()

    def ping(self) -> int:
        """The pool's size. It raises if the session has ended, or a kernel has broken the GPU."""
        for tensor in self._tensors[:1]:
            tensor.device.sync()
        return int(self._session.get_function("runtime.NumThreads")())

    def _timer(self, kernel: Kernel, arguments: list[Tensor], device: Device) -> Timer:
        return DeviceTimer(load_remotely(self._session, kernel.path), arguments, device)


class ServerStopwatch(WorkerStopwatch):
    """When its session has ended, every method raises `ServerLost`."""

    def __init__(self, worker: Worker, settings: RunSettings, lease_secs: float) -> None:
        super().__init__(worker, settings)
        self.lease_secs, self._start = lease_secs, time.monotonic()
        self.is_dismissed = False

    @property
    def age(self) -> float:
        return time.monotonic() - self._start

    def connect(self, tracker: Tracker) -> int | None:
        """The threads that the server has given, if there was one."""
        arguments = tracker, self.lease_secs, self.settings.threads
        try:
            return self.worker.call("connect", *arguments, timeout=_ANSWER_SECS)
        except (WorkerError, OSError):  # another client was quicker, or the server is dead
            self.worker.stop()
            return None

    def require_answer(self, running: Kernel | None = None) -> None:
        with contextlib.suppress(WorkerError):
            if self.worker.is_running:
                self.worker.call("ping", timeout=_ANSWER_SECS)
                return
        raise ServerLost(running)

    def _send(self, method: str, *arguments: object, grace_secs: float = _GRACE_SECS) -> Any:
        if self.is_dismissed:
            raise OutOfTime
        if not self.worker.is_running:
            raise ServerLost(None)
        return super()._send(method, *arguments, grace_secs=grace_secs)

    def _recover(self, kernel: Kernel) -> None:
        self.require_answer(kernel)
