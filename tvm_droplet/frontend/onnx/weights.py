"""Weights in files beside a model. A protobuf holds 2 GB at most, and is copied at every step.

A model in memory names the folder of those files in its metadata.
"""

import contextlib
import copy
import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ...errors import InputError, writing_to
from .graphs import tensors_in

#: Of elements. Shape inference reads only what is inside the protobuf.
LARGEST_INSIDE = 1024
_FOLDER = "tvm_droplet.weights"
_ALIGNMENT = 4096


def is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > LARGEST_INSIDE and tensor.data_type != TensorProto.STRING


def folder_of(model: onnx.ModelProto) -> str:
    return next((entry.value for entry in model.metadata_props if entry.key == _FOLDER), "")


def set_folder(model: onnx.ModelProto, folder: Path) -> None:
    others = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, {**others, _FOLDER: str(folder.absolute())})


def array_of(tensor: TensorProto, folder: str) -> np.ndarray:
    return numpy_helper.to_array(_read_in(tensor, folder))


def embedded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that needs no other file."""
    model = copy.deepcopy(model)
    for tensor in filter(uses_external_data, tensors_in(model)):
        load_data(tensor, Path(folder_of(model)))
    helper.set_model_props(model, {})
    return model


@contextlib.contextmanager
def set_aside(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """A copy that is cheap to copy again. Its large weights are in files, for this context."""
    large = list(filter(is_large, model.graph.initializer))
    if not large or any(map(uses_external_data, large)):
        yield copy.deepcopy(model)
        return
    with writing_to("the temporary folder"):
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        graph = {field.name: value for field, value in model.graph.ListFields()}
        graph["initializer"] = [
            *(tensor for tensor in model.graph.initializer if not is_large(tensor)),
            *written_out(large, folder_of(model), Path(folder, "weights")),
        ]
        fields = {field.name: value for field, value in model.ListFields()}
        light = onnx.ModelProto(**fields | {"graph": onnx.GraphProto(**graph)})
        set_folder(light, Path(folder))
        del model, large, graph, fields  # they may hold the last copy of the weights in memory
        yield light


def written_out(tensors: Iterable[TensorProto], folder: str, path: Path) -> list[TensorProto]:
    """Copy the tensors' data to `path`, one at a time, and return tensors that refer to it."""
    references = []
    with writing_to("the temporary folder"), path.open("wb") as file:
        for tensor in tensors:
            data = _read_in(tensor, folder).raw_data
            data = data or numpy_helper.from_array(array_of(tensor, folder)).raw_data
            offset = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
            place = {"location": path.name, "offset": offset, "length": file.write(data)}
            reference = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            reference.data_location = TensorProto.EXTERNAL
            for key, value in place.items():
                reference.external_data.add(key=key, value=str(value))
            references.append(reference)
    return references


def _read_in(tensor: TensorProto, folder: str) -> TensorProto:
    if not uses_external_data(tensor):
        return tensor
    tensor = copy.deepcopy(tensor)
    load_data(tensor, Path(folder))
    return tensor


def load_data(tensor: TensorProto, folder: Path) -> None:
    """Into the tensor. onnx's own reader refuses a file that has a second hard link."""
    info = ExternalDataInfo(tensor)
    path, length = data_file(info.location, folder), info.length or bytes_in(tensor)
    try:
        with path.open("rb") as file:
            file.seek(info.offset or 0)
            data = file.read(length)
    except OSError as error:
        raise InputError(
            f"cannot read the model's external data {path}: {error.strerror}"
        ) from None
    if len(data) < length:
        raise InputError(f"cannot read the model's external data: {path} is truncated")
    tensor.raw_data, tensor.data_location = data, TensorProto.DEFAULT
    del tensor.external_data[:]


def data_file(location: str, folder: Path) -> Path:
    """A model must not make a library of any file that its user can read."""
    if not (folder / location).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the model's external data {location!r} lies outside its folder")
    return folder / location


def bytes_in(tensor: TensorProto) -> int:
    """By its shape, since a file need not say."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return math.ceil(math.prod(tensor.dims) * (int(narrow[1]) / 8 if narrow else dtype.itemsize))
