"""Where compiled code runs: in this process, or on an RPC server."""

from __future__ import annotations

import itertools
import os
from typing import Any

import tvm
from tvm.rpc import RPCSession

_BIG_CORES_FIRST = 1  # TVM's affinity mode kBig


class Site:
    is_remote = False

    def device(self, kind: str) -> Any:
        return tvm.device(kind)

    def load(self, path: str | os.PathLike[str]) -> Any:
        return tvm.runtime.load_module(os.fspath(path))


class RemoteSite(Site):
    """The server is free again once this object and all that it has made are gone."""

    is_remote = True

    def __init__(self, session: RPCSession) -> None:
        self._session = session
        self._uploads = itertools.count()

    def device(self, kind: str) -> Any:
        return self._session.device(kind)

    def load(self, path: str | os.PathLike[str]) -> Any:
        # The loader remembers names, and would return the code of an earlier upload.
        name = f"{next(self._uploads)}-{os.path.basename(path)}"
        self._session.upload(os.fspath(path), name)
        return self._session.load_module(name)

    def threads(self) -> int:
        return int(self._session.get_function("runtime.NumThreads")())

    def use_threads(self, threads: int) -> int:
        """Shrink the server's pool to `threads`, and return its size: it cannot grow."""
        if self.threads() > threads:
            self._session.get_function("runtime.config_threadpool")(_BIG_CORES_FIRST, threads)
        return self.threads()
