"""Call a function once a package has been imported, by whomever.

`wrapt` has such a hook, but its own import takes longer than loading a model from the cache.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, then: Callable[[], None]) -> None:
    """At once, if it is imported already."""
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, _Watcher(name, then))
        return
    importlib.import_module(name)  # this waits, if another thread is in the middle of it
    then()


class _Watcher:
    """Leaves the finding to the others, and adds a last step to the loader that they find."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self._then()

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
