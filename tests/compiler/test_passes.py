"""The front passes, the tasks that they leave, and Relax modules as input."""

import numpy as np
import pytest
import tvm
from onnx.helper import make_node as node
from tvm import relax

from tvm_droplet.compiler import passes
from tvm_droplet.errors import InputError
from tvm_droplet.graph.relax_graph import call_counts
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload


def relax_module(shape, body, *, dataflow=True):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(body(x))
        else:
            result = builder.emit(body(x))
        builder.emit_func_output(result)
    return builder.get()


def test_bias_norm_shortcut_and_activation_join_their_convolution(residual):
    assert list(call_counts(residual.model.mod)) == [
        "pad_1",
        "conv2d_add_relu_1",
        "pad_2",
        "conv2d_add_add_relu_1",
        "pad_3",
        "max_pool2d_1",
        "mean_1",
        "matmul_1",
    ]


def test_tasks_are_the_contractions_in_call_order(residual, target):
    tasks = residual.tasks
    assert [t.name for t in tasks] == [
        "conv2d_add_relu_1",
        "conv2d_add_add_relu_1",
        "matmul_1",
    ]
    first = tasks[0].mod["main"]
    image, weights = (tuple(param.shape) for param in first.params[:2])
    assert image == (1, 3, 14, 14) and weights[1:4] == (3, 3, 3) and weights[0] * weights[4] == 16


def test_the_layout_changes_only_at_the_ends(make_model, target):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("LRN", ["a"], ["b"], size=3),
        node("Concat", ["b", "a"], ["c"], axis=1),
        node("Mul", ["c", "per_channel"], ["d"]),
        node("MaxPool", ["d"], ["e"], kernel_shape=[2, 2]),
        node("LeakyRelu", ["e"], ["f"]),
        node("HardSwish", ["f"], ["g"]),
        node("Conv", ["g", "v"], ["y"]),
    ]
    constants = {"w": (4, 3, 1, 1), "per_channel": (8, 1, 1), "v": (4, 8, 1, 1)}
    workload = read_workload(make_model(nodes, {"x": [1, 3, 6, 6]}, constants), target)
    assert not [name for name in list(call_counts(workload.model.mod))[1:-1] if "transpose" in name]


def test_a_second_import_gives_the_same_workloads(residual_model, residual, target):
    again = read_workload(residual_model, target, seed=5)
    for first, second in zip(residual.tasks, again.tasks, strict=True):
        tvm.ir.assert_structural_equal(first.mod, second.mod)


def test_a_model_without_contractions_offers_its_other_kernels(make_model, target):
    workload = read_workload(make_model([node("Softmax", ["x"], ["y"])], {"x": [4, 8]}), target)
    assert [task.name for task in workload.tasks] == ["softmax_1"]


def test_a_failing_layout_gives_way_to_the_models_own(
    residual_model, compile_and_compare, monkeypatch, caplog
):
    for layouts in passes._CHANNELS_LAST, passes._CHANNELS_LAST_IN_TVM:
        monkeypatch.setitem(layouts, "relax.nn.conv2d", ["NCHW4c", "OIHW4i4o"])
    compile_and_compare(residual_model, falls_back=True)
    assert "keeps its own, slower layout" in caplog.text


@pytest.mark.parametrize("dataflow", [True, False])
def test_a_relax_module_is_fused_and_exported(dataflow, target, tmp_path):
    weight = np.arange(32, dtype="float32").reshape(8, 4) - 16
    mod = relax_module(
        (2, 8),
        lambda x: relax.Tuple([relax.op.nn.relu(relax.op.matmul(x, relax.const(weight))), -x]),
        dataflow=dataflow,
    )
    workload = read_workload(mod, target)
    assert [task.name for task in workload.tasks] == ["matmul_relu_1"]
    export(workload, None, TargetMachine(target), tmp_path / "m.so", {})
    x = np.linspace(-1, 1, 16, dtype="float32").reshape(2, 8)
    product, negated = load(tmp_path / "m.so")(x)
    np.testing.assert_allclose(product, np.maximum(x @ weight, 0), atol=1e-4)
    np.testing.assert_array_equal(negated, -x)


def test_a_relax_batch_norm_folds_into_its_convolution(target):
    def body(x):
        kernel = relax.const(np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4, 1, 1))
        statistics = [relax.const(np.linspace(1, n, 4, dtype="float32")) for n in range(2, 6)]
        conv = relax.op.nn.conv2d(x, kernel)
        return relax.op.nn.batch_norm(conv, *statistics, axis=1, training=False)[0]

    workload = read_workload(relax_module((1, 4, 5, 5), body), target)
    assert [task.name for task in workload.tasks] == ["conv2d_add_1"]


def test_a_symbolic_dimension_is_named(target):
    mod = relax_module((tvm.tirx.Var("N", "int64"), 8), relax.op.nn.relu)
    with pytest.raises(InputError, match=r"dynamic dimensions .N.; give their sizes or ranges"):
        read_workload(mod, target)
