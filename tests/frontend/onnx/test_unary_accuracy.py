"""The relative error of each function of one value, near zero and in its tails."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node
from scipy import special

import tvm_droplet

MOST_ULP = 8  # beyond about as many as ONNX Runtime is off, for values of that sign and size
BORDERS = [-110, -6, -3, -0.01, 0, 0.01, 3, 6, 110]


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


EXACT = {
    **{"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Exp": np.exp, "Log": np.log},
    **{"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sqrt": np.sqrt},
    **{"Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Reciprocal": np.reciprocal},
    **{"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh, "Erf": special.erf},
    **{"Sigmoid": special.expit, "Softplus": softplus, "Elu": elu, "Celu": elu},
    "Selu": lambda x: 1.0507010221481323 * elu(x, 1.6732631921768188),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Gelu": lambda x: x * special.ndtr(x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
# These get rows of (x, 0), and give this first.
EXACT_OF_PAIRS = {
    "Softmax": special.expit,
    "LogSoftmax": lambda x: -softplus(-x),
    "ReduceLogSumExp": softplus,
}


def values_of(dtype):
    limits = np.finfo(dtype)
    sizes = np.exp(np.linspace(np.log(float(limits.tiny)), np.log(float(limits.max) / 2), 2048))
    gaps = np.geomspace(float(limits.eps), 0.5, 256)
    sizes = np.concatenate([sizes, np.linspace(0, 110, 5632), 1 - gaps, 1 + gaps])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def errors_in_ulp(actual, exact):
    """Below the least normal float32, a result may as well be zero."""
    rounded = exact.astype(actual.dtype)
    ulp = np.maximum(np.spacing(np.abs(rounded)).astype("float64"), np.finfo("float32").tiny)
    errors = np.nan_to_num(np.abs(actual - exact) / ulp, nan=np.inf)
    return np.where((actual == rounded) | (np.isnan(actual) & np.isnan(exact)), 0, errors)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("float32", [*EXACT, *EXACT_OF_PAIRS]),
        ("float16", ["Atanh", "Gelu", "Mish", "Softplus"]),
        ("float64", ["Sigmoid", "Tanh"]),
    ],
)
def test_as_exact_as_onnx_runtime(dtype, names, make_model, tmp_path):
    x = values_of(dtype)
    feeds = {"x": x, "pairs": np.stack([x, np.zeros_like(x)], 1)}
    operands = {name: ["pairs" if name in EXACT_OF_PAIRS else "x"] for name in names}
    if "ReduceLogSumExp" in operands:
        operands["ReduceLogSumExp"].append("last")
    model = make_model(
        [make_node(name, inputs, [name]) for name, inputs in operands.items()],
        {name: (array.shape, dtype) for name, array in feeds.items()},
        {"last": np.array([1])},
        outputs=dict.fromkeys(names, dtype),
        opset=21,
    )
    options = {"inputs": {"x": np.full_like(x, 0.5)}, "trials": 0, "progress": False}
    tvm_droplet.tune(model, work_dir=tmp_path / "work", **options).export(tmp_path / "model.so")
    library = tvm_droplet.load(tmp_path / "model.so")
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    bands, faults = np.digitize(x, BORDERS), []
    for name, *results in zip(names, library.run(feeds), peer.run(None, feeds), strict=True):
        with np.errstate(all="ignore"):
            exact = (EXACT | EXACT_OF_PAIRS)[name](x.astype("float64"))
            ours, theirs = (errors_in_ulp(y.reshape(x.size, -1)[:, 0], exact) for y in results)
        if name in ("Celu", "Elu", "Selu"):  # ONNX Runtime's lose their small results
            theirs[:] = 0
        for band in np.unique(bands):
            inside = bands == band
            if ours[inside].max() > MOST_ULP + 1.5 * theirs[inside].max():
                worst = ours[inside].argmax()
                faults.append(f"{name}({x[inside][worst]}) is off by {ours[inside][worst]:.3g} ulp")
    assert not faults
