"""Find out whether a session's options replace some of a model's weights.

ONNX Runtime cannot be asked, and the whole model is slow to load. So it gets a stand-in whose
weights have the same names and shapes, all in one sparse file, and which gives the first of each.
"""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .onnx_runtime import CPU, new_session

_DATA, _FIRST_BYTES = "weights", b"\x01\x3d\x07\x41\x0b\x35\x0d\x3f"
_TYPES = 1, 2, 3, 5, 6, 7, 10, 11  # ONNX's numbers for the usual floats and integers
_FILE_BYTES_AT = 8


def stand_in_for(model: Any) -> bytes:
    """Of a `ModelProto`. It begins with the size of its sparse file."""
    from onnx import TensorProto, helper

    weights = [x for x in model.graph.initializer if x.data_type in _TYPES and math.prod(x.dims)]
    tensors, nodes = [], []
    for number, weight in enumerate(weights):
        tensor = TensorProto(name=weight.name, data_type=weight.data_type, dims=weight.dims)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=_DATA)
        tensors.append(tensor)
        index = [f"#{len(weight.dims)}"] if weight.dims else []
        operator = "GatherND" if index else "Identity"
        nodes.append(helper.make_node(operator, [weight.name, *index], [f"#first{number}"]))
    ranks = sorted({len(weight.dims) for weight in weights} - {0})
    inputs = [helper.make_tensor_value_info(f"#{n}", TensorProto.INT64, [n]) for n in ranks]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    graph = helper.make_graph(nodes, "first", inputs, outputs, tensors)
    probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    size = len(_FIRST_BYTES) * max((math.prod(weight.dims) for weight in weights), default=0)
    return size.to_bytes(_FILE_BYTES_AT, "little") + probe.SerializeToString()


def replaces_weights(options: Any, stand_in: bytes) -> bool:
    if not (size := int.from_bytes(stand_in[:_FILE_BYTES_AT], "little")):
        return False
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(stand_in[_FILE_BYTES_AT:])
        Path(folder, _DATA).write_bytes(_FIRST_BYTES)
        os.truncate(Path(folder, _DATA), size)
        try:
            session = new_session(
                path,
                options,
                [CPU],
                disabled_optimizers=["ConstantFolding", "ConstantSharing"],
                enable_fallback=False,
            )
            firsts = session.run(
                None, {x.name: np.zeros(x.shape, "int64") for x in session.get_inputs()}
            )
        except Exception:  # as when the options bring files of weights, which it does not name
            return True
    return any(not _FIRST_BYTES.startswith(first.tobytes()) for first in firsts)
