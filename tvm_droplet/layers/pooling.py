"""The maximum or the mean of each window."""

import math
from functools import partial

from tvm import relax, te

from ..graph.patterns import Graph, sizes_of
from ..graph.relax_graph import named, operator_of
from .assembly import padded
from .context import Context
from .sliding import Sliding
from .window import WIDEST_WINDOW, Window, over_window


class Pooling(Window):
    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if (operator := operator_of(call)) not in ("nn.max_pool2d", "nn.avg_pool2d"):
            return None
        attrs, shape = call.attrs, sizes_of(call)
        if not shape or (attrs.layout, attrs.out_layout) != ("NHWC", "NHWC"):
            return None
        settings = attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding
        window, strides, dilation, padding = (list(map(int, x)) for x in settings)
        sliding = Sliding(shape, window, strides, dilation, padding[:2])
        if sliding.window[1] > WIDEST_WINDOW:
            return None
        if operator == "nn.max_pool2d":
            formula, fill = maximum, -math.inf
        elif not attrs.ceil_mode and (attrs.count_include_pad or not any(padding)):
            formula, fill = mean, 0.0
        else:
            return None  # its windows differ in how many pixels they count
        image = padded(graph, call.args[0], *sliding.border(), fill, context.cpu)
        return graph.call_te(
            partial(formula, sliding), image, **named(operator.removeprefix("nn."))
        )


def maximum(sliding: Sliding, x: te.Tensor) -> te.Tensor:
    return over_window(sliding, x, te.max, lambda value, _: value)


def mean(sliding: Sliding, x: te.Tensor) -> te.Tensor:
    total, count = (
        over_window(sliding, x, te.sum, lambda value, _: value),
        math.prod(sliding.window),
    )
    if int(count).bit_count() == 1:  # only then is a product with its inverse as exact
        return te.compute(total.shape, lambda *i: total(*i) * (1 / count), name="mean")
    return te.compute(total.shape, lambda *i: total(*i) / float(count), name="mean")
