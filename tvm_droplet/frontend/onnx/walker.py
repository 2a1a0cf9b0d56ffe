"""Convert a graph node by node, and go on after a fault to find the others."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import relax

from ...errors import InputError, cause
from ...runtime.dimensions import Dimension, as_text
from ...runtime.tensors import TensorSpec
from ...shapes.ranges import formula_of, largest_checked, variables_of
from ...shapes.sizes import Extent, Size, Varies
from ..memory import require_memory
from .alone import definition_of, evaluated, has_definition
from .converters import attributes_of, convert, has_converter
from .counts import Arrays, Counts, folded
from .graphs import describe, needed_for, nodes_in, read_by, subgraphs_of
from .operators import RANDOM
from .ops.branching import UnequalBranches
from .ops.node import DependsOnData, Mismatch, Node, Operand, Result, shape_of
from .pairs import operator_for
from .qdq import with_quantised_products
from .refusal import Fault, Refusal
from .sessions import opset_of
from .values import (
    Stored,
    Value,
    expression_of,
    is_known,
    is_static,
    is_tensor,
    is_varying,
    known_if_empty,
    sample_of,
)
from .weights import array_of, folder_of

_HOW_TO_SAY = "give one by others, as in --shape total=past+sequence, or a step, or narrow them"
_INDEX_TYPES = ("int32", "int64")
_MOVE_VALUES = [f"relax.{op}" for op in ("expand_dims", "permute_dims", "reshape", "squeeze")]


@dataclass(frozen=True)
class Walker:
    builder: relax.BlockBuilder
    model: onnx.ModelProto
    dimensions: Sequence[Dimension] = ()
    #: The inputs that grow from call to call.
    caches: Collection[str] = ()
    #: For each value that indexes tables, the length of the shortest.
    limits: dict[relax.Expr, int] = field(default_factory=dict)
    #: The name of the node that gives each value.
    origins: dict[relax.Expr, str] = field(default_factory=dict)
    #: The formulas by which the sizes decide a branch.
    conditions: list[Size] = field(default_factory=list)

    def run(self, graph: onnx.GraphProto, outer: Mapping[str, Value]) -> list[Value]:
        """The graph's outputs. `outer` has its inputs, and what it takes from around it."""
        graph = with_quantised_products(graph, folder_of(self.model))
        stored: dict[str, Value] = {t.name: self._stored(t) for t in graph.initializer}
        scope = ChainMap(stored, dict(outer))
        outputs = [value.name for value in graph.output]
        faults: list[Fault] = []
        spoilt: set[str] = set()
        before: list[str] = []
        for node in needed_for(outputs, graph):
            results, its_faults = self._attempt(node, scope)
            scope.update(zip(node.output, results, strict=False))
            self.origins.update(dict.fromkeys(filter(is_tensor, results), node.name))
            faults += its_faults
            if its_faults or (spoilt and spoilt.intersection(read_by(node))):
                spoilt.update(node.output)
                before += read_by(node)
        if faults:
            sound = [n for n in dict.fromkeys(before + outputs) if not (n in spoilt or n in outer)]
            raise Refusal(faults, [name for name in sound if not is_known(scope[name])])
        return [scope[name] for name in outputs]

    def _stored(self, tensor: onnx.TensorProto) -> Stored:
        return Stored(partial(array_of, tensor, folder_of(self.model)))

    def _attempt(
        self, node: onnx.NodeProto, scope: Mapping[str, Value]
    ) -> tuple[Sequence[Value], list[Fault]]:
        if not all(name in scope for name in read_by(node)):  # after a fault, without shapes
            inside = [inner for graph in subgraphs_of(node) for inner in nodes_in(graph)]
            return [], [Fault(n.name, n.op_type) for n in (node, *inside) if not _is_supported(n)]
        try:
            return self._results(node, scope), []
        except Refusal as refusal:
            return [], refusal.faults
        except InputError:
            raise
        except UnequalBranches as error:
            return [], [Fault(node.name, node.op_type, f"is not supported: {error}", True)]
        except Mismatch as error:
            a, b = (as_text(formula_of(size, self.dimensions)) for size in error.args)
            reason = f"needs the sizes {a} and {b} to be equal, and the ranges do not say so"
            return [], [
                Fault(node.name, node.op_type, f"{reason} ({_HOW_TO_SAY})", is_of_ranges=True)
            ]
        except (DependsOnData, Varies) as error:
            reason, is_of_ranges = f"is not supported: {error}", isinstance(error, Varies)
            return [], [Fault(node.name, node.op_type, reason, is_of_ranges=is_of_ranges)]
        except Exception as error:
            reason = f"cannot be imported: {cause(error)}" if _is_supported(node) else ""
            inputs = [scope[name] for name in node.input if name]
            if is_of_ranges := bool(reason) and any(map(is_varying, inputs)):
                reason = f"cannot be imported for a range of sizes: {cause(error)}"
            fault = Fault(node.name, node.op_type, reason, is_of_ranges=is_of_ranges)
            return self._stand_ins(node, scope), [fault]

    def _stand_ins(self, node: onnx.NodeProto, scope: Mapping[str, Value]) -> list[Value]:
        """Values with the shapes of a faulty node's outputs, if those can be found."""
        with contextlib.suppress(Exception):
            return [
                None if a is None else relax.Var("unknown", relax.TensorType(a.shape, a.dtype.name))
                for a in self._evaluated(node, scope) or ()
            ]
        return []

    def _evaluated(self, node: onnx.NodeProto, scope: Mapping[str, Value]) -> Arrays | None:
        return evaluated(node, self.model, {name: sample_of(scope[name]) for name in read_by(node)})

    def _results(self, node: onnx.NodeProto, scope: Mapping[str, Value]) -> list[Value]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self._stored(node.attribute[0].t)]
        can_fold = node.op_type not in RANDOM and not subgraphs_of(node)
        if can_fold and all(is_known(scope[name]) for name in read_by(node)):
            arrays = self._evaluated(node, scope)
            if arrays is not None:
                return [None if array is None else Stored.of(array) for array in arrays]
        inputs = [scope[name] if name else None for name in node.input]
        if self.dimensions and can_fold and (counts := self._counted(node, inputs)):
            return counts
        if not has_converter(node) and has_definition(node):
            return self._by_definition(node, scope)
        converted = convert(self._prepared(node, scope))
        results = [_stored_if_known(x) for x in converted[: len(node.output)]]
        if len(results) < len(node.output) and any(node.output[len(results) :]):
            raise ValueError(f"only {len(results)} of its outputs can be computed")
        for result in filter(is_tensor, results):
            if is_static(result.ty) or is_varying(result):
                label, dtype = describe(node.name, node.op_type), str(result.ty.dtype)
                require_memory([], [TensorSpec(label, largest_checked(shape_of(result)), dtype)])
            else:
                if any(map(is_varying, inputs)):
                    raise _mismatch_among(inputs) or Varies()
                raise DependsOnData
        return list(map(known_if_empty, results))

    def _counted(self, node: onnx.NodeProto, inputs: list[Value]) -> list[Value] | None:
        """The results of arithmetic on shapes."""
        given = [value for value in inputs if value is not None]
        if not all(isinstance(value, Counts) or is_known(value) for value in given):
            return None
        alone = onnx.NodeProto()
        alone.CopyFrom(node)
        alone.input[:] = [f"x{i}" if name else "" for i, name in enumerate(node.input)]

        def evaluate(arrays: Arrays) -> Arrays | None:
            named = {name: x for name, x in zip(alone.input, arrays, strict=True) if x is not None}
            return evaluated(alone, self.model, named)

        operands = [x if x is None or isinstance(x, Counts) else sample_of(x) for x in inputs]
        results = folded(node.op_type, attributes_of(node), operands, evaluate)
        return list(map(_stored_if_known, results)) if results else None

    def _by_definition(self, node: onnx.NodeProto, scope: Mapping[str, Value]) -> list[Value]:
        inputs = {name: expression_of(scope[name]) for name in read_by(node)}
        specs = []
        for name, x in inputs.items():
            shape = tuple(formula_of(size, self.dimensions) for size in shape_of(x))
            specs.append(TensorSpec(name, shape, str(x.ty.dtype)))
        try:
            results = self.run(definition_of(node, self.model, specs), inputs)
        except Refusal as refusal:
            raise ValueError(f"in its definition, {refusal}") from None
        return [results.pop(0) if name else None for name in node.output]

    def _prepared(self, node: onnx.NodeProto, scope: Mapping[str, Value]) -> Node:
        def operand(value: Value) -> Operand:
            return value if isinstance(value, Counts) else expression_of(value)

        operands = [operand(scope[name]) if name else None for name in node.input]
        return Node(
            operator_for(node, self.caches),
            node.domain,
            self.builder,
            self._with_one_formula(operands) if self.dimensions else operands,
            attributes_of(node),
            opset_of(self.model),
            note_index=self._note_index,
            apply=self._apply,
            run=lambda graph, given: list(map(operand, self.run(graph, given))),
            evaluate=lambda other, arrays: evaluated(other, self.model, arrays),
            captured={n: operand(scope[n]) for n in read_by(node) if subgraphs_of(node)},
            variables=variables_of(self.dimensions),
            note_condition=self.conditions.append,
        )

    def _with_one_formula(self, operands: list[Operand | None]) -> list[Operand | None]:
        """For sizes that are always equal. TVM would not broadcast them, unless it can prove it."""
        first: dict[Extent, Extent] = {}
        for position, value in enumerate(operands):
            if is_tensor(value) and is_varying(value):
                own = shape_of(value)
                shape = [first.setdefault(size, size) for size in own]
                if str(shape) != str(own):
                    operands[position] = self.builder.emit(relax.op.reshape(value, shape))
        return operands

    def _apply(self, operator: str, *inputs: relax.Expr | None, **attributes: Any) -> relax.Expr:
        names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
        node = helper.make_node(operator, names, ["y"], **attributes)
        return expression_of(self._results(node, dict(zip(names, inputs, strict=True)))[0])

    def _note_index(self, indices: relax.Expr, length: int) -> None:
        """Trace them back to an input. A branch or a loop has only its own, and limits none."""
        if isinstance(indices, relax.Call) and _keeps_values(indices):
            self._note_index(indices.args[0], length)
        elif isinstance(indices, relax.Var) and self.builder.lookup_binding(indices) is not None:
            self._note_index(self.builder.lookup_binding(indices), length)
        else:
            self.limits[indices] = min(length, self.limits.get(indices, length))


def _stored_if_known(value: Result | None) -> Value:
    return Stored.of(value) if isinstance(value, np.ndarray) else value


def _mismatch_among(inputs: list[Value]) -> Mismatch | None:
    """The first sizes that keep these from being broadcast."""
    shapes = [shape_of(value)[::-1] for value in inputs if is_tensor(value)]
    for sizes in itertools.zip_longest(*shapes, fillvalue=1):
        if len(distinct := [size for size in dict.fromkeys(sizes) if size != 1]) > 1:
            return Mismatch(*distinct[:2])
    return None


def _is_supported(node: onnx.NodeProto) -> bool:
    return has_converter(node) or has_definition(node)


def _keeps_values(call: relax.Call) -> bool:
    """Those of any valid index. A cast to bool or to a byte makes valid ones of others."""
    name = getattr(call.op, "name", "")
    return name in _MOVE_VALUES or (name == "relax.astype" and str(call.ty.dtype) in _INDEX_TYPES)
