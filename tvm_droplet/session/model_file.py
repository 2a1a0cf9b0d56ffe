"""The model of a session, as it was when the session was made."""

import json
import os
import weakref
from pathlib import Path

from ..cache.folder import SESSIONS, private_folder, read_entry, write_entry
from ..errors import InputError
from .store import digest_of, digest_of_file


class ModelFile:
    """ONNX Runtime reads a file once, and we read it again later. So it is held open."""

    def __init__(self, path_or_bytes: str | bytes) -> None:
        """Raises `InputError` or `OSError` for a model that cannot be read."""
        self._given = path_or_bytes
        if isinstance(path_or_bytes, bytes):
            self.name, self.digest = "the model", digest_of(path_or_bytes)
            return
        self._given = os.path.abspath(path_or_bytes)
        self.name = os.path.basename(path_or_bytes)
        descriptor = os.open(path_or_bytes, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._held = f"/proc/self/fd/{descriptor}"
        self._own_digest = digest_of_file(self._held)
        folder = os.path.dirname(self._given)
        self._data = [os.path.join(folder, x) for x in _data_files(self._given, self._own_digest)]
        self._stamps = list(map(_stamp, [self._held, *self._data]))
        self.digest = digest_of(
            "".join([self._own_digest, *map(digest_of_file, self._data)]).encode()
        )

    def content(self) -> str | bytes:
        """Its path while that still leads to it, and else its bytes."""
        if isinstance(self._given, bytes):
            return self._given
        if self._stamps == list(map(_stamp, [self._given, *self._data])):
            return self._given
        content = Path(self._held).read_bytes()
        if self._data or digest_of(content) != self._own_digest:
            raise InputError(f"{self._given} has changed since its session was made")
        return content


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _data_files(path: str, digest: str) -> list[str]:
    """Those with its weights. The list is cached, for parsing the model takes long."""
    folder = private_folder(SESSIONS)
    if folder and (stored := read_entry(folder / digest)):
        return list(json.loads(stored))
    import onnx
    from google.protobuf.message import DecodeError
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    from ..frontend.onnx.graphs import tensors_in

    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
    except DecodeError:
        raise InputError("it is not in ONNX's own format") from None
    external = filter(uses_external_data, tensors_in(model))
    files = sorted({ExternalDataInfo(tensor).location for tensor in external})
    if folder:
        write_entry(folder / digest, json.dumps(files).encode())
    return files
