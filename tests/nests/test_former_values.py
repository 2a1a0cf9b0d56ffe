"""An output is an input too wherever its former values can matter, and not only on random data."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_droplet
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.frontend.as_written import tunable
from tvm_droplet.verify.unscheduled import UnscheduledKernel

HEAD = """
@T.prim_func(s_tir=True)
def kernel(A: T.Buffer((4, 500)), at: T.Buffer((4,), "int32"), y: T.Buffer((4,))):
    for i in range(4):
"""
ROW = "for j in range(500): "
UPDATES = {
    "a running minimum": [ROW + "y[i] = T.min(y[i], A[i, j])"],
    "a decay": [ROW + "y[i] = y[i] * 0.5 + A[i, j]"],
    "a store that is rarely skipped": ["if A[i, 0] != 0:", "    y[i] = 1 / A[i, 0]"],
    "a choice that is rarely made": ["y[i] = T.if_then_else(A[i, 0] != 0, A[i, 0], y[i])"],
    "a scatter": [ROW + "y[at[(i + j) % 4]] = A[i, j]"],
    "a block that is rarely skipped": [
        *("if A[i, 0] != 0:", '    with T.sblock("y"):'),
        *("        v = T.axis.spatial(4, i)", "        y[v] = A[v, 0]"),
    ],
    "a loop that rarely runs": ["while A[i, 0] > 90:", "    A[i, 0] = y[i]", "y[i] = 1"],
}
FRESH = {
    "a sum from zero": ["y[i] = 0", ROW + "y[i] = y[i] + A[i, j]"],
    "a scan": ["y[i] = T.if_then_else(i > 0, y[i - 1], T.float32(0)) + A[i, 0]"],
    "both branches": [
        *("if A[i, 0] > 0:", "    y[i] = 1", "elif A[i, 1] > 0:", "    y[i] = 2"),
        *("else:", "    y[i] = 3"),
    ],
    "two parts": ["if i < 1:", "    y[i] = A[i, 0]", "else:", "    y[i] = A[i, 1]"],
    "a histogram": [
        *("if i == 0:", "    for j in range(4): y[j] = 0"),
        "y[at[i]] = y[at[i]] + A[i, 0]",
    ],
}


def kernel_of(lines):
    return tvm.script.from_source(HEAD + "".join(f"        {x}\n" for x in lines), {"T": T})


@pytest.mark.parametrize("name", UPDATES | FRESH)
def test_the_signature_follows_from_the_loops(name):
    kernel = UnscheduledKernel(as_workload(tunable(kernel_of((UPDATES | FRESH)[name]))))
    assert ("y" in kernel.updated_in_place({})) == (name in UPDATES)


def test_a_running_minimum_goes_on_from_what_it_is_given(tmp_path):
    func = kernel_of(UPDATES["a running minimum"])
    tvm_droplet.tune(func, trials=0, work_dir=tmp_path).export(tmp_path / "k.so")
    former = np.float32([np.inf, 7, 2, -1])
    result = tvm_droplet.load(tmp_path / "k.so")(
        np.full((4, 500), 5, "f"), np.zeros(4, "i"), former
    )
    assert result.tolist() == [5, 5, 2, -1]
