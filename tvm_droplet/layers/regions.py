"""RoiAlign and MaxRoiPool, with the channels last: a box's places are worked out once for all."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from tvm import relax, tirx
from tvm.relax import op

from ..graph.patterns import Graph, sizes_of
from ..graph.relax_graph import operator_of
from ..loops.code import Code, Tensor, index, shape_of
from ..shapes.sizes import Extent
from .context import Context
from .handwritten import handwritten

_FARTHEST = 2.0**24  # pixels; it keeps a wild box's numbers within what an integer holds
_LOWEST = tirx.min_value("float32")


def match_regions(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    """Of boxes that are in pixels already. Each is its image's number and two corners."""
    name, attrs = operator_of(call), call.attrs
    if name not in ("vision.roi_align", "vision.roi_pool") or not (shape := sizes_of(call)):
        return None
    if attrs.spatial_scale != 1 or attrs.layout != "NCHW" or not sizes_of(call.args[1]):
        return None
    if name == "vision.roi_align" and attrs.mode != "avg":
        return None
    is_pool = name == "vision.roi_pool"
    write = _pool if is_pool else partial(_align, int(attrs.sample_ratio), bool(attrs.aligned))
    inputs = op.permute_dims(call.args[0], [0, 2, 3, 1]), call.args[1]
    result = relax.TensorType([shape[0], *shape[2:], shape[1]], "float32")
    bins = handwritten(graph, name.removeprefix("vision."), write, context.lanes, inputs, result)
    return op.permute_dims(bins, [0, 3, 1, 2])


def _align(
    samples: int, is_aligned: bool, code: Code, x: Tensor, boxes: Tensor, out: Tensor
) -> None:
    """Each bin is the mean of evenly spaced samples: so many, or else one for each pixel."""
    channels = shape_of(x)[-1]
    with _bins(code, boxes, out) as (at, image, corners):
        axes, count = [], _float(1)
        for (start, end), step, bins, size in zip(
            corners, at[1:], out.shape[1:], x.shape[1:], strict=False
        ):
            length = end - start if is_aligned else tirx.max(end - start, _float(1))
            each = code.let(length / bins.astype("float32"))
            taken = code.let(
                _float(samples) if samples > 0 else tirx.max(tirx.ceil(each), _float(0))
            )
            axes.append((start + step.astype("float32") * each, each, taken, size))
            count *= taken
        sums = _filled(code, channels, _float(0))
        with _samples(code, *axes[0]) as rows, _samples(code, *axes[1]) as columns:
            pairs = itertools.product(rows, columns)
            taps = [(row, column, code.let(a * b)) for (row, a), (column, b) in pairs]
            for c in code.in_lanes(channels):
                terms = [weight * x[image, row, column, c] for row, column, weight in taps]
                code.store(sums, [c], sums[c] + sum(terms[1:], terms[0]))
        divisor = code.let(tirx.max(count, _float(1)))
        for c in code.in_lanes(channels):
            code.store(out, [*at, c], sums[c] / divisor)


@contextlib.contextmanager
def _samples(
    code: Code, start: tirx.Expr, length: tirx.Expr, count: tirx.Expr, size: tirx.Expr
) -> Iterator[list[tuple[tirx.Expr, tirx.Expr]]]:
    """For each of a bin's samples that is near the image: its two pixels, with their weights."""
    last, gap = (size - 1).astype("float32"), length / count
    # However large the box, only the samples from just before the image to just after it count.
    is_long = count > 2 * last + 8
    first = code.let(
        tirx.Select(is_long, tirx.max(tirx.floor((-2 - start) / gap), _float(0)), _float(0))
    )
    with code.loop(_whole(code, tirx.min(count - first, 2 * last + 8), _FARTHEST)) as step:
        place = code.let(start + (first + step.astype("float32") + 0.5) * length / count)
        with code.when(tirx.all(place >= -1, place <= last + 1)):
            inside = code.let(tirx.min(tirx.max(place, _float(0)), last))
            low = _whole(code, inside, last)
            share = code.let(inside - low.astype("float32"))
            yield [(low, 1 - share), (tirx.min(low + 1, size - 1), share)]


def _pool(code: Code, x: Tensor, boxes: Tensor, out: Tensor) -> None:
    """Each bin is the maximum of its pixels, or 0 if it has none."""
    channels = shape_of(x)[-1]
    with _bins(code, boxes, out) as (at, image, corners):
        firsts, counts = [], []
        for (start, end), step, bins, size in zip(
            corners, at[1:], out.shape[1:], x.shape[1:], strict=False
        ):
            start, end, number = tirx.round(start), tirx.round(end), step.astype("float32")
            each = code.let(tirx.max(end - start + 1, _float(1)) / bins.astype("float32"))
            edges = tirx.floor(number * each), tirx.ceil((number + 1) * each)
            first, beyond = (_whole(code, edge + start, size.astype("float32")) for edge in edges)
            firsts.append(first)
            counts.append(code.held(tirx.max(beyond - first, index(0))))
        start = tirx.Select(counts[0] * counts[1] > 0, _LOWEST, _float(0))
        best = _filled(code, channels, code.let(start))
        with code.loops(counts) as (row, column):
            for c in code.in_lanes(channels):
                value = x[image, firsts[0] + row, firsts[1] + column, c]
                code.store(best, [c], tirx.Select(value > best[c], value, best[c]))
        for c in code.in_lanes(channels):
            code.store(out, [*at, c], best[c])


@contextlib.contextmanager
def _bins(
    code: Code, boxes: Tensor, out: Tensor
) -> Iterator[tuple[list[tirx.Expr], tirx.Expr, Sequence[tuple[tirx.Expr, tirx.Expr]]]]:
    """Each bin's place, its image, and where its box starts and ends along each axis."""
    count, height, width, _ = shape_of(out)
    with code.jobs(count, height) as (box, row), code.loop(width) as column:
        image, left, top, right, bottom = (code.let(boxes[box, field]) for field in range(5))
        # It comes from data, and so is guarded.
        number = code.let(tirx.min(tirx.max(image, _float(-1)), _float(_FARTHEST)).astype("int64"))
        yield [box, row, column], number, [(top, bottom), (left, right)]


def _whole(code: Code, value: tirx.Expr, most: tirx.Expr | float) -> tirx.Expr:
    """From 0 to `most`, whatever the value. A NaN gives 0."""
    limited = tirx.Select(value > 0, tirx.min(value, most), _float(0))
    return code.held(limited.astype("int64"))


def _filled(code: Code, channels: Extent, value: tirx.Expr) -> Tensor:
    scratch = code.scratch([channels])
    for channel in code.in_lanes(channels):
        code.store(scratch, [channel], value)
    return scratch


def _float(value: float) -> tirx.Expr:
    return tirx.const(float(value), "float32")
