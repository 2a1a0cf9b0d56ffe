"""An ONNX file as a model. ONNX Runtime, on the original graph, is the reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from ...runtime.tensors import Arrays
from ...verify.agreement import QUANTISED, Tolerance
from ...verify.probes import PROBES
from ...verify.reference import Reference, compute_reference, probe_references
from ..model import Model
from .blame import single_nodes
from .branches import switchable
from .file import load_onnx
from .graphs import nodes_in
from .importer import import_model
from .inputs import Shapes, dtype_of, input_specs
from .normalise import normalise
from .precision import ExactRun
from .sessions import Source, open_reference, reference_outputs, within_reach

# Elsewhere -inf is no valid input: how far its NaN spreads depends on the algorithm.
_READ_MASKS = {
    *("ArgMax", "ArgMin", "Attention", "Hardmax", "LogSoftmax", "Max", "Min", "ReduceLogSumExp"),
    *("ReduceMax", "ReduceMin", "Softmax", "TopK"),
}
_READ_IMAGES = {
    "Conv",
    "ConvTranspose",
    "GridSample",
    "MaxRoiPool",
    "Resize",
    "RoiAlign",
    "Upsample",
}


def read_onnx(
    source: Path | onnx.ModelProto, shapes: Shapes, given: Arrays, seed: int = 0
) -> Model:
    proto, original = _open(source)
    name = source.stem if isinstance(source, Path) else proto.graph.name or "model"
    specs = input_specs(proto.graph, shapes, given)
    for value in proto.graph.output:
        dtype_of(value)
    names = [value.name for value in proto.graph.output]
    operators = {node.op_type for node in nodes_in(proto.graph)}
    tolerance = QUANTISED if any("Quant" in operator for operator in operators) else Tolerance()
    has_masks = operators & _READ_MASKS and not operators & _READ_IMAGES
    kinds = [probe for probe in PROBES if has_masks or not probe.is_mask]
    proto = normalise(proto, specs)
    mod, specs = import_model(proto, specs)
    run = partial(reference_outputs, original)
    reference = compute_reference(run, specs, given, names, tolerance, seed=seed)
    reference = replace(reference, run_exactly=ExactRun(original, reference))

    def probes(ordinary: Reference) -> Iterator[Reference]:
        return probe_references(open_reference(original), specs, ordinary, kinds, seed)

    branches = switchable(proto, specs, reference, kinds, seed, has_users_inputs=bool(given))
    return Model(name, mod, specs, run, reference, probes, partial(single_nodes, proto), branches)


def _open(source: Path | onnx.ModelProto) -> tuple[onnx.ModelProto, Source]:
    original = load_onnx(source) if isinstance(source, Path) else source
    proto = within_reach(original)
    # Reading the file again when needed spares holding a copy of the weights while tuning.
    is_as_in_file = isinstance(source, Path) and proto is original
    return proto, source.absolute() if is_as_in_file else proto
