"""The steps from an ONNX file to a checked module."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from tvm.target import Target

from ...compiler.lowering import Example, Lowered, Reference, Unsound, draw_example, lower
from ...errors import InputError
from ...runtime.tensors import Arrays, specs_of
from ...verify.agreement import QUANTISED_TOLERANCE
from .blame import first_faulty_node
from .file import read_onnx
from .importer import import_model
from .inputs import Shapes, dtype_of, input_specs
from .normalise import normalise
from .ops.indexing import with_index_limits
from .sessions import reference_outputs, within_reach


def lower_onnx(
    source: str | os.PathLike[str] | onnx.ModelProto,
    target: Target,
    shapes: Shapes,
    inputs: Arrays,
    seed: int,
) -> tuple[Lowered, Reference]:
    """Return the module that is ready for tuning, and ONNX Runtime on the original model."""
    model, reference = _open(source)
    specs = input_specs(model.graph, shapes, inputs)
    for value in model.graph.output:
        dtype_of(value)
    names = [value.name for value in model.graph.output]
    quantised = any("Quant" in node.op_type for node in model.graph.node)
    least_tolerance = QUANTISED_TOLERANCE if quantised else 0.0
    model = normalise(model, specs)
    mod = import_model(model)
    example = draw_example(with_index_limits(model, specs), reference, inputs, seed, names)
    try:
        return lower(mod, example, target, least_tolerance), reference
    except Unsound as failure:
        check = partial(_problem_of, target=target, least_tolerance=least_tolerance)
        culprit = first_faulty_node(model, example.arrays, check)
        raise InputError(culprit or f"the model is not supported: {failure}") from failure


def _open(source: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, Reference]:
    if isinstance(source, onnx.ModelProto):
        model = within_reach(source)
        return model, partial(reference_outputs, model)
    path = Path(source)
    in_file = read_onnx(path)
    model = within_reach(in_file)
    # Reading the file again when needed spares holding a copy of the weights while tuning.
    return model, partial(reference_outputs, path.absolute() if model is in_file else model)


def _problem_of(
    model: onnx.ModelProto,
    arrays: Arrays,
    expected: list[np.ndarray],
    *,
    target: Target,
    least_tolerance: float,
) -> str | None:
    outputs = specs_of([value.name for value in model.graph.output], expected)
    example = Example(specs_of(arrays, arrays.values()), outputs, arrays, expected)
    try:
        lower(import_model(model), example, target, least_tolerance)
    except (Unsound, InputError) as error:
        return str(error)
    return None
