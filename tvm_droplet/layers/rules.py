"""Give each layer that a template suits its kernel, and pack its weights."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..cpu.dots import Dot
from ..cpu.packing import in_strips
from ..graph.algebra import axes_of, cancel_casts, has_channels_last, is_pointwise, pass_scales
from ..graph.choices import Choices, Decision, SiteKey
from ..graph.constants import constant
from ..graph.observed import observed_calls
from ..graph.patterns import Graph, array_of, rewritten, sizes_of, whole_numbers
from ..graph.relax_graph import calls_of, constant_bytes, named, operator_of
from ..graph.tied_weights import lookup_shapes
from ..shapes.sizes import Extent, value_at, varies
from . import kernels, transforms
from .assembly import Assembly, Part, padded
from .integers import IntegerLayers
from .kernels import WIDEST_WINDOW, Sliding
from .templates.winograd_matrices import WINDOW

DIRECT = "direct"
_WINOGRAD = {"Winograd 2x2": 2, "Winograd 4x4": 4}  # larger squares lose too many digits
# In multiply-adds: fetching a weight that is in no cache, and transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 16, 20
_LEAST_GAIN = 1.2  # the estimate is rough, and the transformed weights take more room
_HOPELESS = 1.6  # times the estimate of the best, from which on an algorithm is not even timed
_MOST_WEIGHT_BYTES = 1 << 30
_MOST_INTEGER_GROWTH = 0.25  # people also quantise for the size
_MOST_PLANES = 4  # an image with so few channels is read as the user has laid it out

#: Packed weights, by the constant that they come from and by their form.
Packings = dict[tuple[Any, str], relax.Expr]


class Layers:
    def __init__(
        self,
        lanes: int,
        dot: Dot,
        choices: Choices,
        earlier: Packings,
        *,
        may_transform: bool,
        points: Sequence[Mapping[str, int]],
    ) -> None:
        self._lanes, self._choices, self._may_transform = lanes, choices, may_transform
        self._earlier, self.packings = earlier, Packings()
        self._points = points  # the variables' values at each size that is tuned
        self._integers = IntegerLayers(lanes, dot, self._packed, choices)
        self._spare_bytes, self._tables = 0, set[tuple[int, ...]]()
        self._observed: set[relax.Call] = set()

    def apply(self, mod: tvm.IRModule) -> tvm.IRModule:
        self._spare_bytes = _MOST_WEIGHT_BYTES - constant_bytes(mod)
        # Quantised weights are int32 here, and a byte each in the file.
        self._integers.spare_bytes = _MOST_INTEGER_GROWTH * constant_bytes(mod) / 4
        self._tables = lookup_shapes(mod)
        self._observed = observed_calls(mod) if self._may_transform else set()
        rules = self._matmul, self._convolution, self._pooling, self._concatenation
        mod = rewritten(mod, *rules, self._integers.product, self._integers.blocked)
        return rewritten(mod, cancel_casts, pass_scales) if calls_of(mod, "astype") else mod

    def _matmul(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        if operator_of(call) != "matmul" or not (sizes_of(call) and sizes_of(call.args[0])):
            return None
        weights = array_of(call.args[1])
        if weights is None or weights.ndim != 2:
            return None
        # A table that is also looked up gets plans, unless the sizes vary, which they cannot serve.
        if {weights.shape, weights.T.shape} & self._tables and not varies(call.ty.shape):
            return None
        return self._dense(graph, call, weights, "matmul")

    def _dense(self, graph: Graph, call: relax.Call, weights: Any, name: str) -> relax.Expr | None:
        (x, key), columns = call.args, weights.shape[1]
        if 2 * columns < self._lanes:
            return None
        packed = self._packed(key, DIRECT, partial(in_strips, weights, self._lanes))
        return graph.call_te(partial(kernels.dense, columns), x, packed, **named(name))

    def _convolution(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        if operator_of(call) != "nn.conv2d" or not has_channels_last(call):
            return None
        (image, key), attrs = call.args, call.attrs
        weights, shape, source = array_of(key), sizes_of(call), sizes_of(image)
        if weights is None or not shape or not source or 2 * shape[-1] < self._lanes:
            return None
        if is_pointwise(call):
            return self._dense(graph, call, weights[0, 0], "conv2d")
        steps = whole_numbers(attrs.strides), whole_numbers(attrs.dilation)
        sliding, corner = (
            Sliding(shape, weights.shape[:2], *steps),
            whole_numbers(attrs.padding)[:2],
        )
        if attrs.groups == source[-1] == shape[-1] and sliding.window[1] <= WIDEST_WINDOW:
            image = self._padded(graph, image, corner, sliding.reach(), 0.0)
            packed = self._packed(key, "depthwise", partial(np.squeeze, weights, 2))
            kernel = partial(kernels.depthwise, sliding)
            return graph.call_te(kernel, image, packed, **named("depthwise"))
        if attrs.groups != 1:
            return None
        site = SiteKey.of(Decision.ALGORITHM, source, weights.shape, shape)
        is_observed = graph.original in self._observed
        options = [DIRECT] if is_observed else self._algorithms(sliding, weights)
        algorithm = self._choices.choose(site, options, graph.origin)
        if side := _WINOGRAD.get(algorithm):
            reach = transforms.winograd_reach(shape, side)
            pack = partial(transforms.winograd_weights, weights, side, self._lanes)
            operands = (
                self._padded(graph, image, corner, reach, 0.0),
                self._packed(key, algorithm, pack),
            )
            kernel = partial(transforms.winograd_convolution, shape, side)
            return graph.call_te(kernel, *operands, **named("winograd"))
        moved = graph.producer(image, "permute_dims") if source[-1] <= _MOST_PLANES else None
        if is_planar := bool(moved and axes_of(moved) == [0, 2, 3, 1]):
            image, weights = moved.args[0], weights.transpose(2, 0, 1, 3)  # type: ignore[union-attr]
        image = self._padded(graph, image, corner, sliding.reach(), 0.0, 1 + is_planar)
        pack = partial(in_strips, weights, self._lanes)
        packed = self._packed(key, "planar" if is_planar else "window", pack)
        kernel = partial(kernels.convolution, sliding, is_planar)
        return graph.call_te(kernel, image, packed, **named("conv2d"))

    def _algorithms(self, sliding: Sliding, weights: np.ndarray) -> list[str]:
        """The one that is expected to be fastest comes first."""
        if not transforms.suits_winograd(sliding, weights, self._lanes):
            return [DIRECT]
        channels, filters = weights.shape[2:]

        def cost(planes: int, rows: Extent, transformed: int) -> np.ndarray:
            counts = np.array([value_at(rows, point) for point in self._points])
            products = channels * filters * (np.maximum(counts, _WEIGHT_COST) + 3)
            return planes * (products + _TRANSFORM_COST * counts * transformed)

        by_size = {DIRECT: cost(WINDOW**2, math.prod(sliding.shape[:-1]), 0) / _LEAST_GAIN}
        for name, side in _WINOGRAD.items():
            planes, squares = (side + WINDOW - 1) ** 2, transforms.squares(sliding.shape, side)
            if self._may_grow(weights, planes / WINDOW**2):
                by_size[name] = cost(planes, math.prod(squares), channels + filters)
        # One packing serves all sizes, so each counts by the size at which it is furthest behind.
        best = np.min(list(by_size.values()), axis=0)
        costs = {name: float(np.max(own / best)) for name, own in by_size.items()}
        ranked = sorted(costs, key=costs.__getitem__)
        return [name for name in ranked if costs[name] <= _HOPELESS * costs[ranked[0]]]

    def _pooling(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        if (name := operator_of(call)) not in ("nn.max_pool2d", "nn.avg_pool2d"):
            return None
        attrs, shape, is_max = call.attrs, sizes_of(call), "max" in name
        if not shape or (attrs.layout, attrs.out_layout) != ("NHWC", "NHWC"):
            return None
        sliding = Sliding(
            shape, *map(whole_numbers, (attrs.pool_size, attrs.strides, attrs.dilation))
        )
        padding = whole_numbers(attrs.padding)
        counts_all = not attrs.ceil_mode and (attrs.count_include_pad or not any(padding))
        if not (is_max or counts_all) or sliding.window[1] > WIDEST_WINDOW:
            return None
        fill = -math.inf if is_max else 0.0
        image = self._padded(graph, call.args[0], padding[:2], sliding.reach(), fill)
        kernel = partial(kernels.max_pool if is_max else kernels.mean_pool, sliding)
        return graph.call_te(kernel, image, **named(name.removeprefix("nn.")))

    def _concatenation(self, graph: Graph, call: relax.Call) -> relax.Expr | None:
        """Of channels, in whole vectors. Any other may as well fuse with what follows."""
        if operator_of(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
            return None
        shape, values = sizes_of(call), list(call.args[0].fields)
        shapes = [
            sizes for sizes in map(sizes_of, values) if sizes and sizes[-1] % self._lanes == 0
        ]
        if not shape or len(shape) != 4 or len(shapes) < len(values):
            return None
        if call.attrs.axis is None or int(call.attrs.axis) % 4 != 3:
            return None
        starts = itertools.accumulate((sizes[-1] for sizes in shapes), initial=0)
        parts = [
            Part(sizes, [0, 0, 0, start]) for sizes, start in zip(shapes, starts, strict=False)
        ]
        return Assembly(shape, parts, self._lanes).call(graph.builder, "concat", values)

    def _padded(
        self,
        graph: Graph,
        image: relax.Expr,
        corner: Sequence[int],
        reach: Sequence[int],
        fill: float,
        first_axis: int = 1,
    ) -> relax.Expr:
        start, least = [0] * 4, [0] * 4
        start[first_axis : first_axis + 2], least[first_axis : first_axis + 2] = corner, reach
        return padded(graph, image, start, least, fill, self._lanes)

    def _may_grow(self, weights: np.ndarray, factor: float) -> bool:
        return self._may_transform and (factor - 1) * weights.nbytes <= self._spare_bytes

    def _packed(self, key: Any, form: str, pack: Callable[[], np.ndarray]) -> relax.Expr:
        if (key, form) not in self.packings:
            packed = self._earlier[key, form] if (key, form) in self._earlier else constant(pack())
            self._spare_bytes -= np.from_dlpack(packed.value).nbytes
            self._spare_bytes += np.from_dlpack(key.value).nbytes
            self.packings[key, form] = packed
        return self.packings[key, form]
