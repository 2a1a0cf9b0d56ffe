"""A transposed convolution as a few ordinary ones, which multiply no zeros.

With a stride of s, an output's place leaves one of s remainders, its *phase*. All outputs of one
phase meet the same taps of the filter, so they are an ordinary convolution of the input with those
taps. Phases that read the same inputs share a convolution, each with filters of its own. A last
kernel interleaves the results.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ..shapes.sizes import Extent, expression_of
from .constants import constant
from .convolutions import TRANSPOSED, convolution, has_channels_last
from .patterns import Graph, sizes_of, whole_numbers
from .relax_graph import operator_of

# In groups, each phase gets a convolution of its own, so that a depthwise one stays so.
_MOST_LONE_PHASES = 8


class _Run(NamedTuple):
    """Neighbouring phases of one axis, which read the same inputs."""

    first: int
    taps: list[list[int]]  # of each phase, in the order of the inputs that they meet
    lags: tuple[int, ...]  # of those inputs behind the output's quotient by the stride


class _Axis(NamedTuple):
    stride: int
    dilation: int  # of the ordinary convolutions
    runs: list[_Run]
    start: int  # the first quotient that they compute
    excess: int  # by how much the last one lies beyond the last input
    cropped: int  # the outputs that they give before the first that is wanted

    def padding(self, run: _Run) -> tuple[int, int]:
        return run.lags[0] - self.start, self.excess - run.lags[-1]


def as_ordinary_convolutions(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """For one whose channels are last."""
    if operator_of(call) not in TRANSPOSED or not has_channels_last(call):
        return None
    dtype = str(call.ty.dtype)
    shape, image, filters = (sizes_of(value, dtype) for value in (call, *call.args))
    if not (shape and image and filters):
        return None
    groups, strides = int(call.attrs.groups), list(map(int, call.attrs.strides))
    are_apart = groups > 1 and math.prod(strides) <= _MOST_LONE_PHASES
    axes = [
        _axis(call, number, image[1 + number], shape[1 + number], are_apart=are_apart)
        for number in range(len(strides))
    ]
    combinations = [
        runs for runs in itertools.product(*(x.runs for x in axes)) if all(x.lags for x in runs)
    ]
    parts = [graph.emit(_convolved(graph, call, axes, runs)) for runs in combinations]
    if math.prod(strides) == 1 and sizes_of(parts[0], dtype) == shape:
        return parts[0]
    kernel = partial(_interleaved, shape, groups, axes, combinations)
    return graph.call_te(kernel, *parts, primfunc_name_hint="interleave", primfunc_attrs={})


def _axis(
    call: relax.Call, number: int, inputs: Extent, outputs: Extent, *, are_apart: bool
) -> _Axis:
    attrs = call.attrs
    stride, gap, before = (int(x[number]) for x in (attrs.strides, attrs.dilation, attrs.padding))
    backwards = range(int(call.args[1].ty.shape[number]))[::-1]
    runs: list[_Run] = []
    for phase in range(stride):
        taps = [tap for tap in backwards if tap * gap % stride == phase]
        lags = tuple(tap * gap // stride for tap in taps)
        if runs and runs[-1].lags == lags and not are_apart:
            runs[-1].taps.append(taps)
        else:
            runs.append(_Run(phase, [taps], lags))
    # Where the wanted outputs alone would need negative padding, a few more are computed.
    met = [run.lags for run in runs if run.lags]
    start = min(before // stride, *(lags[0] for lags in met))
    beyond = int(before + outputs - 1 - (inputs - 1) * stride) // stride
    excess = max(beyond, *(lags[-1] for lags in met))
    dilation = gap // math.gcd(gap, stride)
    return _Axis(stride, dilation, runs, start, excess, before - start * stride)


def _convolved(
    graph: Graph, call: relax.Call, axes: Sequence[_Axis], runs: Sequence[_Run]
) -> relax.Expr:
    """Its result's channels are (group, phase, filter)."""
    x, weights = call.args
    *window, channels, filters = map(int, whole_numbers(weights.ty.shape))
    groups, lengths = int(call.attrs.groups), [len(run.lags) for run in runs]
    phases = itertools.product(*(run.taps for run in runs))
    taps = np.stack([np.ravel_multi_index(np.ix_(*own), window).ravel() for own in phases], 1)
    by_tap = graph.emit(op.reshape(weights, [-1, groups, channels // groups, filters]))
    chosen = graph.emit(op.take(by_tap, constant(taps), 0, mode="clip"))
    ordered = graph.emit(op.permute_dims(chosen, [0, 3, 2, 1, 4]))
    kernel = graph.emit(op.reshape(ordered, [*lengths, channels // groups, -1]))
    befores, afters = zip(*map(_Axis.padding, axes, runs), strict=True)
    dilation = [axis.dilation for axis in axes]
    return convolution(x, kernel, [1] * len(axes), [*befores, *afters], dilation, groups)


def _interleaved(
    shape: Sequence[Extent],
    groups: int,
    axes: Sequence[_Axis],
    combinations: Sequence[Sequence[_Run]],
    *parts: te.Tensor,
) -> te.Tensor:
    filters = int(shape[-1]) // groups

    def element(*i: tirx.Var) -> tirx.Expr:
        image, *place, channel = i
        places = [at + axis.cropped for at, axis in zip(place, axes, strict=True)]
        pixel = [at // axis.stride for at, axis in zip(places, axes, strict=True)]
        phases = [at % axis.stride for at, axis in zip(places, axes, strict=True)]
        has_gaps = not all(run.lags for axis in axes for run in axis.runs)
        value = tirx.const(0, parts[0].dtype) if has_gaps else None
        for part, runs in zip(parts, combinations, strict=True):
            number, count, inside = 0, 1, []
            for phase, run in zip(phases, runs, strict=True):
                number, count = number * len(run.taps) + phase - run.first, count * len(run.taps)
                inside += [phase >= run.first, phase < run.first + len(run.taps)]
            earlier_groups = channel // filters * (count - 1) if groups > 1 else 0
            own = part(image, *pixel, (earlier_groups + number) * filters + channel)
            value = own if value is None else tirx.if_then_else(tirx.all(*inside), own, value)
        return value

    return te.compute(list(map(expression_of, shape)), element, name="interleave")
