"""Have a plan made by another process.

The compiler needs TVM, which is large, holds the interpreter's lock for seconds, and can crash.
None of that should touch a server.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import TracebackType

from ..errors import TuningError, cause
from ..targets.telemetry import NO_TELEMETRY
from .plan import Plan, Request

logger = logging.getLogger(__name__)

# Where PyTorch is installed, TVM would spend seconds on importing it.
_SOURCE = """
import sys
sys.path[:], sys.modules["torch"] = sys.argv[2:], None
from tvm_droplet.parts.worker import serve
serve(sys.argv[1])
"""
_LINE_SECS = 10.0


class Compiler:
    """It starts at once, and imports TVM while its request is being prepared."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._start, self._doing = folder, time.monotonic(), "starting"
        with (folder / "errors.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SOURCE, str(folder), *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,  # it ends when this closes, however we end
                stdout=subprocess.PIPE,
                stderr=log,
                env={**NO_TELEMETRY, **os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is ours to handle
            )

    def plan(self, request: Request) -> Plan:
        """The plan's files are in the folder."""
        assert self._process.stdin and self._process.stdout
        try:
            (self._folder / "request").write_bytes(pickle.dumps(request))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TuningError(f"the inputs cannot be handed to the compiler: {error}") from None
        ended = threading.Event()
        threading.Thread(target=self._show_progress, args=[ended], daemon=True).start()
        try:
            os.write(self._process.stdin.fileno(), b"\n")
            for line in self._process.stdout:
                self._doing = line.decode(errors="replace").strip()
        except BrokenPipeError:
            pass  # its log says why
        finally:
            ended.set()
        if status := self._process.wait():
            last = (self._folder / "errors.log").read_text(errors="replace").strip().splitlines()
            how = f"was ended by signal {-status}" if status < 0 else "failed"
            raise TuningError(f"the compiler {how}" + (f": {cause(last[-1])}" if last else ""))
        plan: Plan = pickle.loads((self._folder / "plan").read_bytes())
        return plan

    def _show_progress(self, ended: threading.Event) -> None:
        while not ended.wait(_LINE_SECS):
            logger.warning("%s: %.0f s so far", self._doing, time.monotonic() - self._start)

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._process.kill()
        self._process.__exit__(kind, error, trace)
