"""Decoders' files need no flags."""

import json
import logging

import numpy as np
import onnx
import pytest
from decoder_fixtures import (
    CONTEXT,
    NEW,
    PAST,
    Builder,
    genai_decoder,
    optimum_decoder,
    speech_decoder,
    whole_logits,
)

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.runtime.carried import GROWS, KEPT, REPLACED


def ranges_of(model):
    return {x.name: (x.least, x.most) for x in model.dimensions}


def saved(model, folder, name=None, settings=None):
    onnx.save(model, folder / "model.onnx")
    if name:
        (folder / name).write_bytes(settings)
    return folder / "model.onnx"


@pytest.mark.parametrize("make", [genai_decoder, optimum_decoder])
def test_it_finds_the_sizes_and_says_so(make, caplog):
    with caplog.at_level(logging.INFO):
        model = read_onnx(make(), {}, {})
    assert ranges_of(model) == {NEW: (1, CONTEXT), PAST: (0, CONTEXT - 1)}
    assert model.inputs[-1].shape[-1] == 16 and model.carried.takes_chunks
    assert [link.kind for link in model.carried.links] == [GROWS] * 2
    assert f"{PAST}=0..47" in caplog.text and "'attention_mask'" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("genai_config.json", json.dumps({"model": {"context_length": 20}}).encode("utf-8-sig")),
        ("config.json", json.dumps({"max_position_embeddings": 20}).encode("utf-16")),
    ],
)
def test_the_settings_beside_the_file_limit_the_context(name, settings, tmp_path):
    assert ranges_of(read_onnx(saved(optimum_decoder(), tmp_path, name, settings), {}, {}))[
        PAST
    ] == (0, 19)


def test_damaged_settings_are_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*genai_config\.json"):
        read_onnx(saved(genai_decoder(), tmp_path, "genai_config.json", b'{"model": '), {}, {})


def test_the_users_sizes_win():
    model = read_onnx(genai_decoder(), {PAST: "0..9"}, {"input_ids": np.int64([[1, 2, 3]])})
    assert ranges_of(model)[PAST] == (0, 9) and model.carried.context(model.dimensions) == 10
    fixed = read_onnx(genai_decoder(), {PAST: 5, NEW: 1}, {})
    assert not fixed.dimensions and fixed.carried is None


@pytest.mark.parametrize("batch", ["1..4", 2])
def test_a_batch_of_which_onnx_runtime_takes_only_one_token_after_a_past(batch):
    model = read_onnx(genai_decoder(), {"batch": batch, NEW: "1..8"}, {})
    assert model.carried.takes_chunks == (batch == "1..4")


def test_a_model_that_merely_concatenates_is_no_decoder():
    g = Builder()
    g.Concat("a", g.Relu("b"), axis=0, out=["present"])
    model = read_onnx(g.model({"a": ["batch", 8], "b": ["batch", 8]}, ["present"]), {}, {})
    assert not model.dimensions and model.carried is None
    g = Builder()
    g.Concat("text", "image", axis=1, out=["both"])
    with pytest.raises(InputError, match="give their sizes"):
        read_onnx(g.model({"text": [1, "n", 8], "image": [1, "m", 8]}, ["both"]), {}, {})


def test_no_chunks_where_a_position_sees_later_ones():
    assert not read_onnx(optimum_decoder(is_causal=False), {}, {}).carried.takes_chunks


def test_no_chunks_where_a_long_call_takes_another_branch():
    g, sides = Builder(), {}
    for side, factor in ("then_branch", 2), ("else_branch", 1):
        inner = Builder(prefix=side)
        sides[side] = inner.graph({}, [inner.Mul("x", np.float32(factor))])
    total = g.Gather(g.Shape(g.Concat("past", "x", axis=1, out=["present"])), 1)
    g.If(g.Greater(total, 100), out=["y"], **sides)
    model = g.model({"x": [1, "new", 4], "past": [1, "old", 4]}, ["y", "present"])
    assert not read_onnx(model, {}, {}).carried.takes_chunks
    assert read_onnx(model, {"old": "0..50", "new": "1..8"}, {}).carried.takes_chunks


@pytest.mark.parametrize("form", ["plain", "by the length", "by the last position", "two tables"])
def test_no_chunks_where_a_long_call_has_other_rotary_angles(form):
    g = Builder()
    total = g.Gather(g.Shape(g.Concat("past", "x", axis=1, out=["present"])), 1)
    end = total if form in ("plain", "by the length") else g.ReduceMax("position_ids", keepdims=0)
    is_long = g.Greater(end, 100)
    if form == "two tables":
        turn = g.Gather(g.Where(is_long, g.weights(128, 4), g.weights(128, 4)), "position_ids")
    else:
        rate = g.weights(4) if form == "plain" else g.Where(is_long, g.weights(4), g.weights(4))
        turn = g.Cos(g.Mul(g.Cast(g.Unsqueeze("position_ids", [2]), to=1), rate))
    g.Mul("x", turn, out=["y"])
    inputs = {"x": [1, "new", 4], "position_ids": ([1, "new"], "int64"), "past": [1, "old", 4]}
    model = read_onnx(g.model(inputs, ["y", "present"]), {"old": "0..127", "new": "1..8"}, {})
    assert model.carried.takes_chunks == (form == "plain")


def test_the_three_files_of_a_speech_decoder(tmp_path):
    settings = json.dumps({"max_source_positions": 21}).encode()
    forms = {
        form: read_onnx(saved(speech_decoder(form), tmp_path, "config.json", settings), {}, {})
        for form in ("first", "with past", "merged")
    }
    assert ranges_of(forms["first"]) == {NEW: (1, CONTEXT)} and forms["first"].carried is None
    assert [link.kind for link in forms["with past"].carried.links] == [GROWS] * 2 + [KEPT] * 2
    assert [link.kind for link in forms["merged"].carried.links] == [GROWS] * 2 + [KEPT] * 3


def test_a_pair_that_only_the_user_knows():
    g = Builder()
    g.Add("x", "level", out=["total"])
    g.ReduceSum("total", out=["sum"])
    model = g.model({"x": [3], "level": [3]}, ["sum", "total"])
    assert read_onnx(model, {}, {}).carried is None
    (link,) = read_onnx(model, {}, {}, state={"level": "total"}).carried.links
    assert (link.kind, link.input, link.output) == (REPLACED, 1, 1)
    with pytest.raises(InputError, match="cannot pass 'sum' back as 'level'"):
        read_onnx(model, {}, {}, state={"level": "sum"})
    with pytest.raises(InputError, match="'totl', which is no output"):
        read_onnx(model, {}, {}, state={"level": "totl"})


def test_a_cache_that_changes_its_past_gets_no_state():
    g = Builder()
    g.Concat(g.Neg("past"), "x", axis=1, out=["present"])
    model = g.model({"x": [1, 1, 4], "past": [1, "past_length", 4]}, ["present"])
    assert read_onnx(model, {}, {}).carried is None


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"local_window_size": 5, "softcap": 3.0, "rotary_interleaved": 1}, 1e-4),
        ({"bits": 4, "dtype": "float16"}, 5e-2),
    ],
    ids=["a window and a cap", "four bits in float16"],
)
def test_other_forms(options, error, compile_library, caplog):
    model, tokens = genai_decoder(**options), np.arange(20)[None]
    library, expected = compile_library(model), whole_logits(model, tokens)
    state = library.new_state()
    parts = [library.run({"input_ids": x}, state=state)[0] for x in np.hsplit(tokens, [12, 13, 16])]
    np.testing.assert_allclose(np.hstack(parts), expected, atol=error * np.abs(expected).max())
    assert "the model keeps" not in caplog.text


def test_a_first_prompt_counts_on_from_its_first_position(compile_and_compare):
    g, angles = Builder(), np.outer(np.arange(64), 0.5 ** np.arange(8)).astype("float32")
    operands = (
        "x",
        "",
        "",
        "",
        "",
        np.int32([7, 7]),
        np.int32(8),
        np.cos(angles),
        np.sin(angles),
        "at",
    )
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "domain": "com.microsoft"}
    g.GroupQueryAttention(*operands, out=["y", "k", "v"], **settings)
    model = g.model({"x": [2, 8, 64], "at": ([2, 8], "int64")}, ["y", "k"])
    compile_and_compare(model, inputs={"at": np.arange(32, 0, -2).reshape(2, 8)})


def test_a_total_length_that_is_an_input(compile_library):
    g = Builder()
    operands = "x", "", "", "keys", "values", "last", "total"
    g.GroupQueryAttention(
        *operands, out=["y", "k", "v"], num_heads=2, kv_num_heads=1, domain="com.microsoft"
    )
    inputs = {"x": [1, 1, 64], "keys": [1, 1, 5, 16], "values": [1, 1, 5, 16]}
    model = g.model(inputs | {"last": ([1], "int32"), "total": ([], "int32")}, ["y", "k", "v"])
    lengths = {"last": np.int32([5]), "total": np.array(6, "int32")}
    library = compile_library(model, inputs=lengths)
    feeds = {name: np.ones(shape, "float32") for name, shape in inputs.items()} | lengths
    np.testing.assert_allclose(library.run(feeds)[0], 1, atol=1e-5)
    with pytest.raises(InputError, match="total_sequence_length"):
        library.run(feeds | {"total": np.array(5, "int32")})


def test_the_prompt_and_the_token_are_tuned_apart(tmp_path, warm_workers):
    result = tvm_droplet.tune(genai_decoder(4), trials=24, work_dir=tmp_path, progress=False)
    tried = {task.name for task in result.tasks if task.trials}
    for kernel in "byte_matmul", "attention":
        assert any(name.startswith(kernel) and f"{NEW}=1," in name for name in tried)
        assert any(name.startswith(kernel) and f"{NEW}=24," in name for name in tried)
    result.export(tmp_path / "model.so")
    assert result.trials == 24 and not result.failed_trials and not result.unchecked
