"""ONNX files as users have them."""

import logging

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from tvm_droplet.errors import InputError
from tvm_droplet.frontend.onnx.file import load_onnx
from tvm_droplet.frontend.onnx.inputs import inputs_of
from tvm_droplet.tuner.reading import read_workload


@pytest.fixture
def dense(make_model):
    return make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [2, 80]}, {"w": (80, 16)})


@pytest.fixture
def with_external_data(dense, tmp_path):
    path = tmp_path / "modèle léger" / "a b.onnx"
    path.parent.mkdir()
    onnx.save(dense, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.fixture
def text_graph(make_model):
    inputs = {"ids": (["batch", "tokens"], "int64"), "mask": ["batch", "tokens"]}
    return make_model([], inputs).graph


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04archive/data.pkl", "zip archive"),
        (b"name,score\nanna,3\n", "not an ONNX model"),
    ],
)
def test_other_files_are_recognised(content, reason, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        load_onnx(tmp_path / "model.onnx")


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize("kept", [2, 500, -6, -1])
def test_a_truncated_file(kept, dense, tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense.SerializeToString()[:kept])
    with pytest.raises(InputError, match="truncated"):
        load_onnx(tmp_path / "model.onnx")


def test_external_data_under_an_accented_path(with_external_data, compile_and_compare):
    assert list(compile_and_compare(with_external_data)) == ["a b"]


def test_large_external_weights_stay_out_of_the_protobuf(with_external_data, compile_and_compare):
    assert load_onnx(with_external_data).ByteSize() < 1000
    compile_and_compare(with_external_data, outputs=["y"])  # a cut is a model in memory


def test_missing_external_data(with_external_data):
    with_external_data.with_name("weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin, which is missing"):
        load_onnx(with_external_data)


def test_truncated_external_data(with_external_data):
    with_external_data.with_name("weights.bin").write_bytes(b"\0" * 16)
    with pytest.raises(InputError, match="external data"):
        load_onnx(with_external_data)


def test_external_data_that_is_an_lfs_pointer(with_external_data):
    with_external_data.with_name("weights.bin").write_text("version https://git-lfs.github.com/")
    with pytest.raises(InputError, match=r"weights\.bin, which is a Git LFS pointer"):
        load_onnx(with_external_data)


def test_links_into_a_download_cache(with_external_data, tmp_path, compile_and_compare):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    data = with_external_data.with_name("weights.bin")
    data.symlink_to(data.rename(blobs / "0a"))
    with pytest.raises(InputError, match="a link to another folder; copy"):
        load_onnx(with_external_data)
    with_external_data.symlink_to(with_external_data.rename(blobs / "0b"))
    compile_and_compare(with_external_data)


def test_external_data_as_other_tools_leave_it(make_model, tmp_path, compile_library):
    """With a second hard link, without lengths, and of a Constant node in a download cache."""
    w, bias = np.arange(12, dtype="float32").reshape(3, 4), np.float32([1, 2, 3, 4])
    nodes = [
        node("Constant", [], ["bias"], value=onnx.numpy_helper.from_array(bias, "bias")),
        node("Gemm", ["x", "w", "bias"], ["y"]),
    ]
    model, blobs = make_model(nodes, {"x": [1, 3]}, {"w": w}), tmp_path / "blobs"
    blobs.mkdir()
    onnx.external_data_helper.convert_model_to_external_data(model, True, "data", 0, True)
    onnx.external_data_helper.write_external_data_tensors(model, str(blobs))
    for tensor in model.graph.initializer[0], model.graph.node[0].attribute[0].t:
        assert tensor.external_data.pop().key == "length"
    (blobs / "0a").write_bytes(model.SerializeToString())
    (blobs / "backup").hardlink_to(blobs / "data")
    (tmp_path / "data").symlink_to((blobs / "data").rename(blobs / "0b"))
    (tmp_path / "model.onnx").symlink_to(blobs / "0a")
    x = np.float32([[1, 0, -1]])
    np.testing.assert_array_equal(compile_library(tmp_path / "model.onnx")(x), x @ w + bias)


def test_a_weight_that_is_listed_as_an_input_becomes_one_when_it_is_named(dense, compile_library):
    dense.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [80, 16]))
    library = compile_library(dense, shapes={"w": (80, 16)})
    assert (library(np.ones((2, 80), "float32"), np.ones((80, 16), "float32")) == 80).all()


def test_weights_listed_as_inputs_are_not_asked_for(dense, compile_and_compare):
    dense.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [80, 16]))
    dense.ir_version = 3
    dense.opset_import[0].version = 8
    assert compile_and_compare(dense)(np.ones((2, 80), "float32")).shape == (2, 16)


def test_odd_names_and_several_outputs_are_kept(make_model, compile_and_compare):
    nodes = [node("Sub", ["input.1", "0"], ["z:0"]), node("Less", ["0", "input_1"], ["a/b"])]
    inputs = {"input.1": [3], "0": [3], "input_1": [3], "unused": [1]}
    outputs = {"z:0": "float32", "a/b": "bool"}
    library = compile_and_compare(make_model(nodes, inputs, outputs=outputs))
    arrays = {name: np.full(inputs[name], i, "float32") for i, name in enumerate(inputs)}
    difference, less = library.run(dict(reversed(arrays.items())))
    assert (difference.tolist(), less.tolist()) == ([-1] * 3, [True] * 3)


@pytest.mark.parametrize("batch", ["N", None, -1])
def test_a_dynamic_batch_becomes_one(batch, make_model, target, caplog):
    with caplog.at_level(logging.INFO):
        workload = read_workload(make_model([node("Abs", ["x"], ["y"])], {"x": [batch, 3]}), target)
    assert workload.model.reference.outputs[0].shape == (1, 3)
    assert "dynamic batch size, which becomes 1" in caplog.text


def test_other_dynamic_dimensions_need_a_flag(text_graph):
    with pytest.raises(InputError, match=r"\(tokens\).*--shape ids=1x128 --shape mask=1x128$"):
        inputs_of(text_graph, {}, {})


def test_a_named_dimension_is_given_once_for_all_inputs(text_graph):
    by_flag = inputs_of(text_graph, {"ids": (2, 7)}, {})
    by_array = inputs_of(text_graph, {}, {"mask": np.ones((2, 7), "float32")})
    assert by_flag == by_array
    assert [spec.shape for spec in by_flag[0]] == [(2, 7), (2, 7)]


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ({"idz": (1, 7)}, "no input 'idz'; the inputs are 'ids', 'mask'"),
        ({"ids": (7,)}, "contradicts the file"),
        ({"ids": (1, -1)}, "contradicts the file"),
        ({"ids": (1, 7), "mask": (1, 8)}, "'tokens' is given as both 7 and 8"),
    ],
)
def test_wrong_shapes(shapes, reason, text_graph):
    with pytest.raises(InputError, match=reason):
        inputs_of(text_graph, shapes, {})


def test_a_fixed_size_cannot_be_overridden(dense):
    with pytest.raises(InputError, match=r"4x80 .* contradicts the file, which says \[2, 80\]"):
        inputs_of(dense.graph, {"x": (4, 80)}, {})
