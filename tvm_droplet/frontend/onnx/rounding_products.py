"""Products of few bits whose file asks for their activations to be rounded to bytes.

No two implementations round alike for long. So ONNX Runtime's results are had with and without
the rounding, and their distance is the measure of ours.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx

from ...runtime.tensors import Arrays
from ...verify.allowed_error import error_of
from ...verify.reference import Reference, Run
from .graphs import nodes_in
from .sessions import open_reference
from .weights import set_aside

IN_BYTES = 4  # the accuracy_level of MatMulNBits
_IN_FLOATS = 1
_NOISE_MARGIN = 4  # for two errors instead of one, and for other inputs


def rounds_activations(model: onnx.ModelProto) -> bool:
    return any(level.i == IN_BYTES for level in _accuracy_levels(model))


class UnroundedRun:
    """The model with floats in place of those bytes."""

    def __init__(self, open_model: Callable[[], onnx.ModelProto]) -> None:
        self._open_model = open_model

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        return self._run(inputs)

    def noise_at(self, ordinary: Reference) -> float:
        """The relative error by which two implementations that both round may differ."""
        return _NOISE_MARGIN * error_of(ordinary.outputs, self(ordinary.inputs))

    @cached_property
    def _run(self) -> Run:
        with set_aside(self._open_model()) as model:
            for level in _accuracy_levels(model):
                level.i = _IN_FLOATS
            return open_reference(model, packs=True)


def _accuracy_levels(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    products = (node for node in nodes_in(model.graph) if node.op_type == "MatMulNBits")
    return [x for node in products for x in node.attribute if x.name == "accuracy_level"]
