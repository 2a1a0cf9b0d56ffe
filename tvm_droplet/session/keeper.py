"""Keep a model's plan up to date: take it from the cache, and replace it when calls outgrow it."""

import contextlib
import logging
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from ..cache.folder import SESSIONS, cache_folder, private_folder
from ..errors import InputError, TuningError
from .plan import Plan, Request, Seen, Settings
from .report import headline
from .stages import Stages, Values, shapes_of
from .store import Store, key_of, require_whole

logger = logging.getLogger(__name__)

#: Ranges grow by a factor each time. A model that needs more plans has sizes without a pattern.
MOST_PLANS = 8
_keepers = weakref.WeakSet["Keeper"]()


class Source(Protocol):
    """A model, of which an ONNX file can be had."""

    name: str
    peer: str  # what runs it otherwise
    digest: str

    def onnx_file(self, folder: Path, feeds: Values) -> Path:
        """Raises `InputError` for a model that cannot be compiled."""

    def approve(self, plan: Plan) -> None:
        """Complete a new plan's notes. Raises `InputError` if it must not be used."""


class Keeper:
    def __init__(self, source: Source, settings: Settings, users_options: Any = None) -> None:
        self._source, self._settings, self._options = source, settings, users_options
        self._key = key_of(source.digest, settings)
        self._turn = threading.Lock()  # held while this process compiles, or waits for another
        _keepers.add(self)
        #: Why it compiles no more, if it has given up.
        self.failure: str | None = None
        self.stages: Stages | None = None
        if folder := private_folder(SESSIONS):
            self._adopt_stored(Store(folder, self._key))

    @property
    def may_compile(self) -> bool:
        return not self.failure and (not self.stages or self.stages.plan.number < MOST_PLANS)

    @property
    def is_compiling(self) -> bool:
        return self._turn.locked()

    def replace(self, outgrown: Stages | None, feeds: Values, seen: Seen) -> None:
        """Get a plan for this call, unless another thread or process has one by now."""
        with self._turn:
            self._replace(outgrown, feeds, seen)

    def replace_in_background(self, outgrown: Stages | None, feeds: Values, seen: Seen) -> None:
        """Or do nothing, if a plan is in the making."""
        if not self._turn.acquire(blocking=False):
            return
        # The caller may fill its arrays again.
        feeds = {name: x.copy() if hasattr(x, "copy") else x for name, x in feeds.items()}

        def work() -> None:
            try:
                self._replace(outgrown, feeds, seen)
            finally:
                self._turn.release()

        threading.Thread(target=work, name="tvm_droplet", daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        if is_free := self._turn.acquire(timeout=-1 if timeout is None else timeout):
            self._turn.release()
        return is_free

    def _replace(self, outgrown: Stages | None, feeds: Values, seen: Seen) -> None:
        if self.stages is not outgrown or not self.may_compile:
            return
        try:
            with _folder_for_plans() as folder, (store := Store(folder, self._key)).locked():
                if not self._adopt_stored(store):
                    self._compile(store, feeds, seen)
        except (InputError, TuningError, OSError) as error:
            self.failure = str(error)
            where = "some sizes of " * (outgrown is not None) + self._source.name
            logger.warning("tvm_droplet leaves %s to %s: %s", where, self._source.peer, error)

    def _adopt_stored(self, store: Store) -> bool:
        """Says whether the cache had a later plan than ours, and whole."""
        plan = store.read()
        if plan is None or (self.stages and plan.number <= self.stages.plan.number):
            return False
        try:
            self.stages = self._loaded(plan, store)
        except (InputError, OSError):
            return False
        return True

    def _compile(self, store: Store, feeds: Values, seen: Seen) -> None:
        from .compiling import Compiler  # a start from the cache needs no subprocess

        source, start = self._source, time.monotonic()
        last = self.stages.plan if self.stages else None
        why = "for larger or other sizes" if last else "for this CPU, once"
        logger.warning("tvm_droplet is compiling %s %s", source.name, why)
        with store.scratch() as folder, Compiler(folder) as compiler:
            history = [*(last.seen if last else ()), seen | shapes_of(feeds)]
            model = str(source.onnx_file(folder, feeds))
            plan = compiler.plan(Request(model, dict(feeds), self._settings, history))
            for stage in plan.stages:
                stage.file = stage.file and store.take(folder / stage.file)
        plan.number = last.number + 1 if last else 1
        stages = self._loaded(plan, store)
        source.approve(plan)
        store.write(plan)
        self.stages = stages
        if plan.is_compiled or not self._settings.is_for_pytorch:  # which says so itself
            outcome, took = headline(plan, source.peer), time.monotonic() - start
            logger.warning("%s: %s (after %.0f s)", source.name, outcome, took)

    def _loaded(self, plan: Plan, store: Store) -> Stages:
        return Stages(plan, store.folder, self._settings, require_whole, self._options)


@contextlib.contextmanager
def _folder_for_plans() -> Iterator[Path]:
    if folder := private_folder(SESSIONS):
        yield folder
        return
    if cache := cache_folder():
        logger.warning("nothing is cached, for %s cannot be written, or others can too", cache)
    with tempfile.TemporaryDirectory(prefix="tvm_droplet-") as scratch:
        yield Path(scratch)


def _forget_the_parents_threads() -> None:
    for keeper in _keepers:
        keeper._turn = threading.Lock()  # noqa: SLF001


os.register_at_fork(after_in_child=_forget_the_parents_threads)
