"""The one place that hooks into MetaSchedule, which has no registry of names."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from .errors import InputError, TuningError
from .measure.builder import WarmBuilder
from .measure.runner import AdaptiveRunner
from .scheduler.dynatune import DynaTune
from .search.strategy import DropletSearch
from .targets.host import usable_cores
from .tuner import pipeline

_STOCK = "_tvm_droplet_stock"


def register() -> None:
    _add_name(ms.SearchStrategy, "droplet", DropletSearch)
    _add_name(ms.TaskScheduler, "dynatune", DynaTune)
    _add_name(ms.Builder, "warm", _warm_builder)
    _add_name(ms.Runner, "adaptive", _adaptive_runner)
    relax.pipeline.PIPELINE_MAP[pipeline.NAME] = pipeline.droplet_tuning
    _close_named_parts_after_runs()
    # Any other exception comes out of MetaSchedule's native loop as a RuntimeError.
    for error in (KeyboardInterrupt, InputError, TuningError):
        tvm_ffi.register_error(error.__name__, error)


def _warm_builder(**options: Any) -> WarmBuilder:
    if "max_workers" in options:  # MetaSchedule counts the machine's cores, not those we may use
        options["max_workers"] = min(options["max_workers"], usable_cores())
    return _owned_by_the_run(WarmBuilder(**options))


def _adaptive_runner(*, max_workers: int | None = None, **options: Any) -> AdaptiveRunner:
    return _owned_by_the_run(AdaptiveRunner(**options))


def _owned_by_the_run(part: Any) -> Any:
    part._close_after_run = True
    return part


def _add_name(base: Any, name: str, factory: Callable[..., Any]) -> None:
    current = base.create
    stock = getattr(current, _STOCK, current)

    @functools.wraps(stock)
    def create(*args: Any, **kwargs: Any) -> Any:
        if args and args[0] == name:
            return factory(*args[1:], **kwargs)
        if not args and kwargs.get("kind") == name:
            return factory(**{key: value for key, value in kwargs.items() if key != "kind"})
        return stock(*args, **kwargs)

    setattr(create, _STOCK, stock)
    base.create = staticmethod(create)
    # The defining module and its package each bound an alias when they were imported.
    for module in (base.__module__, base.__module__.rpartition(".")[0]):
        if getattr(sys.modules[module], "create", None) is current:
            vars(sys.modules[module])["create"] = create


def _close_named_parts_after_runs() -> None:
    """Nobody else can close a part made from its name, and a traceback would keep it alive."""
    stock = getattr(ms.TaskScheduler.tune, _STOCK, ms.TaskScheduler.tune)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def tune(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        try:
            stock(*args, **kwargs)
        finally:
            for part in (arguments["builder"], arguments["runner"]):
                if getattr(part, "_close_after_run", False):
                    part.close()

    setattr(tune, _STOCK, stock)
    ms.TaskScheduler.tune = tune
