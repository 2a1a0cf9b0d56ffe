"""Make Ctrl-C and SIGTERM end the command promptly, whatever it is doing."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

EXIT_STATUS = 130
ADVICE = "interrupted: run the same again to go on, or with 0 trials to export what is stored"

_PATIENCE_SECS = 4.0
_RETRY_SECS = 0.005
_TVM_LOGGING = "tvm.s_tir.meta_schedule.logging"


@contextlib.contextmanager
def sparing_tvms_logging() -> Iterator[None]:
    """MetaSchedule logs from a C++ destructor, where a `KeyboardInterrupt` aborts the process."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if _TVM_LOGGING not in modules:
            raise KeyboardInterrupt
        threading.Timer(_RETRY_SECS, signal.pthread_kill, [threading.get_ident(), number]).start()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and signal.getsignal(number) is signal.default_int_handler
    ]
    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def prompt_exit() -> Iterator[None]:
    """Python raises only between native calls, and LLVM or a large database can take long.

    Ending the process there is as safe as SIGKILL, which the work directory and workers survive.
    """
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    ended = threading.Event()

    def watch() -> None:
        with signals:
            while received := signals.recv(1):
                if received[0] in (signal.SIGINT, signal.SIGTERM) and not ended.wait(
                    _PATIENCE_SECS
                ):
                    print(ADVICE, file=sys.stderr, flush=True)
                    os._exit(EXIT_STATUS)

    threading.Thread(target=watch, daemon=True).start()
    former_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    former_wakeup = signal.set_wakeup_fd(wakeup.fileno())
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(former_wakeup)
        signal.signal(signal.SIGTERM, former_handler)
        wakeup.close()
        # Once an interrupt has passed through an `exec` of text, as in SciPy's import, Python
        # takes it for unhandled and ends by SIGINT. The next such `exec` clears that mark.
        exec("")
