"""The inputs of an ONNX model, with every dimension fixed."""

import logging
import shlex
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.tensors import Arrays, TensorSpec, format_shape, require_known_names

logger = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int]]
_Dimension = int | str  # a size, or the name of a dynamic dimension
_UNNAMED = "?"
_EXAMPLE_SIZE = 128


def input_specs(graph: onnx.GraphProto, shapes: Shapes, arrays: Arrays) -> tuple[TensorSpec, ...]:
    """Fix dynamic dimensions from ``shapes``, then from ``arrays``, then a batch size of 1."""
    weights = {tensor.name for tensor in graph.initializer}
    values = [value for value in graph.input if value.name not in weights]
    declared = {value.name: _declared_shape(value) for value in values}
    given = {name: np.shape(array) for name, array in arrays.items()} | dict(shapes)
    require_known_names(given, list(declared))
    sizes = _named_sizes(declared, given)
    fixed: dict[str, list[_Dimension]] = {}
    for name, shape in declared.items():
        if name in given:
            fixed[name] = [int(size) for size in given[name]]
        elif shape is None:
            raise InputError(f"input {name!r} has no shape; give it with --shape {name}=1x3x...")
        else:
            if shape and isinstance(batch := shape[0], str) and batch not in sizes:
                logger.info("input %r has a dynamic batch size, which becomes 1", name)
                shape = [1, *shape[1:]]
            fixed[name] = [sizes.get(size, size) for size in shape]
    _require_static(fixed)
    return tuple(
        TensorSpec(value.name, tuple(map(int, fixed[value.name])), dtype_of(value))
        for value in values
    )


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    return onnx.helper.make_tensor_value_info(spec.name, element, spec.shape)


def dtype_of(value: onnx.ValueInfoProto) -> str:
    element = value.type.tensor_type.elem_type
    if element in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError(f"{value.name!r} is not a numeric tensor, and only those are supported")
    return onnx.helper.tensor_dtype_to_np_dtype(element).name


def _declared_shape(value: onnx.ValueInfoProto) -> list[_Dimension] | None:
    dtype_of(value)
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or _UNNAMED
        for size in value.type.tensor_type.shape.dim
    ]


def _named_sizes(
    declared: Mapping[str, list[_Dimension] | None], given: Shapes
) -> dict[_Dimension, int]:
    """Check the given shapes against the file, and collect the sizes of its named dimensions."""
    sizes: dict[_Dimension, int] = {}
    for name, shape in given.items():
        if (in_file := declared[name]) is None:
            continue
        if len(shape) != len(in_file) or any(
            size != wanted if isinstance(wanted, int) else size < 0
            for size, wanted in zip(shape, in_file, strict=True)
        ):
            raise InputError(
                f"the shape {format_shape(shape)} for input {name!r} contradicts the file, "
                f"which says [{', '.join(map(str, in_file))}]"
            )
        for size, label in zip(shape, in_file, strict=True):
            named = isinstance(label, str) and label != _UNNAMED
            if named and sizes.setdefault(label, int(size)) != size:
                raise InputError(f"dimension {label!r} is given as both {sizes[label]} and {size}")
    return sizes


def _require_static(shapes: Mapping[str, list[_Dimension]]) -> None:
    labels = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    if not labels:
        return
    flags = [
        "--shape "
        + shlex.quote(
            f"{name}={format_shape([_EXAMPLE_SIZE if s in labels else s for s in shape])}"
        )
        for name, shape in shapes.items()
        if labels.intersection(shape)
    ]
    raise InputError(
        f"the model has dynamic dimensions ({', '.join(sorted(labels))}); "
        f"give their sizes, for example {' '.join(flags)}"
    )
