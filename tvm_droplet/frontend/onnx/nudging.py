"""How far ONNX Runtime's own outputs move when the bits that nothing defines are changed.

Those are the last bits of what goes into a sum or a function like ``exp`` and of what comes out,
and whether a maximum keeps a NaN. Like the model in float64, this shares no code with our compiler.
"""

import copy
import itertools
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from ...errors import InputError
from ...runtime.tensors import Arrays
from .graphs import graphs_in
from .operators import ARITHMETIC, COMPARING, KEEPING_NAN, MOVING, RANKING, REQUANTISING, ROUNDING
from .probes import FLOAT_TYPES, has_steps
from .sessions import exposing_all, open_reference, output_types

LEAST_OPSET = 11  # that has the operators which are put in
# An input of random numbers, for ONNX Runtime has no random operators in its newest opsets.
_NOISE, _NOISE_LENGTH = "tvm_droplet_noise", 65_537
#: The most that each run changes a value by. A sum in another order differs by a few units in the
#: last place, and one of thousands of terms, with a large one early, by dozens.
_ULPS = (4,) * 4 + (16,) * 4 + (64,) * 4
_EXTREMES = {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"}
_SELECTING = {"Cast", *_EXTREMES}
_EXACT = MOVING | COMPARING | ROUNDING | RANKING | _SELECTING


def nudged_runs(model: onnx.ModelProto, inputs: Arrays) -> Iterator[list[np.ndarray]]:
    """The outputs of the model, and then those of its nudged runs, if it has any."""
    try:
        yield open_reference(model)(inputs)
        run, rng = open_reference(_nudged(model)), np.random.default_rng(0)
        for ulps in _ULPS:
            yield run({**inputs, _NOISE: rng.uniform(-ulps, ulps, _NOISE_LENGTH).astype("float32")})
    except InputError:
        return


def _nudged(model: onnx.ModelProto) -> onnx.ModelProto:
    types, model = _types_in(model), copy.deepcopy(model)
    graphs = list(graphs_in(model.graph))
    weights = {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    # Before a step, arithmetic has to be exact. Elsewhere it may be folded or fused.
    exact = _EXACT | ARITHMETIC if has_steps(model.graph) else _EXACT
    numbers = itertools.count()
    for graph in reversed(graphs):  # inner ones first, for nodes are copied
        writer = _Writer(types | weights, numbers)
        for node in graph.node:
            writer.write(node, _moved_inputs(node, weights), is_exact=node.op_type in exact)
        del graph.node[:]
        graph.node.extend(writer.nodes)
    noise = helper.make_tensor_value_info(_NOISE, TensorProto.FLOAT, [_NOISE_LENGTH])
    model.graph.input.append(noise)
    return model


def _moved_inputs(node: onnx.NodeProto, weights: Container[str]) -> list[str]:
    if node.op_type in ("Resize", "Upsample"):  # their scales decide a shape
        return list(node.input[:1])
    if node.op_type in REQUANTISING:  # they have no floats but their scales
        return list(node.input)
    return [name for name in node.input if name not in weights]


def _types_in(model: onnx.ModelProto) -> dict[str, int]:
    """Of its tensors. ONNX Runtime tells only those outside the bodies of loops and branches."""
    graphs = graphs_in(shape_inference.infer_shapes(model).graph)
    values = (x for graph in graphs for x in (*graph.input, *graph.output, *graph.value_info))
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    floats = {f"tensor({TensorProto.DataType.Name(kind).lower()})": kind for kind in FLOAT_TYPES}
    told = output_types(exposing_all(model))
    return types | {name: floats[text] for name, text in told.items() if text in floats}


class _Writer:
    def __init__(self, types: dict[str, int], numbers: Iterator[int]) -> None:
        self._types, self._numbers = types, numbers
        self.nodes: list[onnx.NodeProto] = []

    def write(self, original: onnx.NodeProto, moved: list[str], *, is_exact: bool) -> None:
        node = copy.deepcopy(original)
        for position, name in enumerate(original.input):
            if name in moved and (kind := self._types.get(name)) in FLOAT_TYPES:
                value = name if node.op_type in KEEPING_NAN else self._without_nan(name, kind)
                node.input[position] = value if is_exact else self._nudge(value, kind)
        floats = [name for name in node.output if self._types.get(name) in FLOAT_TYPES]
        before = {} if is_exact else {name: self._fresh() for name in floats}
        node.output[:] = [before.get(name, name) for name in original.output]
        self.nodes.append(node)
        for name, unmoved in before.items():
            self._nudge(unmoved, self._types[name])
            self.nodes[-1].output[0] = name
        if node.op_type in _EXTREMES and node.output[0] in floats:
            self._keep_nan(node, original.input[0])

    def _keep_nan(self, extreme: onnx.NodeProto, source: str) -> None:
        """Make the result NaN wherever `source` has one in its row or window, as ours is."""
        result, extreme.output[0] = extreme.output[0], self._fresh()
        kind = self._types[result]
        flags = self._add("Cast", self._add("IsNaN", source), to=kind)
        if extreme.op_type == "ReduceMin":
            flags = self._add("Neg", flags)
        of_flags = copy.deepcopy(extreme)
        of_flags.name, of_flags.input[0], of_flags.output[:] = "", flags, [self._fresh()]
        self.nodes.append(of_flags)
        # An empty row gives an infinity, which is no flag.
        size = self._add("Cast", self._add("Abs", of_flags.output[0]), to=TensorProto.FLOAT)
        has_nan = self._add("Equal", size, self._number(1, TensorProto.FLOAT))
        self._add("Where", has_nan, self._number(np.nan, kind), extreme.output[0])
        self.nodes[-1].output[0] = result

    def _nudge(self, value: str, kind: int) -> str:
        ulp = float(np.finfo(helper.tensor_dtype_to_np_dtype(kind)).eps)
        if kind == TensorProto.FLOAT16:  # it is computed in float32, and rounded once
            ulp /= _ULPS[-1] / 2
        factor = self._add("Add", self._noise(value, kind, ulp), self._number(1, kind))
        return self._add("Mul", value, factor)

    def _without_nan(self, value: str, kind: int) -> str:
        either_infinity = self._add("Div", self._noise(value, kind, 1), self._number(0, kind))
        return self._add("Where", self._add("IsNaN", value), either_infinity, value)

    def _noise(self, like: str, kind: int, unit: float) -> str:
        """Of the shape of a value, and a run's noise times `unit`."""
        whole = TensorProto.INT64
        start = self._number(next(self._numbers), whole)  # another for each value
        end = self._add("Add", start, self._add("Size", like))
        steps = self._add("Range", start, end, self._number(1, whole))
        places = self._add("Mod", steps, self._number(_NOISE_LENGTH, whole))
        drawn = self._add("Reshape", self._add("Gather", _NOISE, places), self._add("Shape", like))
        scaled = self._add("Mul", drawn, self._number(unit, TensorProto.FLOAT))
        return self._add("Cast", scaled, to=kind)

    def _number(self, value: float, kind: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind))
        return self._add("Constant", value=numpy_helper.from_array(array))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh()
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _fresh(self) -> str:
        return f"tvm_droplet_nudge_{next(self._numbers)}"
