"""The inputs of an ONNX model, with a size or a range for every dimension."""

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.dimensions import Dimension, as_text
from ...runtime.tensors import Arrays, Specs, TensorSpec
from ...shapes.settling import Shapes, Typical, settle, unnamed


def inputs_of(
    graph: onnx.GraphProto, shapes: Shapes, arrays: Arrays, typical: Typical | None = None
) -> tuple[Specs, tuple[Dimension, ...]]:
    declared = declared_shapes(graph)
    values = [value for value in graph.input if value.name in declared]
    settled = settle(declared, shapes, {x: np.shape(a) for x, a in arrays.items()}, typical)
    specs = (TensorSpec(x.name, settled.shapes[x.name], dtype_of(x)) for x in values)
    return tuple(specs), settled.dimensions


def declared_shapes(graph: onnx.GraphProto) -> dict[str, list[int | str] | None]:
    weights = {tensor.name for tensor in graph.initializer}
    return {x.name: _declared_shape(x) for x in graph.input if x.name not in weights}


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    shape = [size if isinstance(size, int) else as_text(size) for size in spec.shape]
    return onnx.helper.make_tensor_value_info(spec.name, element, shape)


def dtype_of(value: onnx.ValueInfoProto) -> str:
    element = value.type.tensor_type.elem_type
    if element in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError(f"{value.name!r} is not a numeric tensor, and only those are supported")
    return onnx.helper.tensor_dtype_to_np_dtype(element).name


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    dtype_of(value)
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else unnamed(value.name, axis)
        if size.dim_param in ("", "?")
        else size.dim_param
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
    ]
