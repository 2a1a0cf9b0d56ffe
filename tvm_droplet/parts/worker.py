"""The process that makes a plan for a session. `session/compiling.py` is its other end."""

import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

from ..errors import InputError, TuningError
from .planner import make_plan


def serve(folder_name: str) -> None:
    """A line of input says that the request is there. Each line of output is progress."""
    folder, progress = Path(folder_name), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever else is printed goes to the log
    os.environ["TMPDIR"] = folder_name  # so that nothing is left, however this ends
    has_request = threading.Event()
    threading.Thread(target=_watch_the_session, args=[folder, has_request], daemon=True).start()
    has_request.wait()
    request = pickle.loads((folder / "request").read_bytes())
    try:
        plan = make_plan(request, folder, lambda doing: print(doing, file=progress))
    except (InputError, TuningError) as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    (folder / "plan").write_bytes(pickle.dumps(plan))
    os._exit(0)  # freeing all of TVM's objects would take a second


def _watch_the_session(folder: Path, has_request: threading.Event) -> None:
    """If the program ends first, nobody wants the plan."""
    while os.read(0, 1):
        has_request.set()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
