"""A model's nodes one at a time, to find the one that makes it fail its check."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from ...errors import InputError
from ...runtime.tensors import Arrays, specs_of
from ...verify.reference import Reference
from ..model import Imported
from .alone import model_of
from .graphs import describe, graphs_in
from .importer import import_model
from .precision import ExactRun
from .sessions import exposing_all, reference_outputs

_GROUP = 64  # nodes in one model, since a build for each would take minutes
_AS_INPUT = " (as an input)"


def single_nodes(model: onnx.ModelProto, whole: Reference) -> Iterator[Imported]:
    """Each with the values that reach it in ONNX Runtime. None if some cannot stand alone.

    Many stand side by side in one model, whose own `nodes` give them one at a time.
    """
    if len(list(graphs_in(model.graph))) > 1:
        return
    exposed = exposing_all(model)
    names = [value.name for value in exposed.graph.output]
    try:
        computed = reference_outputs(exposed, whole.inputs)
    except InputError:
        return
    values = {**whole.inputs, **dict(zip(names, computed, strict=True))}
    is_given_nan = any(np.isnan(array).any() for array in whole.inputs.values())

    def can_stand_alone(node: onnx.NodeProto) -> bool:
        arrays = [values[name] for name in (*node.input, *node.output) if name in values]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return False
        # Whether a maximum keeps a NaN that the model has made is not defined.
        fed = (values[name] for name in node.input if name in values)
        return is_given_nan or not any(np.isnan(array).any() for array in fed)

    nodes = list(filter(can_stand_alone, model.graph.node))
    for start in range(0, len(nodes), _GROUP):
        yield from _side_by_side(nodes[start : start + _GROUP], model, values, whole)


def _side_by_side(
    nodes: list[onnx.NodeProto], model: onnx.ModelProto, values: Arrays, whole: Reference
) -> Iterator[Imported]:
    def singly(_: Reference) -> Iterator[Imported]:
        if len(nodes) == 1:
            return
        for node in nodes:
            yield from _side_by_side([node], model, values, whole)

    read, apart = {name for node in nodes for name in node.input}, copy.deepcopy(nodes)
    for node in apart:
        node.input[:] = [name + _AS_INPUT if name in values else name for name in node.input]
    fed = {name + _AS_INPUT: array for name, array in values.items() if name in read}
    outputs = {name: values[name] for node in nodes for name in node.output if name}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    specs = specs_of(fed, fed.values())
    alone = model_of(apart, model, specs, weights)
    reference = Reference(fed, list(outputs.values()), list(outputs), whole.tolerance, whole.case)
    reference = replace(reference, run_exactly=ExactRun(alone, reference))
    try:
        imported = import_model(alone, specs)[:2]
    except InputError:  # a node may need to know one of its inputs
        yield from singly(whole)
        return
    name, run = describe(nodes[0].name, nodes[0].op_type), partial(reference_outputs, alone)
    yield Imported(name, *imported, run, reference, nodes=singly)
