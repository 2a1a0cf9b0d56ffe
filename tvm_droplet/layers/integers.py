"""Convolutions and matmuls of bytes, and matmuls whose weights alone are quantised."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from ..cpu.dots import PAIRS, Dot
from ..cpu.packing import in_strips
from ..graph.algebra import has_channels_last
from ..graph.choices import Choices, Decision, SiteKey
from ..graph.constants import constant
from ..graph.patterns import Graph, array_of, sizes_of, whole_numbers
from ..graph.relax_graph import named, operator_of
from ..loops.formulas import role
from ..shapes.sizes import usual
from . import transforms
from .assembly import padded
from .kernels import WIDEST_WINDOW, Sliding, depthwise

_EXACT_TERMS = 2**24 // 255**2  # so many products of bytes add up exactly in float32
_WORD = 32  # bits
_SIDE = 2  # larger tiles of Winograd's would not fit in 16 bits
_FEWEST_SQUARES = _FEWEST_CHANNELS = 32  # below, its weights or transforms cost what it saves

Pack = Callable[[Any, str, Callable[[], np.ndarray]], relax.Expr]


class _Bytes(NamedTuple):
    """Activations, as they are stored and less their zero point."""

    stored: relax.Expr
    zero: Any  # an expression, or `None`
    centred: relax.Expr


@dataclass
class IntegerLayers:
    lanes: int
    dot: Dot
    packed: Pack
    choices: Choices
    spare_bytes: float = 0  # by which transformed weights may still grow

    def product(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        is_conv = operator_of(call) == "nn.conv2d" and has_channels_last(call)
        if not (is_conv or operator_of(call) == "matmul") or not (shape := sizes_of(call, "int32")):
            return None
        x, weights = _bytes_in(graph, call.args[0]), array_of(call.args[1], "int32")
        if x is None or weights is None or weights.ndim != 2 + 2 * is_conv:
            return None
        if (np.ptp(weights.reshape(-1, shape[-1]), axis=0) > 255).any() or abs(weights).max() > 255:
            return None
        sliding, corner = None, [0, 0]
        if is_conv:
            steps = whole_numbers(call.attrs.strides), whole_numbers(call.attrs.dilation)
            sliding = Sliding(shape, weights.shape[:2], *steps)
            corner = whole_numbers(call.attrs.padding)[:2]
            if call.attrs.groups > 1:
                return self._depthwise(graph, call, x, sliding, corner)
            if (sums := self._winograd(graph, call.args[1], x, sliding, corner)) is not None:
                return sums
            if sliding.reach() == shape[1:3] == whole_numbers(x.centred.ty.shape)[1:3]:
                sliding, weights = None, weights[0, 0]
        return self._dense(graph, call.args[1], x, weights, sliding, corner)

    def _dense(
        self, graph: Graph, key: Any, x: _Bytes, weights: Any, sliding: Any, corner: list[int]
    ) -> relax.Expr:
        operand, dot, zero = self._operand(graph, x, sliding, corner)
        spare = [(0, 0)] * (weights.ndim - 2) + [(0, -weights.shape[-2] % dot.group), (0, 0)]
        columns, flat = weights.shape[-1], weights.reshape(-1, weights.shape[-1])
        # Weights with a zero point of their own need nine bits, so each column gets an offset.
        offsets = np.maximum(flat.max(axis=0) - 127, 0) + np.minimum(flat.min(axis=0) + 128, 0)

        def summed(form: str, array: Callable[[], np.ndarray], count: int) -> relax.Expr:
            def pack() -> np.ndarray:
                return _in_groups(np.pad(array().astype("int8"), spare), self.lanes, dot.group)

            kernel = partial(_product, sliding, count, dot.group)
            name = named("integer_conv2d" if weights.ndim == 4 else "integer_matmul")
            return graph.emit(graph.call_te(kernel, operand, self.packed(key, form, pack), **name))

        row_sums = None
        if offsets.any():
            row_sums = summed(f"ones {dot}", lambda: np.ones_like(weights[..., :1]), 1)
        sums = summed(str(dot), lambda: weights - offsets, columns)
        if row_sums is not None:
            sums = op.add(sums, op.multiply(row_sums, _whole(offsets)))
        if zero is None:
            return sums
        if (known := array_of(zero, "int32")) is not None:
            return op.subtract(sums, _whole(known.item() * flat.sum(axis=0)))
        return op.subtract(sums, op.multiply(op.reshape(zero, []), _whole(flat.sum(axis=0))))

    def _winograd(
        self, graph: Graph, key: Any, x: _Bytes, sliding: Sliding, corner: list[int]
    ) -> relax.Expr | None:
        """Exact too: its only fractions are the weights' quarters. It suits 16-bit products."""
        weights, grid = np.from_dlpack(key.value), transforms.squares(sliding.shape, _SIDE)
        if self.dot != PAIRS or not transforms.suits_winograd(sliding, weights, self.lanes):
            return None
        if usual(math.prod(grid)) < _FEWEST_SQUARES or min(weights.shape[2:]) < _FEWEST_CHANNELS:
            return None
        planes = (4 * transforms.winograd_planes(weights.astype("float32"), _SIDE)).astype("int16")
        growth, largest_sum = planes.nbytes - weights.size, 4 * 255 * abs(planes).sum(axis=(0, 1))
        if growth > self.spare_bytes or largest_sum.max() >= 2**31:
            return None
        self.spare_bytes -= growth
        site = SiteKey.of(Decision.ALGORITHM, weights.shape, sliding.shape)
        options = ["Winograd 2x2", "direct"]
        if self.choices.choose(site, options, graph.origin) != options[0]:
            return None
        image = graph.emit(op.astype(x.centred, PAIRS.left))
        reach = [0, *transforms.winograd_reach(sliding.shape, _SIDE), 0]
        sums = graph.call_te(
            partial(transforms.winograd_convolution, sliding.shape, _SIDE),
            padded(graph, image, [0, *corner, 0], reach, 0, self.lanes),
            self.packed(key, options[0], partial(_in_groups, planes, self.lanes, PAIRS.group, 1)),
            **named("integer_winograd"),
        )
        return op.right_shift(sums, _whole(2))

    def _operand(
        self, graph: Graph, x: _Bytes, sliding: Sliding | None, corner: list[int]
    ) -> tuple[relax.Expr, Dot, Any]:
        """Padded and of the instruction's type, with the zero point that is still in it."""
        shape, dot = whole_numbers(x.centred.ty.shape), self.dot
        zero = _whole(0) if x.zero is None else x.zero
        known = array_of(zero, "int32")
        is_padded = sliding is not None and (any(corner) or sliding.reach() != shape[1:3])
        if math.prod(whole_numbers(zero.ty.shape)) != 1 or (is_padded and known is None):
            dot = PAIRS
        if dot == PAIRS:
            value, zero, fill = graph.emit(op.astype(x.centred, dot.left)), None, 0
        else:
            value, shift = x.stored, 0
            if str(value.ty.dtype) != dot.left:
                shift = 128 if dot.left == "uint8" else -128
                moved = op.add(op.astype(value, "int32"), _whole(shift))
                value = graph.emit(op.astype(moved, dot.left))
            fill = 0 if known is None else known.item() + shift
            zero = op.add(zero, _whole(shift)) if known is None else _whole(fill)
        start, least = [0] * len(shape), [*shape[:-1], shape[-1] + -shape[-1] % dot.group]
        if sliding:
            start[1:3], least[1:3] = corner, sliding.reach()
        zero = zero if zero is None else graph.builder.normalize(zero)
        return padded(graph, value, start, least, fill, self.lanes), dot, zero

    def _depthwise(
        self, graph: Graph, call: relax.Call, x: _Bytes, sliding: Sliding, corner: list[int]
    ) -> relax.Expr | None:
        """No instruction adds neighbouring pixels, so its sums are floats, which stay whole."""
        key, shape = call.args[1], whole_numbers(x.centred.ty.shape)
        is_small = math.prod(sliding.window) <= _EXACT_TERMS and sliding.window[1] <= WIDEST_WINDOW
        if not (is_small and call.attrs.groups == shape[-1] == sliding.shape[-1]):
            return None
        weights = np.from_dlpack(key.value)[:, :, 0]
        known = np.int32(0) if x.zero is None else array_of(x.zero, "int32")
        value, fill = x.stored, 0 if known is None else known.flat[0].item()
        if known is None or known.size > 1:
            value, fill = graph.emit(op.astype(x.centred, "int16")), 0
        value = padded(graph, value, [0, *corner, 0], [0, *sliding.reach(), 0], fill, self.lanes)
        packed = self.packed(key, "depthwise", lambda: weights.astype("float32"))
        sums = graph.call_te(
            partial(depthwise, sliding), value, packed, **named("integer_depthwise")
        )
        if fill:
            sums = op.subtract(sums, constant((fill * weights.sum(axis=(0, 1))).astype("float32")))
        return op.astype(sums, "int32")

    def blocked(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        """Weights as the front end has them: (steps - zeros) * scales, in blocks along the sum."""
        if operator_of(call) != "matmul" or not (sizes_of(call) and sizes_of(call.args[0])):
            return None
        flat = graph.producer(call.args[1], "reshape", readers=np.inf)
        scaled = flat and graph.producer(flat.args[0], "multiply")
        centred = scaled and graph.producer(scaled.args[0], "subtract")
        widened = centred and graph.producer(centred.args[0], "astype")
        if not (flat and scaled and centred and widened) or flat.ty.ndim != 2:
            return None
        key, scales, zeros = widened.args[0], array_of(scaled.args[1]), array_of(centred.args[1])
        steps = array_of(key, "uint8")
        if steps is None or scales is None or zeros is None or steps.ndim != 3:
            return None
        blocks, size, columns = steps.shape
        bits = 4 if steps.max() < 16 else 8
        is_by_block = scales.shape == zeros.shape == (blocks, 1, columns)
        if not is_by_block or size % (_WORD // bits) or int(flat.ty.shape[1]) != columns:
            return None
        # Mostly one zero point serves all, or each is a whole number.
        is_shared, are_bytes = (
            (zeros == zeros.flat[0]).all(),
            (zeros == zeros.astype("uint8")).all(),
        )
        tables = {"words": partial(_in_words, steps, bits), "scales": lambda: scales[:, 0]}
        if not is_shared:
            tables["zeros"] = lambda: zeros[:, 0].astype("uint8" if are_bytes else "float32")
        operands = [
            self.packed(key, form, lambda make=make: in_strips(make(), self.lanes))  # type: ignore[misc]
            for form, make in tables.items()
        ]
        kernel = partial(_unpacking, columns, bits, float(zeros.flat[0]))
        return graph.call_te(kernel, call.args[0], *operands, **named("unpacking_matmul"))


def _whole(values: Any) -> relax.Expr:
    return constant(np.asarray(values, "int32"))


def _bytes_in(graph: Graph, centred: relax.Expr) -> _Bytes | None:
    moved = graph.producer(centred, "permute_dims", readers=np.inf)
    value = moved.args[0] if moved else centred
    less = graph.producer(value, "subtract", readers=np.inf)
    widened = graph.producer(less.args[0] if less else value, "astype", readers=np.inf)
    if not widened or sizes_of(widened, "int32") != sizes_of(value, "int32"):
        return None
    stored, zero = widened.args[0], less.args[1] if less else None
    kinds = [str(stored.ty.dtype)]
    if (known := None if zero is None else array_of(zero, "int32")) is not None:
        limits = np.iinfo(kinds[0]) if "int" in kinds[0] else None
        if limits is None or known.min() < limits.min or known.max() > limits.max:
            return None
    elif zero is not None:
        source = graph.producer(zero, "astype", readers=np.inf)
        kinds.append(str(source.args[0].ty.dtype) if source else "")
    if set(kinds) not in ({"int8"}, {"uint8"}):
        return None
    if moved:
        stored = graph.emit(relax.Call(moved.op, [stored], moved.attrs))
    return _Bytes(stored, zero, centred)


def _in_groups(weights: np.ndarray, lanes: int, group: int, planes: int = 0) -> np.ndarray:
    """Each vector has, for each of its lanes, a group of neighbouring steps of the sum."""
    strips = in_strips(weights, lanes, planes=planes)
    grouped = strips.reshape(*strips.shape[:-2], -1, group, lanes).swapaxes(-1, -2)
    return grouped.reshape(*grouped.shape[:-2], -1)


def _product(
    sliding: Sliding | None, columns: int, group: int, x: te.Tensor, strips: te.Tensor
) -> te.Tensor:
    window, k = sliding.axes() if sliding else [], te.reduce_axis((0, x.shape[-1]), "k")
    lanes = int(strips.shape[-1]) // group

    def element(*i: Any) -> Any:
        pixel = [i[0], *sliding.pixel(i[1:3], window)] if sliding else i[:-1]
        weight = strips(i[-1] // lanes, *window, k // group, i[-1] % lanes * group + k % group)
        return te.sum(x(*pixel, k).astype("int32") * weight.astype("int32"), [*window, k])

    rows: Sequence[Any] = sliding.shape[:-1] if sliding else x.shape[:-1]
    return te.compute([*rows, columns], element, **role("product"))


def _in_words(steps: np.ndarray, bits: int) -> np.ndarray:
    blocks, _, columns = steps.shape
    parts = steps.reshape(blocks, -1, _WORD // bits, columns)
    words = np.zeros(parts[:, :, 0].shape, "uint32")
    for place in range(_WORD // bits):
        words |= parts[:, :, place].astype("uint32") << (bits * place)
    return words.view("int32")


def _unpacking(
    columns: int,
    bits: int,
    zero: float,
    x: te.Tensor,
    words: te.Tensor,
    scales: te.Tensor,
    *zeros: te.Tensor,
) -> te.Tensor:
    strips, blocks, count, lanes = whole_numbers(words.shape)
    places = _WORD // bits

    def weight(strip: Any, block: Any, word: Any, place: Any, lane: Any) -> Any:
        step = (words(strip, block, word, lane) >> (bits * place).astype("int32")) & (2**bits - 1)
        own = zeros[0](strip, block, lane).astype("float32") if zeros else tvm.tirx.const(zero)
        scale = scales(strip, block, lane)
        return step.astype("float32") * scale + own * (0.0 - scale)

    weights = te.compute((strips, blocks, count, places, lanes), weight, name="unpacked")
    steps = [
        te.reduce_axis((0, n), name) for n, name in zip((blocks, count, places), "bwp", strict=True)
    ]
    k = (steps[0] * count + steps[1]) * places + steps[2]

    def element(*i: Any) -> Any:
        return te.sum(x(*i[:-1], k) * weights(i[-1] // lanes, *steps, i[-1] % lanes), steps)

    return te.compute([*x.shape[:-1], columns], element, **role("product"))
