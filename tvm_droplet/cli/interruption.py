"""Make Ctrl-C and SIGTERM end the command promptly, whatever it is doing."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

EXIT_STATUS = 130
_PATIENCE_SECS = 4.0


@contextlib.contextmanager
def prompt_exit(notice: str) -> Iterator[None]:
    """Python raises only between native calls, and LLVM or a large database can take long.

    Ending the process there is as safe as SIGKILL, which the work directory and workers survive.
    It then prints the `notice`.
    """
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    ended = threading.Event()

    def watch() -> None:
        with signals:
            while received := signals.recv(1):
                is_stop = received[0] in (signal.SIGINT, signal.SIGTERM)
                if is_stop and not ended.wait(_PATIENCE_SECS):
                    print(notice, file=sys.stderr, flush=True)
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
