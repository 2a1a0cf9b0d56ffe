"""Load an exported library. TVM is imported only for one that runs on it."""

import logging
import os
from pathlib import Path

from ..errors import require_count
from .cores import thread_count, usable_cores
from .deployed import deployed_library
from .library import Library, Origin
from .metadata import Metadata
from .snapshot import snapshot_of

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Library:
    """Open an exported or deployed library. It is native code: load only files that you trust.

    Each call runs on `threads` threads: by default those that it was tuned for, or fewer if
    ``TVM_NUM_THREADS`` says so. It never gets more than the process has cores.
    """
    threads = require_count("threads", threads)
    with snapshot_of(Path(path).expanduser()) as file:
        metadata, origin = file.metadata, Origin(load, file.path.absolute(), file.stamp, threads)
        share = threads_for(metadata, threads)
        if threads is None and share < metadata.threads:
            logger.warning(
                "%s was tuned for %d threads, and gets only %d here", path, metadata.threads, share
            )
        if metadata.prefix:  # its own code checks the CPU
            return deployed_library(file, origin)
        from .tvm_files import library_on_tvm

        return library_on_tvm(file, origin, share)


def threads_for(metadata: Metadata, asked: int | None = None) -> int:
    return min(asked or min(metadata.threads, thread_count(None, metadata.threads)), usable_cores())
