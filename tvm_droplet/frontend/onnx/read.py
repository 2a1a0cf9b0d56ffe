"""An ONNX file as a model. ONNX Runtime, on the original graph, is the reference."""

from functools import partial
from pathlib import Path

import onnx

from ...runtime.tensors import Arrays
from ...verify.agreement import QUANTISED, Tolerance
from ...verify.reference import Run, compute_reference
from ..model import Model
from .blame import single_nodes
from .file import load_onnx
from .importer import import_model
from .inputs import Shapes, dtype_of, input_specs
from .normalise import normalise
from .sessions import reference_outputs, within_reach


def read_onnx(
    source: Path | onnx.ModelProto, shapes: Shapes, given: Arrays, seed: int = 0
) -> Model:
    proto, run = _open(source)
    name = source.stem if isinstance(source, Path) else proto.graph.name or "model"
    specs = input_specs(proto.graph, shapes, given)
    for value in proto.graph.output:
        dtype_of(value)
    names = [value.name for value in proto.graph.output]
    is_quantised = any("Quant" in node.op_type for node in proto.graph.node)
    proto = normalise(proto, specs)
    mod, specs = import_model(proto, specs)
    tolerance = QUANTISED if is_quantised else Tolerance()
    reference = compute_reference(run, specs, given, names, tolerance, seed=seed)
    return Model(name, mod, specs, run, reference, partial(single_nodes, proto, reference))


def _open(source: Path | onnx.ModelProto) -> tuple[onnx.ModelProto, Run]:
    original = load_onnx(source) if isinstance(source, Path) else source
    proto = within_reach(original)
    # Reading the file again when needed spares holding a copy of the weights while tuning.
    is_as_in_file = isinstance(source, Path) and proto is original
    return proto, partial(reference_outputs, source.absolute() if is_as_in_file else proto)
