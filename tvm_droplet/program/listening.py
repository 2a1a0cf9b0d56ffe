"""A program that also notes how loud each channel of its layers' inputs gets."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tvm
from tvm import tirx
from tvm.runtime import Tensor

from ..cpu.arithmetics import INT8
from ..layers.blocked import Blocked
from ..layers.catalogue import layer_of
from ..layers.handwritten import as_kernel, declared
from ..loops.code import Code
from .kernels import Kernel
from .program import Program
from .steps import Launch, Step, Value, Weight, rewrite_launches


class _Listener(NamedTuple):
    kernel: Kernel  # it takes the layer's tensors, and then the peaks
    channels: int
    weights: int  # their position


def listening(program: Program) -> tuple[Program, dict[int, Tensor]]:
    """With the peaks that its calls raise, by the address of each layer's weights.

    They are weights themselves, so it is for this process alone.
    """
    peaks: dict[int, Tensor] = {}
    listener_of = functools.cache(_listener_of)

    def heard(launch: Launch) -> list[Step]:
        if (listener := listener_of(launch.kernel)) is None:
            return [launch]
        weights = launch.values[listener.weights].buffer.storage
        assert isinstance(weights, Weight)
        silence = tvm.runtime.tensor(np.zeros(listener.channels, "float32"))
        own = peaks.setdefault(weights.tensor.data_ptr(), silence)
        values = [*launch.values, Value.new((listener.channels,), "float32", Weight(own))]
        return [Launch(listener.kernel, values), launch]

    return replace(program, steps=rewrite_launches(program.steps, heard)), peaks


def _listener_of(kernel: Kernel) -> _Listener | None:
    """The input may be made inside the layer's kernel, so only the layer can read it."""
    layer = layer_of(kernel.func)
    if not isinstance(layer, Blocked) or INT8 not in layer.arithmetics:
        return None
    channels, code = layer.sums.extents[-1], Code(layer.lanes)
    peaks = declared([channels], "float32", "peaks")

    def note(channel: tirx.Expr, value: tirx.Expr) -> None:
        code.store(peaks, [channel], tirx.Max(tirx.abs(value), peaks[channel]))

    layer.read_input(code, note)
    listener = Kernel.of("listener", as_kernel(code, [*kernel.func.params, peaks]))
    position = next(n for n, x in enumerate(kernel.func.params) if x.same_as(layer.weights))
    return _Listener(replace(listener, places=kernel.places), channels, position)
