"""A program that also notes the moments of each channel of its layers' inputs."""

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
    kernel: Kernel  # it takes the layer's tensors, and then the moments
    shape: tuple[int, int]  # of those
    weights: int  # their position


def listening(program: Program) -> tuple[Program, dict[int, Tensor]]:
    """With what its calls add to, by the address of each layer's weights.

    For each channel, these tensors have the count of its values, their sum, and that of their
    squares. They are weights themselves, so the program is for this process alone.
    """
    moments: dict[int, Tensor] = {}
    listener_of = functools.cache(_listener_of)

    def heard(launch: Launch) -> list[Step]:
        if (listener := listener_of(launch.kernel)) is None:
            return [launch]
        weights = launch.values[listener.weights].buffer.storage
        assert isinstance(weights, Weight)
        silence = tvm.runtime.tensor(np.zeros(listener.shape, "float32"))
        own = moments.setdefault(weights.tensor.data_ptr(), silence)
        values = [*launch.values, Value.new(listener.shape, "float32", Weight(own))]
        return [Launch(listener.kernel, values), launch]

    return replace(program, steps=rewrite_launches(program.steps, heard)), moments


def _listener_of(kernel: Kernel) -> _Listener | None:
    """The input may be made inside the layer's kernel, so only the layer can read it."""
    layer = layer_of(kernel.func)
    if not isinstance(layer, Blocked) or INT8 not in layer.arithmetics:
        return None
    shape, code = (3, layer.sums.extents[-1]), Code(layer.lanes)
    moments = declared(shape, "float32", "moments")

    def note(channel: tirx.Expr, value: tirx.Expr) -> None:
        for power, term in enumerate([tirx.const(1, "float32"), value, value * value]):
            code.store(moments, [power, channel], moments[power, channel] + term)

    layer.read_input(code, note)
    listener = Kernel.of("listener", as_kernel(code, [*kernel.func.params, moments]))
    position = next(n for n, x in enumerate(kernel.func.params) if x.same_as(layer.weights))
    return _Listener(replace(listener, places=kernel.places), shape, position)
