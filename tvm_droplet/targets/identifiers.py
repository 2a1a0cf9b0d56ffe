"""Keep users' names out of CUDA source, where TVM writes a tensor's name as its identifier."""

import json
import re

import tvm
from tvm.target import Target


def with_plain_names(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """For a module of kernels. TVM tells apart the tensors that come to share a name."""
    if target.kind.name != "cuda":
        return mod
    # A name cannot be set, and only this form reaches every place that declares a tensor.
    graph = json.loads(tvm.ir.save_json(mod))
    nodes = graph["nodes"]
    for fields in [node["data"] for node in nodes if node["type"] == "ir.Var"]:
        if nodes[fields["ty"]]["type"] == "tirx.BufferType":
            # With the prefix it is no number, keyword or macro.
            name = "t_" + re.sub(r"\W", "_", nodes[fields["name"]]["data"], flags=re.ASCII)
            fields["name"] = len(nodes)  # a block or a label may share the former text
            nodes.append({"type": "ffi.String", "data": name})
    return tvm.ir.load_json(json.dumps(graph))
