"""A model's nodes one at a time, to find the one that makes it fail its check."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError
from ...runtime.tensors import specs_of
from ...verify.reference import Reference
from ..model import Model
from .alone import model_of
from .graphs import describe, graphs_in
from .importer import import_model
from .precision import ExactRun
from .sessions import reference_outputs


def single_nodes(model: onnx.ModelProto, whole: Reference) -> Iterator[Model]:
    """Each with the values that reach it in ONNX Runtime. None if some cannot stand alone."""
    if len(list(graphs_in(model.graph))) > 1:
        return
    names = [name for node in model.graph.node for name in node.output if name]
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    try:
        computed = reference_outputs(exposed, whole.inputs)
    except InputError:
        return
    values = {**whole.inputs, **dict(zip(names, computed, strict=True))}
    is_given_nan = any(np.isnan(array).any() for array in whole.inputs.values())
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        fed = {name: values[name] for name in node.input if name in values}
        outputs = {name: values[name] for name in node.output if name}
        plain = all(isinstance(value, np.ndarray) for value in (fed | outputs).values())
        if not plain:
            continue
        if not is_given_nan and any(np.isnan(array).any() for array in fed.values()):
            continue  # whether a maximum keeps a NaN that the model has made is not defined
        specs = specs_of(fed, fed.values())
        weights = [constants[name] for name in dict.fromkeys(node.input) if name in constants]
        alone = model_of(node, model, specs, weights)
        reference = Reference(
            fed, list(outputs.values()), list(outputs), whole.tolerance, whole.case
        )
        reference = replace(reference, run_exactly=ExactRun(alone, reference))
        name, run = describe(node.name, node.op_type), partial(reference_outputs, alone)
        with contextlib.suppress(InputError):  # it may need to know one of its inputs
            yield Model(name, *import_model(alone, specs), run, reference)
