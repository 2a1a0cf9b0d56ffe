"""If, where its branches give different shapes, as in a merged decoder."""

import ctypes

import numpy as np
import pytest
import tvm
from model_fixtures import parsed

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.tuner.reading import read_workload

X, CACHE = np.float32([[1, -2]]), np.float32([[5, 6], [7, 8]])


def merged(condition="use_cache", before=""):
    return parsed(
        f"""(float[new, 2] x, float[past, 2] cache, bool[1] use_cache) => (float[] present) {{
            {before}
            [choice] present = If({condition}) <
                then_branch = a () => (float[] grown) {{ grown = Concat<axis = 0>(cache, x) }},
                else_branch = b () => (float[] first) {{ first = Relu(x) }}>
        }}""",
        zero=np.float32(0),
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    shapes = {"new": "1..4", "past": "0..6"}
    result = tvm_droplet.tune(merged(), shapes=shapes, trials=0, work_dir=folder, progress=False)
    result.export(folder / "model.so")
    result.deploy(folder / "net")
    return folder


@pytest.mark.parametrize("name", ["model.so", "libnet.so"])
def test_an_input_chooses_the_branch_and_so_the_shape(name, folder):
    library = tvm_droplet.load(folder / name)
    assert library(X, CACHE, np.array([True])).tolist() == [[5, 6], [7, 8], [1, -2]]
    assert library(X, CACHE, np.array([False])).tolist() == [[1, 0]]


def test_stock_tvm_takes_both_branches(folder):
    module = tvm.runtime.load_module(str(folder / "model.so"))
    main = tvm.relax.VirtualMachine(module, tvm.cpu())["main"]
    for use_cache, rows in (True, 3), (False, 1):
        assert main(*map(tvm.runtime.tensor, (X, CACHE, np.array([use_cache])))).shape[0] == rows


def test_c_refuses_a_size_that_the_input_contradicts(folder):
    """Its caller has made room for the output by that size."""
    code = ctypes.CDLL(str(folder / "libnet.so"))
    code.net_create.restype, code.net_last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    model, use_cache, present = ctypes.c_void_p(code.net_create(1)), np.array([True]), X.copy()
    inputs = (ctypes.c_void_p * 3)(X.ctypes.data, CACHE.ctypes.data, use_cache.ctypes.data)
    outputs, sizes = (ctypes.c_void_p * 1)(present.ctypes.data), (ctypes.c_int64 * 3)(1, 2, 0)
    assert code.net_run_sized(model, inputs, outputs, sizes) == 2
    assert b"use_cache" in code.net_last_error()
    code.net_destroy(model)


def test_a_size_chooses_the_branch(compare):
    before = "rows = Shape<end = 1>(cache)  has_rows = Cast<to = 9>(rows)"
    compare(merged("has_rows", before), {"new": "1..4", "past": "0..6"}, (2, 0), (1, 1), (4, 5))


def test_data_cannot_choose_the_shape(target):
    model = merged("is_high", "top = ReduceMax<keepdims = 0>(x)  is_high = Greater(top, zero)")
    with pytest.raises(InputError, match=r"'choice' \(If\).* shapes 3x2 and 1x2"):
        read_workload(model, target, shapes={"new": 1, "past": 2})
