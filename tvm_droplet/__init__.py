"""Fast tuning for Apache TVM's MetaSchedule.

Importing the package registers the names ``"droplet"`` (a strategy and a space), ``"dynatune"``,
``"warm"`` and ``"adaptive"`` with MetaSchedule. Only what `__all__` lists is public.
"""

# ruff: noqa: E402 (the check has to come before TVM is imported)
from .targets.compatibility import check_installation

check_installation()

from .errors import InputError, TuningError
from .measure.builder import WarmBuilder
from .measure.runner import AdaptiveRunner
from .registry import register
from .runtime.loading import load
from .scheduler.dynatune import DynaTune
from .search.strategy import DropletSearch
from .targets.target import host_target
from .tuner.api import refine, tune

register()
del check_installation, register

__all__ = [
    "AdaptiveRunner",
    "DropletSearch",
    "DynaTune",
    "InputError",
    "TuningError",
    "WarmBuilder",
    "host_target",
    "load",
    "refine",
    "tune",
]
