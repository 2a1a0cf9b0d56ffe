"""A bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import units

if TYPE_CHECKING:
    from tqdm import tqdm

_LINE_SECS = 10.0
_QUIET_SECS = 3.0  # a stage that ends sooner is not worth a line


@contextlib.contextmanager
def redirected(logger: logging.Logger, handler: logging.Handler, level: int) -> Iterator[None]:
    saved = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers, level, logger.propagate = saved
        logger.setLevel(level)
        with contextlib.suppress(OSError):
            handler.close()


class Progress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: tqdm | None = None
        self._start = self._last_line = 0.0
        self._deadline = math.inf
        self._budget: int | None = None
        self._trials = 0
        self._phases: set[str] = set()

    def showing_messages(self) -> contextlib.AbstractContextManager[None]:
        """Print the package's notices, unless the program has set up logging itself."""
        logger = logging.getLogger(__name__.partition(".")[0])
        if not self._enabled or logger.hasHandlers():
            return contextlib.nullcontext()
        return redirected(logger, _Printer(self), logger.level or logging.INFO)

    @contextlib.contextmanager
    def stage(self, doing: str) -> Iterator[None]:
        """For work that has no trials to count: say what it is, and for how long it has gone on."""
        start, ended = time.monotonic(), threading.Event()

        def report() -> None:
            pause = _QUIET_SECS
            while not ended.wait(pause):
                self.write(f"{doing}: {units.duration(time.monotonic() - start)} so far")
                pause = _LINE_SECS

        # The work itself is in long calls of TVM and ONNX Runtime, which tell nothing.
        reporter = threading.Thread(target=report, daemon=True)
        if self._enabled:
            reporter.start()
        try:
            yield
        finally:
            ended.set()
            if reporter.is_alive():
                reporter.join()

    @contextlib.contextmanager
    def bar(self, deadline: float, trials: int | None) -> Iterator[None]:
        self._start = self._last_line = time.monotonic()
        self._deadline, self._budget = deadline, trials
        if self._enabled and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            layout = "{percentage:3.0f}% |{bar:20}| {desc}"
            self._bar = tqdm(
                total=1.0, desc="starting", bar_format=layout, mininterval=0, miniters=0
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    def advance(self, trials: int, phase: str, latency: float, covered: int, tasks: int) -> None:
        self._trials += trials
        now = time.monotonic()
        elapsed, left = now - self._start, max(self._deadline - now, 0.0)
        if self._budget and self._trials:
            left = min(left, elapsed / self._trials * (self._budget - self._trials))
        best = f"best {units.latency(latency)}" if covered else "no result yet"
        if tasks > 1 and covered:
            best = f"estimate {units.latency(latency)}"
            best += f" for {covered} of {tasks} tasks" if covered < tasks else ""
        text = f"{phase}: {self._trials} trials, {best}"
        text += f", {units.duration(left)} left" if left < math.inf else ""
        if self._bar is not None:
            self._bar.n = elapsed / (elapsed + left)
            self._bar.set_description_str(text)
        elif self._enabled and (phase not in self._phases or now > self._last_line + _LINE_SECS):
            self._last_line = now
            self.write(text)
        self._phases.add(phase)

    def write(self, text: str) -> None:
        if self._bar is not None:
            self._bar.write(text, file=sys.stderr)
        elif self._enabled:
            print(text, file=sys.stderr, flush=True)


class _Printer(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._progress.write(prefix + record.getMessage())
