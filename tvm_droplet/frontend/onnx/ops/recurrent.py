"""RNN, GRU and LSTM. The inputs of all steps go through one matmul, before the first step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm import relax
from tvm.relax import op

from .lengths import checked
from .node import Node, constant, constant_like, converts, shape_of, sliced
from .outlining import Values
from .quantised import dynamically_quantised
from .repetition import repeat, row

_Activation = Callable[[relax.Expr], relax.Expr]
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
#: Multiplies rows by one of a layer's matrices of weights.
_Product = Callable[[relax.Expr, relax.Expr], relax.Expr]
_TAKE_BETA = ("Affine", "HardSigmoid", "ScaledTanh")
_TAKE_ALPHA = (*_TAKE_BETA, "Elu", "LeakyRelu", "ThresholdedRelu")


@dataclass(frozen=True)
class _Cell:
    """One step in one direction. Its methods give the next states, the hidden one first."""

    node: Node
    activations: list[_Activation]
    product: _Product
    weights: Values  # for the hidden state
    extra: relax.Expr | None  # an LSTM's peepholes, or the bias of a GRU that its reset gate scales

    def rnn(self, x: relax.Expr, h: relax.Expr) -> Values:
        return [self._gate(0, op.add(x, self.product(h, self.weights[0])))]

    def gru(self, x: relax.Expr, h: relax.Expr) -> Values:
        size = shape_of(h)[1]
        gates = op.add(sliced(x, 1, 0, 2 * size), self.product(h, self.weights[0]))
        update, reset = self._parts(self._gate(0, gates), 2)
        if self.node.attributes.get("linear_before_reset"):
            kept = self.product(h, self.weights[1])
            kept = op.multiply(reset, kept if self.extra is None else op.add(kept, self.extra))
        else:
            kept = self.product(op.multiply(reset, h), self.weights[1])
        new = self._gate(1, op.add(sliced(x, 1, 2 * size, 3 * size), kept))
        rest = op.subtract(constant_like(h, 1), update)
        return [op.add(op.multiply(rest, new), op.multiply(update, h))]

    def lstm(self, x: relax.Expr, h: relax.Expr, c: relax.Expr) -> Values:
        *sums, new = self._parts(op.add(self.product(h, self.weights[0]), x), 4)

        def gate(number: int, cell: relax.Expr) -> relax.Expr:
            if self.extra is None:
                return self._gate(0, sums[number])
            peephole = self._parts(self.extra, 3)[number]
            return self._gate(0, op.add(sums[number], op.multiply(peephole, cell)))

        taken, is_coupled = gate(0, c), self.node.attributes.get("input_forget")
        kept = op.subtract(constant_like(c, 1), taken) if is_coupled else gate(2, c)
        c = self.node.emit(op.add(op.multiply(kept, c), op.multiply(taken, self._gate(1, new))))
        return [op.multiply(gate(1, c), self.activations[2](c)), c]

    def _gate(self, activation: int, x: relax.Expr) -> relax.Expr:
        if (limit := self.node.attributes.get("clip")) is not None:
            x = op.clip(x, -limit, limit)
        return self.activations[activation](self.node.emit(x))

    def _parts(self, x: relax.Expr, count: int) -> Values:
        x = self.node.emit(x)
        size, axis = shape_of(x)[-1] // count, x.ty.ndim - 1
        return [sliced(x, axis, i * size, (i + 1) * size) for i in range(count)]


@converts("DynamicQuantizeLSTM")
def _quantised_lstm(node: Node) -> relax.Expr:
    """Its weights are bytes, with the gates last. Each product quantises its rows first."""
    x, w, r, *others = node.padded_inputs(12)
    w, r = (node.apply("Transpose", weights, perm=[0, 2, 1]) for weights in (w, r))
    return _layer(replace(node, operator="LSTM", operands=[x, w, r, *others[:5]]), others[5:])


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: Node) -> relax.Expr:
    return _layer(node, scales=())


def _layer(node: Node, scales: Sequence[relax.Expr]) -> relax.Expr:
    """The `scales` of quantised weights are followed by their zero points, for each matrix."""
    node.require_defaults(layout=0)  # ONNX Runtime has no other, and so nothing could be checked
    direction = node.attributes.get("direction", b"forward")
    backward = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}[direction]
    each, activations = len(_DEFAULT_ACTIVATIONS[node.operator]), _activations(node)
    if (lengths := node.optional(4)) is not None:
        lengths = checked(node, "sequence_lens", lengths, shape_of(node.inputs[0])[0])
    sides = [
        _one_direction(node, lengths, side, is_backward, activations[side * each :][:each], scales)
        for side, is_backward in enumerate(backward)
    ]
    outputs, *states = zip(*sides, strict=True)
    return relax.Tuple([_stacked(outputs, 1), *(_stacked(state, 0) for state in states)])


def _one_direction(
    node: Node,
    lengths: relax.Expr | None,
    side: int,
    is_backward: bool,
    activations: list[_Activation],
    scales: Sequence[relax.Expr],
) -> Values:
    """The hidden state of every step, and the last states."""
    x, w, r, bias, _, h, c, peepholes = node.padded_inputs(8)
    w, r, bias, h, c, peepholes = (
        value if value is None else node.apply("Gather", value, constant(side, "int64"))
        for value in (w, r, bias, h, c, peepholes)
    )
    scales = [node.apply("Gather", value, constant(side, "int64")) for value in scales]
    project, product = (_product(node, *scales[at : at + 2]) for at in (0, 2))
    steps, batch = shape_of(x)[:2]
    gate_rows, size = map(int, shape_of(r))
    zero = constant_like(x, 0)
    zeros = op.broadcast_to(zero, [batch, size])
    states = [zeros if s is None else s for s in ((h, c) if node.operator == "LSTM" else (h,))]
    bias, extra = (None, None) if bias is None else _biases(node, bias, size)
    blocks = [(0, 2 * size), (2 * size, 3 * size)] if node.operator == "GRU" else [(0, gate_rows)]
    weights = [node.apply("Transpose", _rows(node, r, *block)) for block in blocks]

    def in_order(sequence: relax.Expr) -> relax.Expr:
        return node.emit(op.flip(sequence, 0) if is_backward else sequence)

    projected = project(x, node.apply("Transpose", w))
    projected = in_order(projected if bias is None else op.add(projected, bias))
    is_inside = None
    if lengths is not None:
        times = node.reshape(node.steps(steps), [-1, 1, 1])
        is_inside = in_order(op.less(times, node.reshape(lengths, [-1, 1])))

    def step(number: relax.Expr, before: Values, given: list) -> tuple[Values, Values]:
        inputs, mask, extra, *weights = given
        advance = getattr(_Cell(node, activations, product, weights, extra), node.operator.lower())
        after = list(map(node.emit, advance(node.emit(row(inputs, number)), *before)))
        if mask is None:
            return after, after[:1]
        goes_on = node.emit(row(mask, number))
        held = [op.where(goes_on, new, old) for new, old in zip(after, before, strict=True)]
        return held, [op.where(goes_on, after[0], zero)]

    given = [projected, is_inside, extra if peepholes is None else peepholes, *weights]
    states, (outputs,) = repeat(node, steps, step, states, given)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence leaves zeros
        has_steps = op.greater(node.reshape(lengths, [-1, 1]), constant_like(lengths, 0))
        states = [op.where(has_steps, state, zero) for state in states]
    return [in_order(outputs), *states]


def _product(node: Node, *scale_and_zero: relax.Expr) -> _Product:
    def quantised(rows: relax.Expr, weights: relax.Expr) -> relax.Expr:
        scale, zero = scale_and_zero
        steps, own_scale, own_zero = dynamically_quantised(node, rows)
        operands = steps, weights, own_scale, scale, own_zero, zero
        return node.apply("MatMulIntegerToFloat", *operands)

    return quantised if scale_and_zero else op.matmul


def _biases(node: Node, both: relax.Expr, size: int) -> tuple[relax.Expr, relax.Expr | None]:
    """What can be added before the first step, and what cannot."""
    half = int(shape_of(both)[0]) // 2
    of_input, of_state, late = _rows(node, both, 0, half), _rows(node, both, half, 2 * half), None
    if node.attributes.get("linear_before_reset"):
        late = _rows(node, of_state, 2 * size, half)
        of_state = node.apply("Mul", of_state, constant_like(both, np.arange(half) < 2 * size))
    return node.apply("Add", of_input, of_state), late


def _rows(node: Node, x: relax.Expr, start: int, stop: int) -> relax.Expr:
    return node.apply("Gather", x, constant(np.arange(start, stop), "int64"))


def _activations(node: Node) -> list[_Activation]:
    """Of both directions. Each takes the next alpha and beta only if it needs them."""
    given = [name.decode() for name in node.attributes.get("activations", ())]
    spelling = {name.lower(): name for name in (*_TAKE_ALPHA, "Relu", "Sigmoid", "Tanh")}
    alphas, betas = (iter(node.attributes.get(f"activation_{n}", ())) for n in ("alpha", "beta"))
    activations: list[_Activation] = []
    for text in given or _DEFAULT_ACTIVATIONS[node.operator] * 2:
        name = spelling.get(text.lower(), text)
        alpha = next(alphas, None) if name in _TAKE_ALPHA else None
        beta = next(betas, None) if name in _TAKE_BETA else None
        activations.append(partial(_activated, node, name, alpha, beta))
    return activations


def _activated(
    node: Node, name: str, alpha: float | None, beta: float | None, x: relax.Expr
) -> relax.Expr:
    if name == "Affine":
        return op.add(op.multiply(x, constant_like(x, alpha)), constant_like(x, beta))
    if name == "ScaledTanh":
        return op.multiply(op.tanh(op.multiply(x, constant_like(x, beta))), constant_like(x, alpha))
    return node.apply(name, x, alpha=alpha, beta=beta)


def _stacked(parts: tuple, axis: int) -> relax.Expr:
    expanded = [op.expand_dims(part, axis) for part in parts]
    return expanded[0] if len(parts) == 1 else op.concat(expanded, axis)
