"""ONNX Runtime, as the reference and as the constant folder."""

import contextlib
import copy
import functools
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper, version_converter

from ...errors import InputError, cause
from ...runtime.cores import usable_cores
from ...runtime.tensors import Arrays
from ...targets.telemetry import switch_off_telemetry
from ...verify.reference import Run
from .weights import LARGEST_INSIDE, folder_of, set_folder

switch_off_telemetry()
import onnxruntime  # noqa: E402 (it reads the switch as it loads)

Source = Path | onnx.ModelProto
_Level = onnxruntime.GraphOptimizationLevel
_FATAL_ONLY = 4
_SAFE_OPSET, _SAFE_IR_VERSION = 17, 8


def within_reach(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy in an older opset if ONNX Runtime does not know its own yet."""
    opset, ir_version = _newest_versions()
    if opset_of(model) > opset:
        try:
            model = version_converter.convert_version(model, opset)
        except Exception as error:
            raise InputError(
                f"the model needs opset {opset_of(model)}, and ONNX Runtime reads up to {opset}: "
                f"{cause(error)}"
            ) from None
    elif model.ir_version > ir_version:
        model = copy.deepcopy(model)
    model.ir_version = min(model.ir_version, ir_version)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)


def open_session(source: Source, threads: int) -> onnxruntime.InferenceSession:
    """A session with all of ONNX Runtime's optimisations."""
    options = _options(_Level.ORT_ENABLE_ALL)
    options.intra_op_num_threads = threads
    return _session(source, options)


def run_session(session: onnxruntime.InferenceSession, inputs: Arrays) -> list[np.ndarray]:
    try:
        outputs = session.run(None, dict(inputs))
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on its inputs: {cause(error)}"
        ) from None
    return list(outputs)


def reference_outputs(source: Source, inputs: Arrays, *, packs: bool = False) -> list[np.ndarray]:
    """The outputs of the graph as it stands, node by node."""
    return open_reference(source, packs=packs)(inputs)


def open_reference(source: Source, *, packs: bool = False) -> Run:
    """The same for several inputs. It holds the weights while it lives.

    Unless it `packs` weights of few bits, each call makes floats of them all, and rounds nothing.
    """
    options = _options(_Level.ORT_DISABLE_ALL, packs=packs)
    if isinstance(source, Path) or packs:  # a whole model, which is worth the threads
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return functools.partial(run_session, _session(source, options))


def exposing_all(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose outputs are those of all its nodes, in their order."""
    exposed = copy.deepcopy(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return exposed


def output_types(source: Source) -> dict[str, str]:
    """As in ``tensor(float)``. Unlike onnx, ONNX Runtime can infer those of its own operators."""
    session = _session(source, _options(_Level.ORT_DISABLE_ALL))
    return {output.name: output.type for output in session.get_outputs()}


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants, shape arithmetic and batch norms, and drop what inference does not need.

    The new weights are written to the folder of the model's own.
    """
    options, path = _options(_Level.ORT_ENABLE_BASIC), Path(folder_of(model), "folded.onnx")
    options.optimized_model_filepath = str(path)
    for key, value in ("file_name", "folded"), ("min_size_in_bytes", 8 * LARGEST_INSIDE + 1):
        options.add_session_config_entry(
            f"session.optimized_model_external_initializers_{key}", str(value)
        )
    # The first puts reshapes between a matmul and its activation, which stops their fusion. The
    # others change how a result is rounded, and only our own passes know where that is safe.
    unwanted = ["MatMulAddFusion", "ConvAddFusion", "ConvMulFusion", "DivMulFusion"]
    unwanted.append("ExpandElimination")  # it also drops one that expands a size of 1 to 0
    _session(model, options, disabled_optimizers=unwanted)
    folded = onnx.load(path, load_external_data=False)
    set_folder(folded, path.parent)
    return folded


@functools.cache
def _newest_versions() -> tuple[int, int]:
    """The newest opset and IR version that ONNX Runtime loads. It has no call that tells them."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Abs", ["x"], ["y"])], "probe", [x], [y])

    def loads(opset: int, ir_version: int) -> bool:
        opsets = [helper.make_opsetid("", opset)]
        probe = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        with contextlib.suppress(InputError):
            _session(probe, _options(_Level.ORT_DISABLE_ALL))
            return True
        return False

    opsets = range(onnx.defs.onnx_opset_version(), _SAFE_OPSET, -1)
    ir_versions = range(onnx.IR_VERSION, _SAFE_IR_VERSION, -1)
    return (
        next((opset for opset in opsets if loads(opset, _SAFE_IR_VERSION)), _SAFE_OPSET),
        next((ir for ir in ir_versions if loads(_SAFE_OPSET, ir)), _SAFE_IR_VERSION),
    )


def _options(
    level: onnxruntime.GraphOptimizationLevel, *, packs: bool = False
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = _FATAL_ONLY
    if level != _Level.ORT_ENABLE_ALL:  # such a session runs a few times at most
        options.enable_cpu_mem_arena = False
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_prepacking", str(int(not packs)))
    return options


def _session(
    source: Source, options: onnxruntime.SessionOptions, **settings: list[str]
) -> onnxruntime.InferenceSession:
    try:
        model = str(source) if isinstance(source, Path) else source.SerializeToString()
    except (EncodeError, ValueError):
        raise InputError("a model of more than 2 GB must be a file with external data") from None
    if not isinstance(source, Path) and (folder := folder_of(source)):
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
    try:
        # From its own module: a program may have put ours in its place in the package.
        return onnxruntime.capi.onnxruntime_inference_collection.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False, **settings
        )
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot load the model: {cause(error)}") from None
