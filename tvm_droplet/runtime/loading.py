"""Load an exported library."""

import logging
import os
import tempfile
from pathlib import Path

import tvm
import tvm_ffi

from ..errors import InputError, cause
from . import cuda
from .host import architecture, missing_features
from .library import Library
from .metadata import read_metadata
from .threads import usable_threads

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike[str]) -> Library:
    """Open an exported library, which then runs on the threads that it was tuned for.

    A library is native code: load only files that you trust.
    """
    path = Path(path).expanduser()
    metadata = read_metadata(path)
    if metadata.architecture != architecture():
        raise InputError(
            f"{path} is for {metadata.architecture}, and this machine is {architecture()}"
        )
    if missing := missing_features(metadata.cpu_features):
        raise InputError(f"{path} is for {metadata.cpu}, and this CPU lacks {', '.join(missing)}")
    if metadata.gpu and (obstacle := cuda.obstacle(metadata.gpu)):
        raise InputError(f"{path} is for an {metadata.gpu} GPU, and {obstacle}")
    if metadata.gpu:
        cuda.choose_compiler(required=False)
    threads = usable_threads(metadata.threads)
    if threads < metadata.threads:
        logger.warning(
            "%s was tuned for %d threads, and gets only %d here", path, metadata.threads, threads
        )
    with tempfile.TemporaryDirectory() as folder:
        # The loader remembers paths, and would return the old code of a file exported anew.
        alias = Path(folder, "library.so")
        alias.symlink_to(path.resolve())
        try:
            module = tvm_ffi.load_module(alias)
        except RuntimeError as error:
            raise InputError(f"cannot load {path}: {cause(error)}") from None
    return Library(module, metadata, tvm.device(metadata.device), threads)
