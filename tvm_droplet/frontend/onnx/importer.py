"""From a normalised ONNX model to Relax, naming the node that cannot be imported."""

import contextlib
import io
import warnings
from dataclasses import replace
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax import _ffi_api
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map, onnx_input

from ...errors import InputError, cause
from ...runtime.tensors import Specs, TensorSpec
from ..memory import require_memory
from .graphs import describe, nodes_in
from .ops.node import CONVERTERS, Node
from .sessions import opset_of

# Sums of many float16 values stall, so these compute in float32, as ONNX Runtime's do.
_SUMMING = ("Conv", "Gemm", "MatMul", "Einsum", "Reduce", "Global", "Average", "LRN", "Log")
_SUMMING_SUFFIXES = ("Normalization", "Softmax")
_INDEX_TYPES = ("int32", "int64")
_MOVE_VALUES = [f"relax.{op}" for op in ("expand_dims", "permute_dims", "reshape", "squeeze")]


def import_model(model: onnx.ModelProto, inputs: Specs) -> tuple[tvm.IRModule, Specs]:
    """Each input that indexes tables comes back with the length of the shortest."""
    supported = {*_get_convert_map(), "If"}
    if missing := sorted({node.op_type for node in nodes_in(model.graph)} - supported):
        raise InputError(f"the model uses operators that are not supported: {', '.join(missing)}")
    # TVM's importer prints its errors, and warns about the names that it changes.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importer = _Importer(model.graph, inputs)
        try:
            mod = importer.from_onnx(model.graph, opset_of(model))
            limits = zip(inputs, map(importer.limits.get, mod["main"].params), strict=True)
            return mod, tuple(
                replace(s, index_limit=n) if "int" in s.dtype else s for s, n in limits
            )
        except Exception as error:
            with contextlib.suppress(Exception):
                _ffi_api.BlockBuilderEndBlock(importer.bb)  # or its destructor complains on stderr
            if isinstance(error, InputError):
                raise
            raise InputError(f"the model cannot be imported: {cause(error)}") from error


class _Importer(ONNXGraphImporter):
    def __init__(self, graph: onnx.GraphProto, inputs: Specs) -> None:
        # Without the shapes it takes a size of 0 for an unknown one.
        super().__init__({spec.name: list(spec.shape) for spec in inputs}, {})
        self.limits: dict[relax.Expr, int] = {}
        self._is_taken: relax.Expr | None = None  # inside a branch
        self._conditions: dict[str, tuple[str, bool]] = {}
        for node in nodes_in(graph):
            for side in node.attribute if node.op_type == "If" else ():
                side.g.name = f"branch_{len(self._conditions)}"  # TVM passes on only the graph
                self._conditions[side.g.name] = node.input[0], side.name == "then_branch"

    def _note_index(self, indices: relax.Expr, length: int) -> None:
        """Trace them back to an input. In a branch, which may not be taken, they limit nothing."""
        if isinstance(indices, relax.Call) and _keeps_values(indices):
            self._note_index(indices.args[0], length)
        elif isinstance(indices, relax.Var) and self.bb.lookup_binding(indices) is not None:
            self._note_index(self.bb.lookup_binding(indices), length)
        elif self._is_taken is None:
            self.limits[indices] = min(length, self.limits.get(indices, length))

    def _convert_subgraph(self, builder: relax.BlockBuilder, graph: onnx.GraphProto) -> relax.Expr:
        """Both branches are computed, and then one is chosen.

        TVM's memory plan for real branches uses storage after them that only one has allocated.
        """
        name, is_then = self._conditions[graph.name]
        condition, outer = relax.op.reshape(self._nodes[name], []), self._is_taken
        condition = condition if is_then else relax.op.logical_not(condition)
        self._is_taken = condition if outer is None else relax.op.logical_and(outer, condition)
        result = builder.emit(super()._convert_subgraph(builder, graph))
        self._is_taken = outer
        return result

    def _convert_operator(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> relax.Expr:
        label = describe(attrs["tvm_custom"]["name"], op_name)
        try:
            result = self._convert_precisely(op_name, list(inputs), attrs, opset)
        except Exception as error:
            if not all(_is_static(x.ty) for x in inputs if isinstance(x, relax.Expr)):
                reason = "an If before it has branches of different shapes"
                raise InputError(f"{label} is not supported: {reason}") from error
            raise InputError(f"{label} cannot be imported: {cause(error)}") from error
        if isinstance(result, relax.Expr) and not _is_static(result.ty):
            raise InputError(f"{label} is not supported: its output's shape depends on data")
        if isinstance(kind := getattr(result, "ty", None), relax.TensorType):
            require_memory([], [TensorSpec(label, tuple(map(int, kind.shape)), str(kind.dtype))])
        return result

    def _convert_precisely(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> relax.Expr:
        sums = op_name.startswith(_SUMMING) or op_name.endswith(_SUMMING_SUFFIXES)
        if not (sums and _is_half(inputs[0])):
            return self._convert(op_name, inputs, attrs, opset)
        inputs = [self.bb.emit(x.astype("float32")) if _is_half(x) else x for x in inputs]
        result = self._convert(op_name, inputs, attrs, opset)
        if isinstance(result, relax.Tuple):
            return self.bb.normalize(relax.Tuple([result[0].astype("float16"), *result.fields[1:]]))
        return self.bb.normalize(result.astype("float16"))

    def _convert(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> relax.Expr:
        convert = super()._convert_operator

        def stock(arguments: list[Any], attributes: dict[str, Any]) -> relax.Expr:
            return convert(op_name, onnx_input(arguments), attributes, opset)

        if op_name not in CONVERTERS:
            return stock(inputs, attrs)
        node = Node(op_name, self.bb, inputs, attrs, opset, stock, self._note_index, self._is_taken)
        return self.bb.normalize(CONVERTERS[op_name](node))


def _keeps_values(call: relax.Call) -> bool:
    """Those of any valid index. A cast to bool or to a byte makes valid ones of others."""
    name = getattr(call.op, "name", "")
    return name in _MOVE_VALUES or (name == "relax.astype" and str(call.ty.dtype) in _INDEX_TYPES)


def _is_half(value: relax.Expr | None) -> bool:
    kind = getattr(value, "ty", None)
    return isinstance(kind, relax.TensorType) and str(kind.dtype) == "float16"


def _is_static(kind: tvm.ir.Type) -> bool:
    if isinstance(kind, relax.TupleType):
        return all(map(_is_static, kind.fields))
    if isinstance(kind, relax.TensorType):
        return isinstance(kind.shape, relax.ShapeExpr) and all(
            isinstance(size, tvm.tirx.IntImm) for size in kind.shape
        )
    return True
