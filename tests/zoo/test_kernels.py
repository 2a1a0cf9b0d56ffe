"""The built-in kernels compute what their names say."""

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import softmax
from support import random_inputs, run_kernel

from tvm_droplet.zoo.kernels import KERNELS, make_kernel


def windows(x, size, stride=1, pad=0):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(pad, pad)] * 2)
    return sliding_window_view(padded, (size, size), (-2, -1))[..., ::stride, ::stride, :, :]


def convolve(x, weight):
    return np.einsum("ncyxij,fcij->nfyx", windows(x, 3, 2, 1), weight)


CONV = "batch=2,channels=3,size=7,filters=4,stride=2"
CASES = {
    "matmul": ("m=3,k=4,n=5", np.matmul),
    "dense": ("m=3,k=4,n=5", lambda x, w, b: x @ w + b),
    "batch_matmul": ("batch=2,m=3,k=4,n=5", np.matmul),
    "conv2d": (CONV, convolve),
    "conv2d_relu": (CONV, lambda x, w: np.maximum(convolve(x, w), 0)),
    "conv2d_nhwc": (
        CONV,
        lambda x, w: convolve(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)).transpose(
            0, 2, 3, 1
        ),
    ),
    "depthwise": (
        "channels=3,size=9",
        lambda x, w: np.einsum("ncyxij,cij->ncyx", windows(x, 5, 2, 2), w),
    ),
    "avg_pool": ("channels=2,size=9,window=3", lambda x: windows(x, 3, 2).mean((-2, -1))),
    "reduce": ("batch=2,rows=3,columns=4", lambda x: x.sum(-1)),
    "relu": ("rows=3,columns=4", lambda x: np.maximum(x, 0)),
    "softmax": ("rows=3,columns=9", lambda x: softmax(x, -1)),
    "layer_norm": (
        "rows=3,columns=9",
        lambda x, scale, shift: (
            (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * scale + shift
        ),
    ),
    "stencil": ("size=9", lambda x, w: np.einsum("yxij,ij->yx", windows(x, 5), w)),
    "blur": ("height=8,width=9", lambda x: windows(x, 5).mean((-2, -1))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_agrees_with_numpy(name):
    sizes, reference = CASES[name]
    func = make_kernel(f"{name}:{sizes}")
    inputs = random_inputs(func)
    output = run_kernel(tvm.IRModule({"main": func}), "llvm", *inputs)
    np.testing.assert_allclose(output, reference(*inputs), atol=1e-4)
