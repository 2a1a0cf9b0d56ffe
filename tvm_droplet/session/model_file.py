"""The model of a session, as it was when the session was made."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from ..cache.folder import SESSIONS, private_folder, read_entry, write_entry
from ..cache.version import PACKAGE_DIGEST
from ..errors import InputError
from .replaced_weights import stand_in_for
from .store import digest_of, digest_of_file


class _HeldFile:
    """It can be read after it was deleted or replaced, though not after it was written over."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.path, self.alias = path, f"/proc/self/fd/{descriptor}"
        self._stamp, self.digest = _stamp(self.alias), digest_of_file(self.alias)

    @property
    def is_in_place(self) -> bool:
        return _stamp(self.path) == self._stamp

    def copy_to(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.alias, path)
        if digest_of_file(path) != self.digest:
            raise InputError(f"{self.path} has changed since its session was made")


class ModelFile:
    """ONNX Runtime reads a model once, and we read it again later."""

    def __init__(self, path_or_bytes: str | bytes) -> None:
        """Raises `InputError` or `OSError` for a model that cannot be read."""
        self._given = path_or_bytes
        self._files: dict[str, _HeldFile] = {}  # by their names in its folder, its own first
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        if isinstance(path_or_bytes, bytes):
            self.name, own_digest = "the model", digest_of(path_or_bytes)
        else:
            folder, self.name = os.path.split(os.path.abspath(path_or_bytes))
            self._files[self.name] = _HeldFile(os.path.join(folder, self.name))
            own_digest = self._files[self.name].digest
        parse = cache(self._parsed)
        data_files = json.loads(_remembered(own_digest, "data", lambda: _data_files(parse())))
        #: For `replaces_weights`.
        self.stand_in = _remembered(own_digest, "stand-in", lambda: stand_in_for(parse()))
        if data_files and not self._files:
            raise InputError("its weights are in files, and it has no path to find them by")
        self._files |= {name: _HeldFile(os.path.join(folder, name)) for name in data_files}
        self.digest = digest_of(
            repr([own_digest, *(self._files[x].digest for x in data_files)]).encode()
        )

    def content(self) -> str | bytes:
        """Its bytes or its path. Where that no longer leads to it, the path of a copy."""
        if isinstance(self._given, bytes):
            return self._given
        if self._copies is None and all(file.is_in_place for file in self._files.values()):
            return self._files[self.name].path
        if self._copies is None:
            copies = tempfile.TemporaryDirectory(prefix="tvm_droplet-")
            for name, file in self._files.items():
                file.copy_to(Path(copies.name, name))
            self._copies = copies
        return os.path.join(self._copies.name, self.name)

    def _parsed(self) -> Any:
        import onnx
        from google.protobuf.message import DecodeError

        given = self._given
        try:
            return onnx.load_model_from_string(
                given
                if isinstance(given, bytes)
                else Path(self._files[self.name].alias).read_bytes()
            )
        except DecodeError:
            raise InputError("it is not in ONNX's own format") from None


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _remembered(digest: str, what: str, find_out: Callable[[], bytes]) -> bytes:
    """Parsing the model takes longer than all the rest of a start."""
    if (folder := private_folder(SESSIONS)) is None:
        return find_out()
    path = folder / digest_of(f"{PACKAGE_DIGEST} {digest} {what}".encode())
    if (content := read_entry(path)) is None:
        write_entry(path, content := find_out())
    return content


def _data_files(model: Any) -> bytes:
    """The names of those with its weights, as JSON."""
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    from ..frontend.onnx.graphs import tensors_in

    names = {ExternalDataInfo(x).location for x in filter(uses_external_data, tensors_in(model))}
    if any(os.path.isabs(name) or ".." in Path(name).parts for name in names):
        raise InputError("its external data lies outside its folder")
    return json.dumps(sorted(names)).encode()
