"""Which probes are valid inputs for an ONNX graph, by its operators."""

import onnx

from ...verify.probes import EMPTY_BOXES, GENERAL, MASKS, MULTIPLES, NANS, Probe
from .graphs import attribute_values, nodes_in
from .operators import COMPARING, KEEPING_NAN, RANKING, ROUNDING

# Elsewhere -inf is no valid input: how far its NaN spreads depends on the algorithm.
_READ_MASKS = {
    *("ArgMax", "ArgMin", "Attention", "Hardmax", "LogSoftmax", "Max", "Min", "ReduceLogSumExp"),
    *("ReduceMax", "ReduceMin", "Softmax", "TopK"),
}
_READ_BOXES = {"MaxRoiPool", "RoiAlign"}
# Nor is it for these. Of a window of -inf, ONNX Runtime's pooling gives the lowest finite float.
_READ_IMAGES = {
    *("Conv", "ConvTranspose", "GridSample", "Resize", "Upsample", "GlobalMaxPool", "MaxPool"),
    *_READ_BOXES,
}
_RECURRENT = {"DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"}  # ONNX Runtime's gates swallow a NaN
FLOAT_TYPES = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def probes_for(graph: onnx.GraphProto) -> list[Probe]:
    operators, probes = {node.op_type for node in nodes_in(graph)}, list(GENERAL)
    if operators & _READ_MASKS and not operators & (_READ_IMAGES | _RECURRENT):
        probes += MASKS
    if operators <= KEEPING_NAN:
        probes += NANS
    if operators & _READ_BOXES:
        probes.append(EMPTY_BOXES)
    if has_steps(graph):
        probes.append(MULTIPLES)
    return probes


def sizes_among_inputs(graph: onnx.GraphProto) -> set[str]:
    """Those that decide a shape. A library is for one value of each, so no probe changes it."""
    lengths = {node.input[6] for node in nodes_in(graph) if node.op_type == "GroupQueryAttention"}
    return lengths.intersection(value.name for value in graph.input)


def has_steps(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type in COMPARING | ROUNDING | RANKING
        or (node.op_type == "Cast" and attribute_values(node)["to"] not in FLOAT_TYPES)
        for node in nodes_in(graph)
    )
