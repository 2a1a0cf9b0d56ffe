"""An ONNX model in float64, to tell rounding from error. It shares no code with our compiler."""

import contextlib
import gc
import hashlib
import sys
import time
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from ...errors import InputError
from ...runtime.tensors import Arrays
from ...verify.agreement import Tolerance, mismatch
from ...verify.inputs import is_float
from ...verify.reference import Reference
from .file import load_onnx
from .graphs import graphs_in
from .sessions import Source, reference_outputs
from .weights import embedded, set_aside

_NARROW = TensorProto.FLOAT, TensorProto.FLOAT16
_STASHING = "GroupNormalization", "RMSNormalization"  # they compute in float32 unless told
_KEPT_BYTES = 1 << 23  # of one run's outputs, which the check of an export asks for again
_EVALUATOR_SECS = 20.0  # onnx's evaluator takes some operators an element at a time, for hours
_SAME_MEANING = Tolerance(5e-2, 1e-3)


class ExactRun:
    """Gives `None` if the model has no such form.

    ONNX Runtime lacks many operators in float64, and onnx's own evaluator reads a few of them
    otherwise. Its distance would pass for rounding, so it must first agree on ordinary inputs.
    """

    def __init__(self, source: Source, ordinary: Reference) -> None:
        self._source, self._ordinary = source, ordinary
        self._kept: dict[bytes, list[np.ndarray] | None] = {}

    def __call__(self, inputs: Arrays) -> list[np.ndarray] | None:
        if (outputs := self._ordinary_outputs) is None or inputs is self._ordinary.inputs:
            return outputs
        if (key := _digest(inputs)) in self._kept:
            return self._kept[key]
        outputs = self._run(inputs)
        if sum(array.nbytes for array in outputs or ()) <= _KEPT_BYTES:
            self._kept[key] = outputs
        return outputs

    @cached_property
    def _ordinary_outputs(self) -> list[np.ndarray] | None:
        if (exact := self._run(self._ordinary.inputs)) is None:
            return None
        pairs = zip(exact, self._ordinary.outputs, strict=True)
        differs = any(mismatch(wide, _widened(theirs), _SAME_MEANING) for wide, theirs in pairs)
        return None if differs else exact

    def _run(self, inputs: Arrays) -> list[np.ndarray] | None:
        source = self._source
        with set_aside(load_onnx(source) if isinstance(source, Path) else source) as model:
            for graph in graphs_in(model.graph):
                _widen(graph)
            return _outputs(model, {name: _widened(array) for name, array in inputs.items()})


def _digest(inputs: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in inputs.items():
        digest.update(repr((name, array.shape, array.dtype.name)).encode() + array.tobytes())
    return digest.digest()


def _outputs(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray] | None:
    try:
        return reference_outputs(model, inputs)
    except InputError:
        pass
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"), _limited(_EVALUATOR_SECS):
            warnings.simplefilter("ignore")
            return [np.asarray(x) for x in ReferenceEvaluator(embedded(model)).run(None, inputs)]
    except Exception:  # it raises many types
        return None
    finally:
        gc.collect()  # the evaluator's cycles hold several times the model's size


@contextlib.contextmanager
def _limited(secs: float) -> Iterator[None]:
    """It raises at the first call after that time, in any thread, which a signal could not."""
    deadline, former = time.monotonic() + secs, sys.gettrace()

    def watch(*_: object) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(former)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if is_float(array.dtype.name) else array


def _widen(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _NARROW:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in ("to", "stash_type") and attribute.i in _NARROW:
            attribute.i = TensorProto.DOUBLE
    for node in graph.node:
        if node.op_type in _STASHING and all(a.name != "stash_type" for a in node.attribute):
            node.attribute.append(helper.make_attribute("stash_type", TensorProto.DOUBLE))
    for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        if tensor.data_type in _NARROW and not uses_external_data(tensor):
            tensor.raw_data = numpy_helper.to_array(tensor).astype("<f8").tobytes()
            tensor.data_type = TensorProto.DOUBLE
            del tensor.float_data[:], tensor.int32_data[:]
    _cast_when_read(graph)


def _cast_when_read(graph: onnx.GraphProto) -> None:
    """Widen the weights that are in files one at a time, or they would take much memory."""
    inputs = {value.name: value for value in graph.input}  # old files list their weights there
    for tensor in graph.initializer:
        if tensor.data_type in _NARROW:
            name, tensor.name = tensor.name, f"tvm_droplet_narrow_{tensor.name}"
            if listed := inputs.get(name):
                listed.name, listed.type.tensor_type.elem_type = tensor.name, tensor.data_type
            cast = helper.make_node("Cast", [tensor.name], [name], to=TensorProto.DOUBLE)
            graph.node.insert(0, cast)
