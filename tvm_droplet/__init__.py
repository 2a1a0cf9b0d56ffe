"""Fast tuning for Apache TVM's MetaSchedule.

Importing the package registers the names ``"droplet"`` (a strategy and a space), ``"dynatune"``,
``"warm"`` and ``"adaptive"`` with MetaSchedule. Only what `__all__` lists is public.

Running a compiled model needs no TVM, whose import takes seconds. So each name is imported when it
is first used, and the names are registered as soon as anyone imports TVM.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import InputError, TuningError
from .import_hook import after_import

if TYPE_CHECKING:
    from .measure.builder import WarmBuilder
    from .measure.runner import AdaptiveRunner
    from .runtime.loading import load
    from .scheduler.dynatune import DynaTune
    from .search.strategy import DropletSearch
    from .session.inference import InferenceSession
    from .targets.target import host_target
    from .tuner.api import refine, tune

__all__ = [
    "AdaptiveRunner",
    "DropletSearch",
    "DynaTune",
    "InferenceSession",
    "InputError",
    "TuningError",
    "WarmBuilder",
    "host_target",
    "load",
    "refine",
    "tune",
]
_HOMES = {
    "AdaptiveRunner": ".measure.runner",
    "DropletSearch": ".search.strategy",
    "DynaTune": ".scheduler.dynatune",
    "InferenceSession": ".session.inference",
    "WarmBuilder": ".measure.builder",
    "host_target": ".targets.target",
    "load": ".runtime.loading",
    "refine": ".tuner.api",
    "tune": ".tuner.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _register() -> None:
    from .targets.compatibility import check_installation

    check_installation()
    from .registry import register

    register()


after_import("tvm", _register)
