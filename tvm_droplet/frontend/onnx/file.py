"""Reading an ONNX file, with a plain reason when that fails."""

import itertools
from pathlib import Path

import onnx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx.external_data_helper import (
    ExternalDataInfo,
    uses_external_data,
)

from ...errors import InputError, cause
from .graphs import tensors_in
from .weights import bytes_in, data_file, is_large, load_data, set_folder

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    _LFS_POINTER: "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX",
    b"\x89HDF": "an HDF5 file; export it to ONNX",
    b"\x80\x02": "a Python pickle; export it to ONNX",
    b"\x80\x04": "a Python pickle; export it to ONNX",
    b"\x1f\x8b": "a gzip archive; unpack it",
    b"\x7fELF": "a compiled library",
    b"GGUF": "a GGUF file",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}
_GRAPH, _NODE_ATTRIBUTE_GRAPH = 7, (1, 5, 6)  # the numbers of these fields in onnx.proto
_DEEPEST_MESSAGE, _TYPE_LEVELS = 100, 5  # protobuf's limit, and what a value's shape adds
_FIRST_FIELD = b"\x08"  # protobuf's tag of ir_version, with which every exporter begins


def load_onnx(path: Path) -> onnx.ModelProto:
    """Large weights that are in other files stay there: see `weights`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    for start, description in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise InputError(f"{path} is not an ONNX model but {description}")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        if _nesting(content) > _DEEPEST_MESSAGE:
            raise InputError(
                f"{path} nests its subgraphs more than {_DEEPEST_MESSAGE // 3 - 2} deep, "
                "which neither onnx nor ONNX Runtime reads"
            ) from None
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        truncated = content.startswith(_FIRST_FIELD)
        raise InputError(
            f"{path} is {'truncated or damaged' if truncated else 'not an ONNX model'}"
        )
    try:
        _find_external_data(model, path)
    except InputError:
        raise
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read the external data of {path}: {cause(error)}") from None
    return model


def _nesting(content: bytes) -> int:
    """How deep graphs, nodes and attributes go. Protobuf's error does not tell that from damage."""
    layer, depth = [content], 0
    try:
        for field in itertools.chain([_GRAPH], itertools.cycle(_NODE_ATTRIBUTE_GRAPH)):
            messages = (UnknownFieldSet(Empty.FromString(data)) for data in layer)
            layer = [f.data for fields in messages for f in fields if f.field_number == field]
            if not layer or (depth := depth + 1) > _DEEPEST_MESSAGE:
                break
    except (DecodeError, TypeError):
        return 0
    return depth + _TYPE_LEVELS


def _find_external_data(model: onnx.ModelProto, path: Path) -> None:
    initializers = filter(uses_external_data, model.graph.initializer)
    folders = {tensor.name: _folder_of(tensor, path) for tensor in initializers}
    set_folder(model, first := next(iter(folders.values()), path.parent))
    count = len(model.graph.initializer)  # these come first among its tensors
    for number, tensor in enumerate(tensors_in(model)):
        if uses_external_data(tensor):
            folder = folders[tensor.name] if number < count else _folder_of(tensor, path)
            if number >= count or folder != first or not is_large(tensor):
                load_data(tensor, folder)
            elif ExternalDataInfo(tensor).length is None:
                tensor.external_data.add(key="length", value=str(bytes_in(tensor)))


def _folder_of(tensor: onnx.TensorProto, path: Path) -> Path:
    info = ExternalDataInfo(tensor)
    data = path.parent / info.location
    place = f"{path} keeps its weights in {data}"
    if not data.is_file():
        raise InputError(f"{place}, which is missing")
    with data.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{place}, which is {_OTHER_FORMATS[_LFS_POINTER]}")
    if data.stat().st_size < (info.offset or 0) + (info.length or bytes_in(tensor)):
        raise InputError(f"cannot read the external data of {path}: {data} is truncated")
    if not data.is_symlink():
        data_file(info.location, path.parent)
        return path.parent
    # onnx follows no link, but a download cache links the model and its data alike.
    if data.resolve().parent != path.resolve().parent:
        raise InputError(f"{place}, a link to another folder; copy that file in its place")
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = data.resolve().name
    return data.resolve().parent
