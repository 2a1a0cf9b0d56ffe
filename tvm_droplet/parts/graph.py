"""A model's nodes as numbers, and any set of them as a model of its own."""

import graphlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..errors import InputError
from ..frontend.onnx.cutting import with_graph
from ..frontend.onnx.graphs import read_by, with_inner_nodes
from ..frontend.onnx.operators import LAYERS, RANDOM

_READ_SHAPES = "Shape", "Size"
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4
_NAMED_OPERATORS = 4


class Piece(NamedTuple):
    own: frozenset[int]
    #: With those that only compute constants or sizes, of which each piece has its own copy.
    nodes: frozenset[int]
    inputs: list[str]
    outputs: list[str]


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        """It gives the model's nodes names that tell them apart."""
        self.model, graph = model, model.graph
        self.nodes = _in_order(graph.node)
        self._reads = [read_by(node) for node in self.nodes]
        self.makers = {x: at for at, node in enumerate(self.nodes) for x in node.output if x}
        self._weights = {x.name for x in graph.initializer}
        self._weights.update(x.values.name for x in graph.sparse_initializer)
        self.inputs = {x.name: x for x in graph.input if x.name not in self._weights}
        self.outputs = [x.name for x in graph.output]
        self._operators = [{x.op_type for x in with_inner_nodes(node)} for node in self.nodes]
        self.layers = self.with_operators(LAYERS)
        #: The nodes that must be left to ONNX Runtime, and why.
        self.foreign: dict[int, str] = {}
        names = Counter(node.name for node in self.nodes)
        for at, node in enumerate(self.nodes):
            if not node.name or names[node.name] > 1:
                node.name = f"{node.name or node.op_type}#{at}"

    def with_operators(self, operators: Collection[str]) -> set[int]:
        return {at for at, own in enumerate(self._operators) if not own.isdisjoint(operators)}

    def names_at(self, node: int) -> list[str]:
        return [*self._reads[node], *self.nodes[node].output]

    def random_nodes(self) -> set[int]:
        """A Dropout is one only in training, for which it has a third input."""
        dropouts = {at for at in self.with_operators(["Dropout"]) if len(self.nodes[at].input) > 2}
        return self.with_operators(RANDOM - {"Dropout"}) | dropouts

    def working_nodes(self) -> set[int]:
        """Those that the outputs need, but for those that only compute constants or sizes."""
        return self.before(self._makers_of(self.outputs)) - self._copied()

    def before(self, nodes: Iterable[int], within: Collection[int] | None = None) -> set[int]:
        """These, and all that they depend on by way of the nodes `within`."""
        found = set(nodes)
        for at in reversed(range(len(self.nodes))):
            if at in found:
                makers = self._makers_of(self._reads[at])
                found.update(x for x in makers if within is None or x in within)
        return found

    def after(self, nodes: Iterable[int]) -> set[int]:
        """These, and all that depend on them."""
        found = set(nodes)
        for at, reads in enumerate(self._reads):
            if not found.isdisjoint(self._makers_of(reads)):
                found.add(at)
        return found

    def weighted_layers(self) -> set[int]:
        constants = self._weights | {x for at in self._copied() for x in self.nodes[at].output}
        return {at for at in self.layers if not constants.isdisjoint(self._reads[at])}

    def piece(self, own: Collection[int], later: Collection[int]) -> Piece:
        """Its outputs are what the model's outputs or the `later` nodes need of it."""
        copied = self._copied()
        nodes = self.before(own, within=copied)
        needed = [x for at in sorted(self.before(later, within=copied)) for x in self._reads[at]]
        outputs = [x for x in [*self.outputs, *needed] if self.makers.get(x) in own]
        if not later:  # a weight can be an output too
            outputs += [x for x in self.outputs if x in self._weights]
        return Piece(frozenset(own), frozenset(nodes), self._read(nodes), _once_each(outputs))

    def joined(self, pieces: Sequence[Piece], needed: Collection[str]) -> Piece:
        """Neighbours as one, with those of their outputs that are still `needed` after them."""
        own = frozenset(at for piece in pieces for at in piece.own)
        nodes = frozenset(at for piece in pieces for at in piece.nodes)
        outputs = [x for piece in pieces for x in piece.outputs if x in needed]
        return Piece(own, nodes, self._read(nodes), _once_each(outputs))

    def model_of(
        self,
        piece: Piece,
        values: Mapping[str, Any],
        shapes: Mapping[str, Sequence[int | str]] | None = None,
    ) -> onnx.ModelProto:
        """`values` show the inputs' types. Without `shapes`, it takes whatever the model does."""
        graph = self.model.graph
        read = {x for at in piece.nodes for x in self._reads[at]}.union(piece.outputs)
        inputs = [
            self.inputs[x]
            if x in self.inputs and shapes is None
            else _value_info(x, values[x], shapes[x] if shapes else None)
            for x in piece.inputs
        ]
        part = helper.make_graph(
            [self.nodes[at] for at in sorted(piece.nodes)],
            "part",
            inputs,
            list(map(helper.make_empty_tensor_value_info, piece.outputs)),
            [x for x in graph.initializer if x.name in read],
            sparse_initializer=[x for x in graph.sparse_initializer if x.values.name in read],
        )
        model = with_graph(self.model, part)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_CONSTANT_WEIGHTS)
        return model

    def operators_of(self, nodes: Collection[int]) -> str:
        """As text: the foreign ones and the layers first, and then the commonest."""
        counts = Counter(self.nodes[at].op_type for at in nodes)
        foreign = {self.nodes[at].op_type for at in nodes if at in self.foreign}
        ranked = sorted(counts, key=lambda x: (x not in foreign, x not in LAYERS, -counts[x], x))
        text = ", ".join(f"{counts[x]} {x}" for x in ranked[:_NAMED_OPERATORS])
        return text + ", ..." * (len(ranked) > _NAMED_OPERATORS)

    def _copied(self) -> set[int]:
        """A size that crossed a cut would be data on the other side, where no shape follows it."""
        fixed, copied = set(self._weights), set()
        excluded = {*self.foreign, *self.random_nodes(), *self._makers_of(self.outputs)}
        for at, node in enumerate(self.nodes):
            is_free = node.op_type in _READ_SHAPES or fixed.issuperset(self._reads[at])
            if is_free and at not in excluded:
                copied.add(at)
                fixed.update(node.output)
        return copied

    def _makers_of(self, names: Iterable[str]) -> Iterator[int]:
        return (self.makers[x] for x in names if x in self.makers)

    def _read(self, nodes: Collection[int]) -> list[str]:
        read = (x for at in sorted(nodes) for x in self._reads[at] if x not in self._weights)
        return _once_each(x for x in read if self.makers.get(x) not in nodes)


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _value_info(name: str, value: Any, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    def element_of(array: np.ndarray) -> int:
        is_text = array.dtype.kind in "OSU"
        return TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(array.dtype)

    if isinstance(value, np.ndarray):
        return helper.make_tensor_value_info(name, element_of(value), shape or [None] * value.ndim)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_tensor_sequence_value_info(name, element_of(value[0]), None)
    raise InputError(f"it cannot be cut at {name!r}, which is no tensor")


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """ONNX Runtime takes files in which a node stands before one that it depends on."""
    makers = {x: at for at, node in enumerate(nodes) for x in node.output if x}
    needs = {at: [makers[x] for x in read_by(node) if x in makers] for at, node in enumerate(nodes)}
    if all(other < at for at, others in needs.items() for other in others):
        return list(nodes)
    return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()]


def _once_each(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
