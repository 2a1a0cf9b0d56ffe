"""The tuner's end of the fork server."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import ClassVar

from ...errors import TuningError, writing_to
from ...runtime.cores import allowed_cpus
from ...targets.telemetry import NO_TELEMETRY

# For a process that forks users of the GPU. Where PyTorch is installed, importing TVM would start
# CUDA, which no child could then use.
FORK_SAFE = {"TVM_FFI_DISABLE_TORCH_C_DLPACK": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_SERVER_SOURCE = """
import sys
from multiprocessing.connection import Connection
from pathlib import Path
sys.path[:] = sys.argv[4:]
import tvm_droplet.tuner.api  # all that a worker needs, so that none imports it for itself
from tvm_droplet.measure.process import fork_server
fork_server.serve(Connection(int(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))
"""


class ForkServer:
    """All builders and runners of a process share one."""

    _shared: ClassVar[ForkServer | None] = None
    _lock: ClassVar = threading.RLock()

    def __init__(self) -> None:
        with writing_to("the temporary folder"):
            self.scratch = Path(tempfile.mkdtemp(prefix="tvm_droplet-"))
        self.owner = os.getpid()
        self.users = 0
        self._answered = False
        self._start()

    @classmethod
    @contextlib.contextmanager
    def lease(cls) -> Iterator[ForkServer]:
        """Start the server if need be, without waiting for it; the last user stops it."""
        with cls._lock:
            if cls._shared is None or cls._shared.owner != os.getpid():
                cls._shared = cls()
            server = cls._shared
            server.users += 1
        try:
            yield server
        finally:
            with cls._lock:
                server.users -= 1
                if not server.users and server.owner == os.getpid():
                    cls._shared = None
                    server.stop()

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self._process.poll() is not None and self._answered:
                self._start()
            try:
                self._control.send(None)
                send_handle(self._control, theirs.fileno(), self._process.pid)
                pid = self._reply()
            except (EOFError, OSError):
                lines = self._log.read_text(errors="replace").strip().splitlines()
                cause = lines[-1] if lines else "no message"
                raise TuningError(f"the worker processes could not start: {cause}") from None
            self._forked.add(pid)
            return pid, ours

    def end(self, pid: int) -> int | None:
        """Kill a worker, and return its exit code: the negative of a signal if one ended it."""
        with self._lock:
            if pid not in self._forked:  # its server has died
                return None
            self._forked.remove(pid)
            try:
                self._control.send(pid)
                return self._reply()
            except (EOFError, OSError):
                return None

    def _reply(self) -> int:
        # A request that was interrupted has left its reply in the pipe.
        self._unanswered += 1
        while self._unanswered:
            reply = self._control.recv()
            self._unanswered -= 1
        self._answered = True
        return reply

    def _start(self) -> None:
        self.scratch.mkdir(exist_ok=True)
        self._log = self.scratch / "workers.log"
        self._control, theirs = Pipe()
        self._unanswered = 0
        self._forked: set[int] = set()
        arguments = [theirs.fileno(), self.scratch, self.owner, *map(os.path.abspath, sys.path)]
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVER_SOURCE, *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={
                    **NO_TELEMETRY,
                    **os.environ,
                    **FORK_SAFE,
                    "OPENBLAS_NUM_THREADS": "1",
                    "TMPDIR": str(self.scratch),
                },
                start_new_session=True,  # Ctrl-C is the client's to handle
            )
        if hasattr(os, "sched_setaffinity"):  # or it inherits a mask that TVM gave this thread
            os.sched_setaffinity(self._process.pid, allowed_cpus())

    def stop(self) -> None:
        self._control.close()
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)
