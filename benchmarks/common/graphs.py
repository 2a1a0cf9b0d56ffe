"""Write an ONNX graph as Python calls: ``g.Relu(g.Conv(g.input(1, 3, 8, 8), g.weights(...)))``."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"


class Graph:
    """An operand is a value's name, or else a constant. Python's floats become float32."""

    def __init__(self, opset: int = 22, *, around: Graph | None = None) -> None:
        self.opset = opset
        self.feeds: dict[str, np.ndarray] = {}
        self.rng: np.random.Generator = around.rng if around else np.random.default_rng(0)
        self._numbers: itertools.count[int] = around._numbers if around else itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def node(
        self,
        operator: str,
        *operands: object,
        outputs: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> Any:
        """The name of its result, or a list of several."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [self._name(operator.lower()) for _ in range(outputs)]
        self._nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def input(self, *shape: int, declared: Sequence[int | str] | None = None) -> str:
        """Of floats. The `declared` shape may have names for sizes."""
        return self.given(self.rng.standard_normal(shape, "float32"), declared=declared)

    def given(
        self, array: object, *, declared: Sequence[int | str] | None = None, name: str = ""
    ) -> str:
        """An input that is fed these values."""
        name, fed = name or self._name("input"), _as_array(array)
        kind = helper.np_dtype_to_tensor_dtype(fed.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, kind, declared or fed.shape))
        self.feeds[name] = fed
        return name

    def integers(self, below: int, *shape: int, dtype: str = "int64") -> np.ndarray:
        return self.rng.integers(below, size=shape).astype(dtype)

    def weights(self, *shape: int, terms: int = 0) -> np.ndarray:
        """So large that a sum of so many `terms`, by default a filter's, keeps its size."""
        scale = np.float32(terms or math.prod(shape[1:])) ** -0.5
        return self.rng.standard_normal(shape, "float32") * scale

    def constant(self, value: object) -> str:
        self._constants.append(numpy_helper.from_array(_as_array(value), self._name("constant")))
        return self._constants[-1].name

    def size(self, value: str, axis: int) -> str:
        """As a vector of one number."""
        return self.Gather(self.Shape(value), [axis])

    def inner(self) -> Graph:
        """For a branch or a loop's body, which may read this one's values."""
        return Graph(self.opset, around=self)

    def graph(self, *outputs: str) -> onnx.GraphProto:
        results = map(helper.make_empty_tensor_value_info, outputs)
        name = self._name("graph")
        return helper.make_graph(self._nodes, name, self._inputs, list(results), self._constants)

    def model(self, *outputs: str) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


def _as_array(value: object) -> np.ndarray:
    array, is_typed = np.asarray(value), isinstance(value, np.ndarray | np.generic)
    return array.astype("float32") if array.dtype == np.float64 and not is_typed else array
