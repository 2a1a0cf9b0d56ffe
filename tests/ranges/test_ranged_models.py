"""Libraries for ranges of sizes, beside ONNX Runtime at sizes that no check has seen."""

import ctypes
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest
import tvm
from model_fixtures import assert_equal_at, parsed
from onnx.helper import make_node
from tvm import relax
from tvm.s_tir import Schedule

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.cli import main
from tvm_droplet.compiler import build, lowering
from tvm_droplet.compiler.passes import forms_for
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.layers.catalogue import layer_of
from tvm_droplet.layers.settings import note_settings
from tvm_droplet.loops.code import Code
from tvm_droplet.measure.profiling import Timing
from tvm_droplet.runtime.deployed import NativeEngine
from tvm_droplet.runtime.snapshot import snapshot_of
from tvm_droplet.shapes.sizes import varies
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner import model_descent
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.model_build import Built
from tvm_droplet.tuner.reading import read_workload


def decoder():
    """A block with a cache and a causal mask, a mean over its tokens, and tied embeddings."""
    table = np.random.default_rng(1).normal(0, 0.2, (2051, 32)).astype("float32")
    return parsed(
        """(int64[batch, sequence] ids, float[batch, total] mask, float[batch, 2, past, 16] cache)
        => (float[] logits, float[] present, float[] pooled) {
            x = Gather(table, ids)
            sizes = Shape(ids)
            split = Concat<axis = 0>(sizes, heads)
            q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
            k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 1, 3]>(k1)
            present = Concat<axis = 2>(cache, k)
            keys = Transpose<perm = [0, 1, 3, 2]>(present)
            scores = MatMul(q, keys)
            old = Shape<start = 2, end = 3>(cache)  first = Squeeze(old)
            all = Shape<start = 2, end = 3>(present)  last = Squeeze(all)
            rows0 = Range(first, last, one)  rows = Unsqueeze(rows0, second)
            columns = Range(zero, last, one)
            is_seen = LessOrEqual(columns, rows)
            bias = Unsqueeze(mask, middle)  causal = Where(is_seen, bias, never)
            masked = Add(scores, causal)  weights = Softmax(masked)
            mixed = MatMul(weights, present)  moved = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Reshape(moved, flat)  sum = Add(joined, x)
            normal = LayerNormalization(sum, scale)
            logits = MatMul(normal, head)
            pooled = ReduceMean<keepdims = 0>(normal, second)
        }""",
        **{"table": table, "head": table.T, "wq": (32, 32), "wk": (32, 32), "scale": (32,)},
        **{"heads": [-1, 16], "flat": [0, 0, 32], "second": [1], "middle": [1, 2]},
        **{"zero": 0, "one": 1, "never": np.float32(-np.inf)},
    )


DECODER = {"ids": ("1..3", "1..40"), "past": "0..50", "total": "past+sequence"}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, warm_workers):
    folder = tmp_path_factory.mktemp("decoder")
    onnx.save(decoder(), folder / "decoder.onnx")
    typical = {"batch": 1, "sequence": [1, 24], "past": 20}
    result = tvm_droplet.tune(
        folder / "decoder.onnx", shapes=DECODER, typical=typical, trials=12, work_dir=folder
    )
    result.export(folder / "model.so")
    return folder, result, tvm_droplet.load(folder / "model.so")


def feeds(batch=1, sequence=2, past=3):
    cache, mask = np.ones((batch, 2, past, 16), "f"), np.zeros((batch, past + sequence), "f")
    return {"ids": np.ones((batch, sequence), "int64"), "mask": mask, "cache": cache}


def test_a_decoder_takes_every_length_with_one_copy_of_its_weights(tuned):
    folder, _, library = tuned
    points = [(1 + n % 3, n, 7 * n % 51) for n in range(1, 41)]
    assert_equal_at(library, folder / "model.so", decoder(), *points, (3, 40, 50), (2, 9, 0))
    table = onnx.numpy_helper.to_array(decoder().graph.initializer[0])
    assert (folder / "model.so").read_bytes().count(table[5, 5].tobytes()) == 1


def test_the_typical_sizes_are_the_tasks_and_their_records_reach_the_library(tuned, monkeypatch):
    folder, result, _ = tuned
    assert {task.name.partition(" at ")[2] for task in result.tasks} == {
        f"batch=1, sequence={n}, past=20" for n in (1, 24)
    }
    replayed, replay = [], build._replayed
    monkeypatch.setattr(build, "_replayed", lambda *x: replayed.append(x[0]) or replay(*x))
    result.export(folder / "again.so", inputs=feeds(2, 6, 0))
    assert len(replayed) >= sum(bool(task.secs) for task in result.tasks) > 0


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (feeds(sequence=41), "dimension 'sequence' is 41 in input 'ids', outside .* 1 to 40"),
        (feeds(batch=0), "dimension 'batch' is 0"),
        (feeds() | {"cache": feeds(2)["cache"]}, "'batch' is 1 in input 'ids', but 2 in .*'cache'"),
        (feeds() | {"mask": feeds(past=4)["mask"]}, r"'past \+ sequence' is 6 in input 'mask'"),
        (feeds() | {"ids": np.ones(2, "int64")}, r"must have the shape \[batch, sequence\]"),
        (feeds() | {"cache": np.ones((1, 3, 3, 16), "f")}, "must have the shape 1x2x3x16"),
        (feeds() | {"ids": np.full((1, 2), 2051)}, "its table has only 2051"),
    ],
)
def test_inputs_that_do_not_fit(tuned, inputs, reason):
    with pytest.raises(InputError, match=reason):
        tuned[2].run(inputs)


def test_it_is_a_library_like_any_other(tuned):
    folder, _, library = tuned
    assert library.get_outputs()[1].shape == ["batch", 2, "past + sequence", 16]
    calls = [feeds(1 + n % 3, 1 + n, 2 * n) for n in range(16)]
    expected = [library.run(call)[0] for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for outputs, logits in zip(pool.map(library.run, calls), expected, strict=True):
            np.testing.assert_array_equal(outputs[0], logits)
    out = np.empty_like(expected[5])
    pickle.loads(pickle.dumps(library)).run(calls[5], out={"logits": out})
    np.testing.assert_array_equal(out, expected[5])
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(folder / "model.so")), tvm.cpu())
    stock = machine["main"](*map(tvm.runtime.tensor, calls[5].values()))
    np.testing.assert_array_equal(stock[0].numpy(), expected[5])


def test_a_deployment_measures_and_refuses_sizes_in_c(tuned):
    folder, result, library = tuned
    path, header, _ = result.deploy(folder / "net")
    assert "net_run_sized(" in header.read_text() and "net_run(" not in header.read_text()
    code, shape = ctypes.CDLL(str(path)), (ctypes.c_int64 * 4)()
    code.net_output.restype, code.net_last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    present = ctypes.c_void_p(code.net_output(1))
    assert code.net_measure(present, (ctypes.c_int64 * 3)(3, 5, 6), shape) == 4 * 3 * 2 * 11 * 16
    assert list(shape) == [3, 2, 11, 16]
    assert code.net_measure(present, (ctypes.c_int64 * 3)(3, 5, 51), None) == -1
    assert b"'past' is 51, outside its range of 0 to 50" in code.net_last_error()
    np.testing.assert_array_equal(tvm_droplet.load(path).run(feeds())[0], library.run(feeds())[0])


def test_bench_profile_and_report_show_latency_against_size(tuned, capsys, monkeypatch):
    from tvm_droplet.measure import libraries, profiling

    monkeypatch.setattr(libraries, "openvino_call", lambda *_, **__: None)
    monkeypatch.setitem(libraries.compare.__kwdefaults__, "duration", 0.05)
    monkeypatch.setitem(profiling.profile_library.__kwdefaults__, "duration", 0.05)
    path, model = (str(tuned[0] / name) for name in ("model.so", "decoder.onnx"))
    main(["bench", path, "--against", model, "--shape", "batch=2", "--shape", "past=0", "--json"])
    points = json.loads(capsys.readouterr().out)["by_size"]
    assert [x["sizes"]["sequence"] for x in points] == [1, 4, 16, 24, 40]
    assert all(x["ratio"] > 0 and x["sizes"]["batch"] == 2 for x in points)
    main(["profile", path])
    assert "along 'past', at batch=1, sequence=1:" in capsys.readouterr().out
    main(["report", str(tuned[0])])
    assert "<td>batch=1, sequence=40, past=20</td>" in (tuned[0] / "report.html").read_text()


def test_a_step_of_the_model_is_judged_at_every_tuned_size(tuned, monkeypatch):
    """The rival is a tenth faster at 24 tokens, and half as fast at one."""

    def in_rounds(clocks, rounds, _):
        is_short = clocks[0].inputs[0].shape[1] == 1
        return [Timing(np.full(rounds, x), None) for x in (1.0, 2.0 if is_short else 0.9)]

    monkeypatch.setattr(model_descent, "in_rounds", in_rounds)
    model = tuned[1]._workload.model
    with snapshot_of(tuned[0] / "model.so") as file:
        engine = NativeEngine(file, None)
    built = Built(
        model, None, SimpleNamespace(engine=engine, inputs=[model.reference.inputs["ids"]])
    )
    assert model_descent._at_all_sizes(built, built, np.ones(6)).tolist() == [1.45] * 6


def images():
    return parsed(
        """(float[n, 3, h, w] x) => (float[] y, float[] features) {
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1)
            b = Conv<pads = [1, 1, 1, 1]>(a, w2)  c = Add(a, b)
            d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
            e = Conv<group = 32, auto_pad = "SAME_UPPER">(d, w3)
            features = Concat<axis = 1>(d, e)
            mean = GlobalAveragePool(features)  y = Flatten(mean)
        }""",
        w1=(32, 3, 3, 3),
        w2=(32, 32, 3, 3),
        w3=(32, 1, 3, 3),
    )


@pytest.fixture
def random_settings(monkeypatch):
    """In place of the records, so that whatever a search may find must serve other sizes too."""
    rng = np.random.default_rng(0)

    def scheduled(name, database, target, experience, func):
        template = layer_of(func, Cpu.of(target))
        settings = {key: x[rng.integers(len(x))] for key, x in template.options.items()}
        return note_settings(Schedule(tvm.IRModule({"main": func})), template, settings).mod["main"]

    monkeypatch.setattr(build, "scheduled_kernel", scheduled)


def test_images_of_any_batch_height_and_width(compare, random_settings):
    model = images()
    # In this order, so that a border which an earlier call has left would show.
    points = (2, 64, 64), (1, 9, 50), (1, 50, 9), (2, 1, 2), (2, 64, 64), (1, 33, 34)
    workload = compare(model, {"x": "1..2x3x1..64x1..64"}, *points, typical={"h": 48, "w": 48})
    assert any(task.name.startswith("winograd") for task in workload.tasks)


def test_a_fused_depthwise_layer_at_any_batch(compare, random_settings):
    model = parsed(
        """(float[n, 8, 13, 11] x) => (float[] y) {
            a = Conv<group = 8, pads = [1, 1, 1, 1]>(x, w1)  b = Relu(a)  y = Conv(b, w2)
        }""",
        w1=(8, 1, 3, 3),
        w2=(20, 8, 1, 1),
    )
    workload = compare(model, {"n": "1..12"}, (2,), (7,), (10,), typical={"n": 4})
    assert workload.tasks[0].name.startswith("depthwise_relu_conv2d")


def unet():
    return parsed(
        """(float[1, 2, h, w] x) => (float[] y) {
            small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            large = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
                (small, , scales)
            size = Shape(x)  smooth = Resize<mode = "linear">(small, , , size)
            both = Add(large, x)  y = Concat<axis = 1>(both, smooth)
        }""",
        scales=np.float32([1, 1, 2, 2]),
    )


def test_a_step_tells_what_divides_a_size(compare, target):
    compare(unet(), {"h": "2..32:2", "w": range(4, 33, 4)}, (6, 12), (30, 28))
    with pytest.raises(InputError, match=r"Add.* needs the sizes .*h // 2.* and h to be equal"):
        read_workload(unet(), target, shapes={"h": "2..32", "w": 8})


def test_operators_on_shapes_and_along_a_range(compare):
    model = parsed(
        """(float[n, m] x, int64[n, 2] at) => (float[] y, float[] z, int64[] size, float[] picked) {
            size = Shape(x)  count = Size(x)  scale = Cast<to = 1>(count)  root = Sqrt(scale)
            soft = Softmax(x)  scaled = Mul(soft, root)
            ones = ConstantOfShape<value = float[1] {1}>(size)  upper = Trilu(ones)
            sum = Add(scaled, upper)  back = Slice(sum, last, start, second, last)
            left, right = Split<axis = 1, num_outputs = 2>(back)
            tail = Slice(x, three, end, first)  tiled = Tile(tail, twice)
            peak = ReduceMax(tiled, second)  z = Expand(peak, wide)
            final = Gather<axis = 1>(x, last)  y = Concat<axis = 1>(right, final, left)
            picked = GatherElements<axis = 1>(x, at)
        }""",
        **{"last": [-1], "start": [-(2**63)], "end": [2**63 - 1], "first": [0], "second": [1]},
        **{"three": [-3], "twice": [2, 2], "wide": [1, 3]},
    )
    compare(model, {"x": "1..9x2..70"}, (2, 7), (8, 8), (3, 9), (4, 64), (5, 69))


def test_padding_scans_and_extremes_along_a_range(compare):
    model = parsed(
        """(float[2, n] x) => (float[] y, int64[] best, float[] top, int64[] places) {
            a = Pad<mode = "reflect">(x, pads)  b = Pad<mode = "edge">(a, pads)
            c = Pad(b, crop, fill)  y = CumSum(c, one)
            best = ArgMax<axis = 1>(x)  top, places = TopK(x, two)
        }""",
        **{
            "pads": [0, 2, 0, 1],
            "crop": [1, -1, 0, 3],
            "fill": np.float32(7),
            "one": 1,
            "two": [2],
        },
    )
    compare(model, {"n": "3..40"}, (4,), (16,), (39,))


def test_norms_and_resizing_of_images_of_any_size(compare):
    model = parsed(
        """(float[n, 4, h, w] x) => (float[] y, float[] half, float[] near, float[] means) {
            a = InstanceNormalization(x, scale, scale)
            b = LayerNormalization<axis = 2>(a, one)
            y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(b, , up)
            half = Resize<mode = "linear">(x, , down)  near = Resize(x, , up)
            pooled = GlobalAveragePool(x)  means = Squeeze(pooled)
        }""",
        **{"scale": (4,), "one": (1, 1), "up": np.float32([1, 1, 2, 1.5])},
        down=np.float32([1, 1, 0.5, 0.5]),
    )
    compare(model, {"x": "2..3x4x2..12x2..12"}, (2, 4, 9), (3, 11, 6))


def test_fused_attention_with_a_cache(compare, make_model, random_settings):
    nodes = [
        make_node("RotaryEmbedding", ["x", "at", "cos", "sin"], ["q"], domain="com.microsoft"),
        make_node("Attention", ["q", "w", "b", "mask"], ["v"], domain="com.microsoft", num_heads=2),
        make_node(
            *("Attention", ["q", "v", "v", "", "past", "past"], ["y", "keys", "values"]),
            **{"is_causal": 1, "q_num_heads": 2, "kv_num_heads": 2},
        ),
    ]
    inputs = {"x": ["b", "n", 16], "mask": (["b", "n"], "int32"), "past": ["b", 2, "p", 8]}
    constants = {"at": np.array([3]), "cos": (32, 4), "sin": (32, 4), "b": (48,)}
    constants["w"] = np.random.default_rng(0).normal(0, 0.1, (16, 48)).astype("float32")
    outputs = dict.fromkeys(["y", "keys", "values"], "float32")
    model = make_model(nodes, inputs, constants, outputs=outputs, opset=23)
    compare(model, {"b": "1..2", "n": "1..12", "p": "1..9"}, (2, 4, 6), (1, 9, 2), typical={"n": 6})


def test_a_quantised_matmul(compare):
    model = parsed(
        """(uint8[n, 32] x) => (int32[] y) { y = MatMulInteger(x, w, zero) }""",
        w=np.random.default_rng(0).integers(-60, 60, (32, 24), "int8"),
        zero=np.uint8(3),
    )
    workload = compare(model, {"n": "1..30"}, (2,), (14,), (25,))
    assert "integer_matmul" in workload.tasks[0].name


def test_a_relax_module_with_a_symbolic_dimension(target, tmp_path):
    x, builder = (
        relax.Var("x", relax.TensorType([tvm.ir.Var("n", "int64"), 16], "float32")),
        relax.BlockBuilder(),
    )
    weight = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.matmul(x, relax.const(weight))))
    workload = read_workload(builder.get(), target, shapes={"n": "2..20:2"})
    export(workload, None, TargetMachine(target), tmp_path / "model.so", {})
    rows = np.ones((14, 16), "float32")
    np.testing.assert_allclose(
        tvm_droplet.load(tmp_path / "model.so")(rows), rows @ weight, atol=1e-5
    )
    fixed = read_workload(builder.get(), target, shapes={"n": 5}).model
    assert fixed.inputs[0].shape == (5, 16) and not fixed.ranges


@pytest.mark.parametrize(
    ("text", "constants", "reason"),
    [
        ("y = Conv(x, w)", {"w": (1, 1, 3)}, "at n=1, an end of a range .*: ONNX Runtime cannot"),
        ("y = Hardmax(x)", {}, "Hardmax.* needs a fixed size"),
        ("y = Reshape(x, s)", {"s": [-1, 2]}, "Reshape.* needs a fixed size"),
    ],
)
def test_what_cannot_have_the_range_is_refused(text, constants, reason, target):
    model = parsed(f"(float[1, 1, n] x) => (float[] y) {{ {text} }}", **constants)
    with pytest.raises(InputError, match=reason):
        read_workload(model, target, shapes={"n": "1..16"})


def test_the_check_finds_code_that_is_wrong_only_where_no_tile_divides(target, monkeypatch):
    """Both ends and the typical size are whole vectors here."""
    in_lanes = Code.in_lanes
    monkeypatch.setattr(
        Code, "in_lanes", lambda code, n: in_lanes(code, n // 8 * 8 if varies([n]) else n)
    )
    model = parsed(
        """(float[1, 1, n, 8] q, float[1, 1, 8, n] k, float[n] mask) => (float[] y) {
            s = MatMul(q, k)  masked = Add(s, mask)  w = Softmax(masked)  y = MatMul(w, q)
        }"""
    )
    read = read_onnx(model, {"n": "16..64"}, {}, typical={"n": 32})
    with pytest.raises(lowering.Unsound, match="with n=37, output 'y' differs"):
        lowering._checked(read, target, forms_for(read.mod, target)[0], None)
