"""The process that imports TVM once and forks every worker.

A fork takes milliseconds where a new interpreter takes seconds, so a worker that has crashed or
grown is cheap to replace. The tuner cannot fork itself: its threads would not survive.

The server owns the workers and the scratch folder, and removes both when its client goes away,
even if that was killed. ``multiprocessing`` has such a server too, but it imports ``__main__``
again, which breaks scripts without a guard.
"""

import contextlib
import gc
import os
import pickle
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

_PARENT_POLL_SECS = 0.5


def serve(control: Connection, scratch: Path, client: int) -> None:
    """Answer ``None`` with a new worker's id, and a worker's id by ending it."""
    workers: set[int] = set()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gc.freeze()  # or each worker's first collection would copy every shared page
    try:
        while os.getppid() == client:
            if not control.poll(_PARENT_POLL_SECS):
                continue
            request = control.recv()
            if request is None:
                pid = _fork_worker(control, scratch)
                workers.add(pid)
                control.send(pid)
            else:
                workers.remove(request)
                control.send(_end(request))
    except (EOFError, OSError):
        pass
    finally:
        for pid in workers:
            _end(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _fork_worker(control: Connection, scratch: Path) -> int:
    descriptor = recv_handle(control)
    pid = os.fork()
    if pid == 0:
        try:
            control.close()
            _work(Connection(descriptor), scratch)
        finally:
            os._exit(0)
    os.setpgid(pid, pid)  # so that a linker it has started ends with it
    os.close(descriptor)
    return pid


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(connection: Connection, scratch: Path) -> None:
    """Host one object, and answer each call on it with (value, error)."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(scratch)  # a core dump lands here
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    factory, environment = connection.recv()
    os.environ.update(environment)
    host = factory()
    while True:
        message = connection.recv_bytes()
        try:
            method, arguments = pickle.loads(message)
            reply: tuple[object, str | None] = getattr(host, method)(*arguments), None
        except Exception as error:
            reply = None, "".join(traceback.format_exception_only(error)).strip()
        connection.send(reply)
