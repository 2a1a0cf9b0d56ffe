"""A stock tracker and stock servers on 127.0.0.1, for the fleet's benchmark and tests."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from tvm_droplet.measure.process.fork_client import FORK_SAFE
from tvm_droplet.targets.rpc import Tracker

HOST = "127.0.0.1"


class LocalFleet:
    def __init__(self) -> None:
        self.port = _free_port()
        self._processes: list[subprocess.Popen] = []
        ports = ["--port", str(self.port), "--port-end", str(self.port + 1)]
        self.start([sys.executable, "-m", "tvm.exec.rpc_tracker", "--host", HOST, *ports])
        _wait_until(self._tracker_listens)

    def __enter__(self) -> LocalFleet:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            self.kill(process)

    def address(self, key: str) -> tuple[str, int, str]:
        return HOST, self.port, key

    def add_servers(self, key: str, count: int) -> list[subprocess.Popen]:
        """They take seconds to report to the tracker: see `wait_for`."""
        command = [sys.executable, "-m", "tvm.exec.rpc_server", "--host", HOST]
        command += ["--tracker", f"{HOST}:{self.port}", "--key", key]
        ports = [_free_port() for _ in range(count)]
        return [self.start([*command, "--port", str(p), "--port-end", str(p + 9)]) for p in ports]

    def wait_for(self, key: str, free: int) -> None:
        _wait_until(lambda: Tracker(*self.address(key)).free_servers() >= free)

    def start(self, command: Sequence[str]) -> subprocess.Popen:
        environment = {**os.environ, **FORK_SAFE, "TVM_NUM_THREADS": "1", "TVM_BIND_THREADS": "0"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **quiet)
        self._processes.append(process)
        return process

    @staticmethod
    def kill(process: subprocess.Popen) -> None:
        """With the processes that it has started."""
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _tracker_listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the fleet did not come up")
        time.sleep(0.1)
