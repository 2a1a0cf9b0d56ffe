"""The two sides of a product with constant weights, in floats or in bytes.

A layer has one formula and one set of loops for both. They differ in the microkernel, and in what
has to be done around it: bytes have zero points, which padding and the sums must allow for.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from tvm import relax, te
from tvm.relax import op

from ..cpu import microkernels
from ..cpu.microkernels import FLOAT32, PAIRS, Microkernel
from ..graph.choices import Decision, SiteKey
from ..graph.constants import constant
from ..graph.patterns import Graph, array_of, sizes_of, whole_numbers
from ..graph.relax_graph import named
from ..shapes.sizes import lower_bound
from .assembly import padded
from .context import Context
from .rounded_weights import restored, round_weights
from .sliding import Sliding

#: A layer's formula: from a microkernel, the number of columns, the input and the packed weights.
ProductFormula = Callable[[Microkernel, int, te.Tensor, te.Tensor], te.Tensor]

_BYTES = "int8", "uint8"
_LEAST_WAITED_FOR = 1 << 16  # weights
_SIGN_SHIFT = 128  # between signed bytes and unsigned ones


@dataclass
class Operands(ABC):
    graph: Graph
    context: Context
    x: relax.Expr  # the input, less any zero point
    source: relax.Expr  # the constant that has the weights
    weights: np.ndarray  # with the columns of the result last

    @staticmethod
    def of(graph: Graph, call: relax.Call, context: Context) -> "Operands | None":
        """Those of a matmul or a convolution, if a microkernel can take them."""
        x, source = call.args
        if (weights := array_of(source)) is not None and sizes_of(x) and sizes_of(call):
            return Floats(graph, context, x, source, weights)
        weights = array_of(source, "int32")
        if weights is None or not sizes_of(call, "int32") or not _span_a_byte(weights):
            return None
        stored = _stored_bytes(graph, x)
        return stored and Bytes(graph, context, x, source, weights, *stored)

    @property
    def columns(self) -> int:
        return int(self.weights.shape[-1])

    @property
    def suit_vectors(self) -> bool:
        """Whether vectors along the columns are the best that can be had."""
        return True

    @abstractmethod
    def product(self, formula: ProductFormula, name: str, sliding: Sliding | None) -> relax.Expr:
        """The sums, by a kernel of this formula and name. It gets an input that is padded."""


@dataclass
class Floats(Operands):
    @property
    def suit_vectors(self) -> bool:
        """Plans do better than vectors that are less than half full."""
        return 2 * self.columns >= self.context.lanes

    def product(self, formula: ProductFormula, name: str, sliding: Sliding | None) -> relax.Expr:
        return self.call(formula, name, self.padded(sliding) if sliding else self.x, self.weights)

    def padded(self, sliding: Sliding) -> relax.Expr:
        return padded(self.graph, self.x, *sliding.border(), 0.0, self.context.cpu)

    def call(
        self,
        formula: ProductFormula,
        name: str,
        x: relax.Expr,
        weights: np.ndarray,
        planes: int = 0,
    ) -> relax.Expr:
        """For a layer that has arranged both sides itself. `Microkernel.pack` takes `planes`."""
        if self.may_round and not planes:
            kernel = partial(formula, FLOAT32, self.columns)
            flat = partial(weights.reshape, 1, -1, self.columns)
            return self.rounded(kernel, name, x, weights.shape[:-1], flat)
        microkernel, context = self._microkernel(), self.context
        form = f"{microkernel.name} {weights.shape} {weights.strides}"
        pack = partial(microkernel.pack, weights, context.lanes, planes)
        packed = context.packed(self.source, form, pack)
        return self.graph.call_te(
            partial(formula, microkernel, self.columns), x, packed, **named(name)
        )

    @property
    def may_round(self) -> bool:
        """Whether the lowering has a narrower arithmetic, and this layer can take one."""
        if self.context.microkernel is None or self.graph.original in self.context.observed:
            return False
        return bool(np.isfinite(self.weights).all())

    def rounded(
        self,
        formula: Callable[[te.Tensor, te.Tensor], te.Tensor],
        name: str,
        x: relax.Expr,
        extents: Sequence[int],
        weights: Callable[[], np.ndarray],
    ) -> relax.Expr:
        """A call of a float layer's formula, whose sums have loops of these `extents`.

        The `weights` have the axes (plane, term, column).
        """
        context, microkernel = self.context, self.context.microkernel
        assert context.rounding and microkernel
        channels = context.rounding.channels.get(self.source)
        if channels and len(channels.means) != extents[-1]:  # another layer shares the weights
            channels = None
        arrays = cache(lambda: round_weights(weights(), microkernel, context.lanes, channels))
        form = f"{microkernel.name} {name} {extents} {x.ty.shape}"
        constants = [
            context.packed(self.source, f"{form} {n}", lambda n=n: arrays()[n])  # type: ignore[misc]
            for n in range(3 if channels else 2)
        ]

        def kernel(x: te.Tensor, *stored: te.Tensor) -> te.Tensor:
            return formula(x, restored(microkernel, extents, *stored))

        prefix = context.rounding.arithmetic.name.replace(" ", "_")
        return self.graph.call_te(kernel, x, *constants, **named(f"{prefix}_{name}"))

    def _microkernel(self) -> Microkernel:
        """The front end widens all weights, so their values tell which types can hold them."""
        context = self.context
        exact = [x for x in microkernels.for_floats(context.cpu) if x.holds(self.weights)]
        # The rule stores them as the file does. Any other type has to prove faster, unless
        # a single row waits for them.
        exact.sort(key=lambda microkernel: microkernel.right not in context.float_types)
        rows = math.prod(whole_numbers(self.x.ty.shape)[:-1])
        if lower_bound(rows) == 1 and self.weights.size >= _LEAST_WAITED_FOR:  # as in a decoder
            exact.sort(key=lambda microkernel: np.dtype(microkernel.right).itemsize)
        options = {microkernel.name: microkernel for microkernel in exact}
        site = SiteKey.of(Decision.MICROKERNEL, whole_numbers(self.x.ty.shape), self.weights.shape)
        return options[context.choices.choose(site, list(options), self.graph.origin)]


@dataclass
class Bytes(Operands):
    stored: relax.Expr  # the input's bytes
    zero: relax.Expr | None

    def product(self, formula: ProductFormula, name: str, sliding: Sliding | None) -> relax.Expr:
        microkernel = self._microkernel(sliding)
        x, zero = self._for_microkernel(microkernel, sliding)

        def summed(form: str, weights: Callable[[], np.ndarray], columns: int) -> relax.Expr:
            def pack() -> np.ndarray:
                return microkernel.pack(weights(), self.context.lanes)

            packed = self.context.packed(self.source, f"{microkernel.name} {form}", pack)
            kernel = partial(formula, microkernel, columns)
            return self.graph.emit(
                self.graph.call_te(kernel, x, packed, **named(f"integer_{name}"))
            )

        # Weights with a zero point of their own need nine bits, so each column gets an offset.
        flat, limits = self.weights.reshape(-1, self.columns), np.iinfo(microkernel.right)
        offsets = np.maximum(flat.max(axis=0) - limits.max, 0)
        offsets += np.minimum(flat.min(axis=0) - limits.min, 0)
        row_sums = None
        if offsets.any():
            row_sums = summed("ones", lambda: np.ones_like(self.weights[..., :1]), 1)
        sums = summed("weights", lambda: self.weights - offsets, self.columns)
        if row_sums is not None:
            sums = op.add(sums, op.multiply(row_sums, int32(offsets)))
        if zero is None:
            return sums
        if (known := array_of(zero, "int32")) is not None:
            return op.subtract(sums, int32(known.item() * flat.sum(axis=0)))
        return op.subtract(sums, op.multiply(op.reshape(zero, []), int32(flat.sum(axis=0))))

    def _microkernel(self, sliding: Sliding | None) -> Microkernel:
        """Only pairs have room for inputs less their zero point, which the others leave in."""
        if self.zero is not None:
            pixels = whole_numbers(self.x.ty.shape)[1:-1]
            is_padded = sliding is not None and (any(sliding.corner) or sliding.reach() != pixels)
            is_shared = math.prod(whole_numbers(self.zero.ty.shape)) == 1
            if not is_shared or (is_padded and array_of(self.zero, "int32") is None):
                return PAIRS
        return microkernels.for_bytes(self.context.cpu)

    def _for_microkernel(
        self, microkernel: Microkernel, sliding: Sliding | None
    ) -> tuple[relax.Expr, relax.Expr | None]:
        """The input, padded and of the right type, and the zero point that is still in it."""
        graph, shape = self.graph, whole_numbers(self.x.ty.shape)
        if microkernel.left in _BYTES:
            value, zero, fill = self._shifted_to(microkernel.left)
        else:
            value, zero, fill = graph.emit(op.astype(self.x, microkernel.left)), None, 0
        start, least = sliding.border() if sliding else ([0] * len(shape), list(shape))
        least[-1] = shape[-1] + -shape[-1] % microkernel.group
        return padded(graph, value, start, least, fill, self.context.cpu), zero

    def _shifted_to(self, dtype: str) -> tuple[relax.Expr, relax.Expr, int]:
        """The bytes with this sign, their zero point, and that as a number if it is constant."""
        value, zero, shift = self.stored, int32(0) if self.zero is None else self.zero, 0
        if str(value.ty.dtype) != dtype:
            shift = _SIGN_SHIFT if dtype == "uint8" else -_SIGN_SHIFT
            moved = op.add(op.astype(value, "int32"), int32(shift))
            value = self.graph.emit(op.astype(moved, dtype))
        if (known := array_of(zero, "int32")) is None:
            return value, self.graph.builder.normalize(op.add(zero, int32(shift))), 0
        return value, int32(known.item() + shift), known.item() + shift


def int32(values: np.ndarray | int) -> relax.Expr:
    return constant(np.asarray(values, "int32"))


def _span_a_byte(weights: np.ndarray) -> bool:
    """Whether each column is one of bytes, less a zero point."""
    spans, most = np.ptp(weights.reshape(-1, weights.shape[-1]), axis=0), np.iinfo("uint8").max
    return bool(spans.max() <= most and abs(weights).max() <= most)


def _stored_bytes(graph: Graph, centred: relax.Expr) -> tuple[relax.Expr, relax.Expr | None] | None:
    """The bytes and the zero point, if a value is the one widened and less the other."""
    moved = graph.producer(centred, "permute_dims", readers=np.inf)
    value = moved.args[0] if moved else centred
    less = graph.producer(value, "subtract", readers=np.inf)
    widened = graph.producer(less.args[0] if less else value, "astype", readers=np.inf)
    if not widened or sizes_of(widened, "int32") != sizes_of(value, "int32"):
        return None
    stored, zero = widened.args[0], less.args[1] if less else None
    dtype = str(stored.ty.dtype)
    if dtype not in _BYTES or not (zero is None or _is_of_type(graph, zero, dtype)):
        return None
    if moved:
        stored = graph.emit(relax.Call(moved.op, [stored], moved.attrs))
    return stored, zero


def _is_of_type(graph: Graph, zero: relax.Expr, dtype: str) -> bool:
    """Whether a widened zero point is sure to fit this type."""
    if (known := array_of(zero, "int32")) is not None:
        return bool(np.iinfo(dtype).min <= known.min() and known.max() <= np.iinfo(dtype).max)
    source = graph.producer(zero, "astype", readers=np.inf)
    return source is not None and str(source.args[0].ty.dtype) == dtype
