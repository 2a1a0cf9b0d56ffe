"""The check itself: a library with one small fault is never written."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from onnx.helper import make_node as node
from tvm import relax, te, tirx

import tvm_droplet
from tvm_droplet.compiler import export as writing
from tvm_droplet.compiler.lowering import lower
from tvm_droplet.compiler.passes import Form, as_kernels, prepared
from tvm_droplet.frontend.model import Imported
from tvm_droplet.frontend.onnx.importer import import_model
from tvm_droplet.frontend.onnx.normalise import normalised
from tvm_droplet.graph.choices import Choices
from tvm_droplet.graph.relax_graph import OPAQUE
from tvm_droplet.loops.code import index
from tvm_droplet.runtime.tensors import specs_of
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.verify.agreement import Tolerance
from tvm_droplet.verify.reference import Reference

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype("float32")
    for name, shape in {"w": (4, 4, 3, 3), "b": 4, "m": (9, 9), "row": 9}.items()
}
ONE_OFF = np.zeros((1, 4, 9, 9), "float32")
ONE_OFF[0, 3, 8, 8] = 0.02
CONSTANTS = WEIGHTS | {
    "w_swapped": WEIGHTS["w"].swapaxes(2, 3),
    "w_flipped": WEIGHTS["w"][..., ::-1],
    "w_short": WEIGHTS["w"] * np.float32([1, 1, 1, 0])[:, None, None],
    "b_short": WEIGHTS["b"] * np.float32([1, 1, 1, 0]),
    "m_swapped": WEIGHTS["m"].T,
    "m_short": WEIGHTS["m"] * np.float32([1] * 8 + [0])[:, None],
    "m_one_off": WEIGHTS["m"] + np.float32(0.05) * (np.arange(81) == 40).reshape(9, 9),
    "one_off": ONE_OFF,
    "mask": np.float32([-1e9] * 7 + [0, 0]),
    "nearly_one": np.float32(1.005),
    "six": np.float32(6),
    "floor": np.float32(-1e30),
    "lowest": np.finfo("float32").min,
    "ten": np.float32(10),
    "hundred": np.float32(100),
    "under_a_tenth": np.float32(10) * np.float32(0.01),
    "faint": np.float32(2e-7),
    "first": np.array([0]),
    "tiny": np.float32(1e-2),
    "zero": np.float32(0),
    "last": np.array([3]),
    "other": np.array([2]),
    "borders": np.array([0, 0, 1, 1] * 2),
    "table": RANDOM.normal(size=(500, 9)).astype("float32"),
    "top": np.array(498),
}


def conv(*inputs, pads=(1, 1, 1, 1)):
    return [node("Conv", ["x", *inputs], ["y"], pads=pads)]


def one(operator, *inputs, **attributes):
    return [node(operator, ["x", *inputs], ["y"], **attributes)]


def then(nodes, operator, *inputs, **attributes):
    *first, last = nodes
    inner = type(last).FromString(last.SerializeToString())
    inner.output[0] = name = f"v{len(nodes)}"
    return [*first, inner, node(operator, [name, *inputs], ["y"], **attributes)]


def pool(operator, **attributes):
    return one(operator, **{"kernel_shape": [3, 3], "pads": [1] * 4} | attributes)


CONV, MATMUL, SOFTMAX = conv("w", "b"), one("MatMul", "m"), one("Softmax")
ARGMAX = then(one("ArgMax", axis=3), "Cast", to=1)
CENTRED = [node("ReduceMean", ["x"], ["mean"], axes=[3]), node("Sub", ["x", "mean"], ["d"])]
MEAN_SQUARE = then(one("Mul", "x"), "ReduceMean", axes=[3])
EXPONENTIALS = [node("Exp", ["x"], ["e"]), node("ReduceSum", ["e", "last"], ["sum"])]
ROW_SUMS = node("ReduceSum", ["x", "other"], ["sum"])
LOOKUP = [node("Gather", ["table", "ids"], ["rows"]), node("Add", ["x", "rows"], ["y"])]
# The right nodes, and those that are compiled in their place.
MODEL_FAULTS = {
    "a lost bias": (CONV, conv("w")),
    "the last channel's bias lost": (CONV, conv("w", "b_short")),
    "a bias added twice": (one("Add", "row"), then(one("Add", "row"), "Add", "row")),
    "the window's axes swapped": (CONV, conv("w_swapped", "b")),
    "a mirrored window": (CONV, conv("w_flipped", "b")),
    "the last input channel dropped": (CONV, conv("w_short", "b")),
    "padding on one side": (CONV, conv("w", "b", pads=(1, 2, 1, 0))),
    "padding by the edge": (one("Pad", "borders"), one("Pad", "borders", mode="edge")),
    "padding counted": (pool("AveragePool"), pool("AveragePool", count_include_pad=1)),
    "a maximum from zero": (pool("MaxPool"), then(pool("MaxPool"), "Relu")),
    "one wrong element": (CONV, then(CONV, "Add", "one_off")),
    "a transposed weight": (MATMUL, one("MatMul", "m_swapped")),
    "the sum's tail dropped": (MATMUL, one("MatMul", "m_short")),
    "one wrong weight": (MATMUL, one("MatMul", "m_one_off")),
    "half a percent": (MATMUL, then(MATMUL, "Mul", "nearly_one")),
    "swapped output axes": (MATMUL, then(MATMUL, "Transpose", perm=[0, 1, 3, 2])),
    "the softmax's axis": (SOFTMAX, one("Softmax", axis=2)),
    "the sum's axis": (one("CumSum", "last"), one("CumSum", "other")),
    "an error beside masks": (one("Add", "mask"), then(one("Add", "one_off"), "Add", "mask")),
    "a cap that only large values reach": (one("Relu"), one("Clip", "zero", "six")),
    "a softmax that overflows": (SOFTMAX, [*EXPONENTIALS, node("Div", ["e", "sum"], ["y"])]),
    "a variance that cancels": (
        then([*CENTRED, node("Mul", ["d", "d"], ["y"])], "ReduceMean", axes=[3]),
        [CENTRED[0], node("Mul", ["mean", "mean"], ["mm"]), *then(MEAN_SQUARE, "Sub", "mm")],
    ),
    "the last of a tie": (ARGMAX, then(one("ArgMax", axis=3, select_last_index=1), "Cast", to=1)),
    "a strict comparison": (
        then(one("GreaterOrEqual", "zero"), "Cast", to=1),
        then(one("Greater", "zero"), "Cast", to=1),
    ),
    "a mask made finite": (one("Min", "six"), then(one("Max", "floor"), "Min", "six")),
    "a rounding that a floor sees": (
        then(then(one("Mul", "ten"), "Div", "hundred"), "Floor"),
        then(one("Mul", "under_a_tenth"), "Floor"),
    ),
    "small results lost": (one("Identity"), then(one("Add", "six"), "Sub", "six")),
    "a NaN that reaches other rows": (
        one("Relu"),
        then([ROW_SUMS, node("Mul", ["sum", "zero"], ["z"]), *one("Add", "z")], "Relu"),
    ),
    "an outlier that reaches other rows": (
        pool("MaxPool"),
        [ROW_SUMS, node("Mul", ["sum", "faint"], ["z"]), *then(pool("MaxPool"), "Add", "z")],
    ),
    "an odd first value that reaches other rows": (
        [*CENTRED, node("Identity", ["d"], ["y"])],
        [
            node("Gather", ["x", "first"], ["origin"], axis=2),
            node("Mul", ["origin", "faint"], ["z"]),
            *CENTRED,
            node("Add", ["d", "z"], ["y"]),
        ],
    ),
    "the lowest float for -inf": (one("Min", "six"), then(one("Max", "lowest"), "Min", "six")),
    "the table's last row": (
        LOOKUP,
        [node("Min", ["ids", "top"], ["at"]), node("Gather", ["table", "at"], ["rows"]), LOOKUP[1]],
    ),
    "negative indices": (
        LOOKUP,
        [
            node("Abs", ["ids"], ["a"]),
            node("Min", ["a", "top"], ["at"]),
            node("Gather", ["table", "at"], ["rows"]),
            LOOKUP[1],
        ],
    ),
}


@pytest.mark.parametrize("fault", MODEL_FAULTS)
def test_a_fault_in_a_model_is_caught(fault, make_model, target, tmp_path):
    inputs = {"x": [1, 4, 9, 9], "ids": ([9], "int64")}
    right, wrong = (make_model(nodes, inputs, CONSTANTS) for nodes in MODEL_FAULTS[fault])
    workload = read_workload(right, target)
    specs = workload.model.inputs
    with normalised(wrong, specs) as folded:
        graph = prepared(import_model(folded, specs)[0], Form())
        faulty, _ = as_kernels(graph, target, Form(), Choices(), {})
    planted = replace(workload, model=replace(workload.model, mod=faulty))
    with pytest.raises(tvm_droplet.TuningError, match="is wrong"):
        export(planted, None, TargetMachine(target), tmp_path / "model.so", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_last", [True, False])
def test_a_value_that_stays_unwritten_is_caught(is_last, target):
    """Zero is right there, and is also what fresh memory holds."""

    def all_but_the_last(inputs, outputs):
        step = tvm.ir.Var("i", "int64")
        store = tirx.BufferStore(outputs[0], inputs[0][step], [step])
        return tirx.For(step, *map(index, (0, 7)), tirx.ForKind.SERIAL, store)

    def copy(x):
        return te.extern(x.shape, [x], all_but_the_last, dtype="float32")

    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([8], "float32"))
    with builder.function("main", [x]):
        y = builder.emit_te(copy, x, primfunc_attrs={"op_pattern": OPAQUE})
        builder.emit_func_output(y if is_last else builder.emit(relax.op.abs(y)))
    inputs = {"x": np.zeros(8, "float32")}
    reference = Reference(inputs, [inputs["x"]], ["y"], Tolerance())
    model = Imported("copy", builder.get(), specs_of(inputs, inputs.values()), None, reference)
    with pytest.raises(tvm_droplet.InputError, match="1 of 8 values, such as nan for 0"):
        lower(model, target)


def product(dtype, depth, spoil=None, skipped=0):
    a, b = te.placeholder((16, depth), dtype, "a"), te.placeholder((depth, 16), dtype, "b")
    k = te.reduce_axis((0, depth - skipped), "k")
    sums = te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "sums")
    if spoil is None:  # so the sums are rounded at every step; TVM widens an inner tensor
        return te.create_prim_func([a, b, sums])
    out = te.compute((16, 16), lambda i, j: spoil(sums[i, j], i, j).astype(dtype), "out")
    return te.create_prim_func([a, b, out])


def scaled(factor):
    return {"spoil": lambda value, i, j: value.astype("float32") * factor}


def zero_where(condition):
    return {"spoil": lambda value, i, j: tirx.Select(condition(i, j), value - value, value)}


KERNEL_FAULTS = {
    "bfloat16 scaled by 0.55": ("bfloat16", 1024, scaled(0.55)),
    "bfloat16 scaled by 0.9": ("bfloat16", 32, scaled(0.9)),
    "bfloat16 without its last column": ("bfloat16", 256, zero_where(lambda i, j: j == 15)),
    "float16 scaled by 0.95": ("float16", 1024, scaled(0.95)),
    "float16 without the sum's tail": ("float16", 1024, {"skipped": 8}),
    "float32 without the last term": ("float32", 1024, {"skipped": 1}),
    "float32 with one wrong element": ("float32", 64, zero_where(lambda i, j: i + j == 30)),
    "int32 without the last term": ("int32", 64, {"skipped": 1}),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_a_fault_in_a_kernel_is_caught(fault, target, tmp_path, monkeypatch):
    dtype, depth, change = KERNEL_FAULTS[fault]
    workload, machine = read_workload(product(dtype, depth), target), TargetMachine(target)
    export(workload, None, machine, tmp_path / "sound.so", {})
    faulty = tvm.tirx.build(product(dtype, depth, **change), target)
    monkeypatch.setattr(writing, "compile_module", lambda *_: faulty)
    with pytest.raises(tvm_droplet.TuningError, match="is wrong"):
        export(workload, None, machine, tmp_path / "faulty.so", {})


def test_a_sum_in_another_order_passes_in_bfloat16(target, tmp_path, monkeypatch):
    a, b = te.placeholder((16, 1024), "bfloat16", "a"), te.placeholder((1024, 16), "bfloat16", "b")
    k = te.reduce_axis((0, 1024), "k")
    out = te.compute((16, 16), lambda i, j: te.sum(a[i, 1023 - k] * b[1023 - k, j], axis=k), "out")
    backwards = tvm.tirx.build(te.create_prim_func([a, b, out]), target)
    monkeypatch.setattr(writing, "compile_module", lambda *_: backwards)
    workload = read_workload(product("bfloat16", 1024), target)
    export(workload, None, TargetMachine(target), tmp_path / "backwards.so", {})
    assert (tmp_path / "backwards.so").exists()
