"""The one place that hooks into MetaSchedule, which has no registry of names.

It runs as TVM's import ends, which any module of ours may have begun. So it imports those only
when a name is used.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tvm_ffi
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from .errors import InputError, TuningError
from .runtime.cores import usable_cores

Part = TypeVar("Part")

_STOCK = "_tvm_droplet_stock"
_named_parts = weakref.WeakValueDictionary[int, Any]()  # by their ids, until their run ends


def register() -> None:
    _add_name(ms.SearchStrategy, "droplet", _later("search.strategy", "DropletSearch"))
    _add_name(ms.SpaceGenerator, "droplet", _later("tuner.design_spaces", "droplet_space"))
    _add_name(ms.TaskScheduler, "dynatune", _later("scheduler.dynatune", "DynaTune"))
    _add_name(ms.Builder, "warm", _warm_builder)
    _add_name(ms.Runner, "adaptive", _adaptive_runner)
    _wrap_the_loop()
    with contextlib.suppress(ValueError):  # it is there already if the package is loaded again
        relax.register_pipeline("droplet_tuning")(_later("tuner.pipeline", "droplet_tuning"))
    # Any other exception comes out of MetaSchedule's native loop as a RuntimeError.
    for error in (KeyboardInterrupt, InputError, TuningError):
        tvm_ffi.register_error(error.__name__, error)
    # `tune_tir` imports 250 tensor intrinsics, and TVMScript inspects the stack for each. Unless
    # `inspect` knows these frames' modules, it searches all modules for them: 15 s and not 4.
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        inspect.modulesbyfile[f"<frozen {name}>"] = name
    inspect.modulesbyfile["<ast>"] = "<ast>"  # what TVMScript evaluates belongs to no module


def _later(module: str, name: str) -> Callable[..., object]:
    """Stands for a class or a function of this package."""

    def call(*args: object, **kwargs: object) -> object:
        return getattr(importlib.import_module(f".{module}", __package__), name)(*args, **kwargs)

    return call


def _add_name(base: Any, name: str, factory: Callable[..., object]) -> None:
    current = base.create
    stock = getattr(current, _STOCK, current)

    @functools.wraps(stock)
    def create(*args: object, **kwargs: object) -> object:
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


def _warm_builder(**options: Any) -> ms.Builder:
    from .measure.builder import WarmBuilder

    if "max_workers" in options:  # MetaSchedule counts the machine's cores, not those we may use
        options["max_workers"] = min(options["max_workers"], usable_cores())
    return _closed_after_its_run(WarmBuilder(**options))


def _adaptive_runner(*, max_workers: int | None = None, **options: Any) -> ms.Runner:
    from .measure.runner import AdaptiveRunner

    return _closed_after_its_run(AdaptiveRunner(**options))


def _closed_after_its_run(part: Part) -> Part:
    """Nobody else can close a part made from its name, and a traceback would keep it alive."""
    _named_parts[id(part)] = part
    return part


def _wrap_the_loop() -> None:
    """It is the only place that sees a run's parts together. Others' parts pass untouched."""
    stock = getattr(ms.TaskScheduler.tune, _STOCK, ms.TaskScheduler.tune)

    @functools.wraps(stock)
    def tune(*args: object, **kwargs: object) -> None:
        from .measure.runner import AdaptiveRunner
        from .scheduler.dynatune import DynaTune

        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        scheduler, builder, runner = given["self"], given["builder"], given["runner"]
        with contextlib.ExitStack() as stack:
            for part in builder, runner:
                if _named_parts.pop(id(part), None) is not None:
                    stack.callback(part.close)
            if isinstance(runner, AdaptiveRunner) and not isinstance(scheduler, DynaTune):
                runner.begin_run(given["database"], builder, scheduler)
                stack.callback(runner.end_run)
            stock(*args, **kwargs)

    setattr(tune, _STOCK, stock)
    ms.TaskScheduler.tune = tune
