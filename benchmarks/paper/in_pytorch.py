"""Time a built-in model in PyTorch on request. ``frameworks.py`` starts this.

Usage: python -m benchmarks.paper.in_pytorch MODEL.onnx EXAMPLE.npz THREADS

It needs PyTorch and onnx, and no TVM. Once both forms give the example's scores, it prints
PyTorch's version. Each line of input then names a form, and is answered by one call's seconds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from timeit import timeit

import numpy as np
import onnx
import torch
from torch.nn import functional

_TOLERANCE = 1e-3  # of the largest score


def _conv(*tensors: torch.Tensor, strides: list[int], pads: list[int], group: int) -> torch.Tensor:
    return functional.conv2d(*tensors, stride=strides, padding=pads[:2], groups=group)


def _pool(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def pool(
        x: torch.Tensor,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | int = 1,
        pads: Sequence[int] = (0, 0),
        **_: object,
    ) -> torch.Tensor:
        return function(x, kernel_shape, strides, pads[:2])

    return pool


# Only as the built models use them. Activations work in place, as torchvision's do.
_OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "AveragePool": _pool(functional.avg_pool2d),
    "BatchNormalization": lambda x, scale, bias, mean, variance: functional.batch_norm(
        x, mean, variance, scale, bias
    ),
    "Clip": lambda x, *_: functional.relu6(x, inplace=True),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Flatten": lambda x: torch.flatten(x, 1),
    "Gemm": lambda *tensors, transB: functional.linear(*tensors),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "MaxPool": _pool(functional.max_pool2d),
    "Relu": lambda x: functional.relu(x, inplace=True),
}


def _module_of(graph: onnx.GraphProto) -> torch.nn.Module:
    """Straight-line code, so that no call pays for walking the graph."""
    weights, code = torch.nn.Module(), torch.fx.Graph()
    values = {graph.input[0].name: torch.fx.Proxy(code.placeholder("image"))}
    tracer = values[graph.input[0].name].tracer
    for tensor in graph.initializer:
        array = torch.tensor(onnx.numpy_helper.to_array(tensor))
        weights.register_parameter(tensor.name, torch.nn.Parameter(array, requires_grad=False))
        values[tensor.name] = torch.fx.Proxy(code.get_attr(tensor.name), tracer)
    for node in graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        inputs = (values[name] for name in node.input)
        values[node.output[0]] = _OPERATORS[node.op_type](*inputs, **attributes)
    code.output(values[graph.output[0].name].node)
    return torch.fx.GraphModule(weights, code).eval()


def _checked_calls(file: str, example: str) -> dict[str, Callable[[], np.ndarray]]:
    module, arrays = _module_of(onnx.load(file).graph), np.load(example)
    image, scores = arrays["image"], arrays["scores"]

    def call(form: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        return form(torch.from_numpy(image)).numpy()

    # Freezing lets it fold the batch norms and repack the weights, as we do.
    forms = {"eager": module, "compiled": torch.compile(module, options={"freezing": True})}
    calls = {name: partial(call, form) for name, form in forms.items()}
    for name, run in calls.items():
        reach = _TOLERANCE * np.abs(scores).max()
        np.testing.assert_allclose(run(), scores, rtol=0, atol=reach, err_msg=name)
    return calls


if __name__ == "__main__":
    file, example, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    with torch.no_grad():
        with redirect_stdout(sys.stderr):
            calls = _checked_calls(file, example)
        print(torch.__version__, flush=True)
        for line in sys.stdin:
            print(timeit(calls[line.strip()], number=1), flush=True)
