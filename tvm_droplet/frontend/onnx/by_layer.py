"""A quantised model, cut at every quantised tensor.

In a whole model one rounding that falls the other way spreads to all later layers. So each layer
is also given the reference's own inputs, and must then be right to one step.
"""

import copy
from dataclasses import replace

import onnx
from onnx import helper

from ...runtime.tensors import Specs, specs_of
from ...verify.agreement import TO_A_STEP
from ...verify.reference import Reference
from ..model import Imported
from .graphs import graphs_in
from .importer import import_model
from .inputs import value_info
from .operators import QUANTISING
from .sessions import reference_outputs

_AS_INPUT = "_as_input"


def by_layer(model: onnx.ModelProto, specs: Specs, whole: Reference) -> Imported | None:
    stored = {tensor.name for tensor in model.graph.initializer}
    nodes = [n for n in model.graph.node if n.op_type in QUANTISING]
    cuts = [name for node in nodes if node.input[0] not in stored for name in node.output]
    # The roundings inside a loop or a recurrent layer are beyond a cut's reach.
    is_recurrent = any(node.op_type == "DynamicQuantizeLSTM" for node in nodes)
    if not cuts or is_recurrent or len(list(graphs_in(model.graph))) > 1:
        return None
    cut = copy.deepcopy(model)
    names = list(dict.fromkeys([*cuts, *(value.name for value in model.graph.output)]))
    del cut.graph.output[:]
    cut.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    outputs = reference_outputs(cut, whole.inputs)
    fed = {name + _AS_INPUT: array for name, array in zip(cuts, outputs, strict=False)}
    for node in cut.graph.node:
        node.input[:] = [x + _AS_INPUT if x + _AS_INPUT in fed else x for x in node.input]
    added = specs_of(fed, fed.values())
    cut.graph.input.extend(map(value_info, added))
    case = "each quantised layer on the reference's own inputs"
    reference = replace(whole, inputs={**whole.inputs, **fed}, outputs=outputs, output_names=names)
    reference = replace(reference, tolerance=TO_A_STEP, case=case, run_exactly=None)
    return Imported(
        "layers", *import_model(cut, (*specs, *added))[:2], lambda _: outputs, reference
    )
