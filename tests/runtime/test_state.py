"""A state gives what one call over the whole sequence gives."""

import copy
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from decoder_fixtures import (
    CONTEXT,
    NEW,
    VOCABULARY,
    Builder,
    genai_decoder,
    optimum_decoder,
    speech_decoder,
    whole_logits,
)
from hypothesis import given
from hypothesis import strategies as st

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.compiler.variants import schedule
from tvm_droplet.program import caches
from tvm_droplet.program.steps import Move, Value, walk
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, CONTEXT))
HEARD = np.random.default_rng(1).standard_normal((1, 21, 32), "float32")
CHUNKS_OF_8 = {NEW: "1..8"}


@pytest.fixture(scope="module")
def exported(target, tmp_path_factory):
    def run(model, **options):
        workload, path = (
            read_workload(model, target, **options),
            tmp_path_factory.mktemp("s") / "m.so",
        )
        assert not export(workload, None, TargetMachine(target), path, {})
        return tvm_droplet.load(path)

    return run


@pytest.fixture(scope="module")
def deployed(target, tmp_path_factory):
    workload = read_workload(genai_decoder(layers=2), target, shapes=CHUNKS_OF_8)
    (library, *_), _ = deploy(
        workload, None, TargetMachine(target), tmp_path_factory.mktemp("d") / "net", []
    )
    return workload, library


@pytest.fixture(scope="module")
def chat(deployed):
    return tvm_droplet.load(deployed[1])


@pytest.fixture(scope="module")
def expected():
    return whole_logits(genai_decoder(layers=2), TOKENS[:1])


@pytest.fixture(scope="module")
def batched(exported):
    return exported(optimum_decoder(), shapes={**CHUNKS_OF_8, "batch": "1..2"})


def logits(library, state, start, stop, rows=1, **options):
    feeds = {"input_ids": TOKENS[:rows, start:stop], **options.pop("feeds", {})}
    (result,) = library.run(feeds, state=state, **options)
    return result


def assert_near(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


ACTIONS = st.tuples(st.sampled_from(["all", "last", "cut", "copy", "reset"]), st.integers(1, 20))


@given(st.lists(ACTIONS, max_size=12))
def test_any_series_of_calls(chat, expected, actions):
    state, length = chat.new_state(), 0
    for action, count in [*actions, ("all", 1)]:
        if action in ("all", "last") and length + count <= CONTEXT:
            ours = logits(chat, state, length, length + count, last_only=action == "last")
            length += count
            assert_near(ours, expected[:, length - (1 if action == "last" else count) : length])
        elif action == "cut":
            state.truncate(length := max(length - count, 0))
        elif action == "copy":
            state, former = copy.deepcopy(state), state
            former.reset()
            logits(chat, former, 30, 40)
        elif action == "reset":
            state.reset()
            length = 0
        assert state.length == length


def test_the_caches_grow_where_attention_reads_them(deployed, target):
    program = schedule(deployed[0].model, None, target).program
    attending = [x for x in program.launches if x.kernel.name.startswith("attention")]
    assert len(attending) == 2 and all(sum(map(bool, x.kernel.places)) == 2 for x in attending)
    # Two for each cache, and one for the last positions, which are all that the last matmul takes.
    assert sum(isinstance(step, Move) for step in walk(program.steps)) == 2 * 4 + 1
    assert program.launches[-1].sizes


def test_a_call_that_fails_leaves_it_as_it_was(chat, expected):
    state = chat.new_state()
    logits(chat, state, 0, 30)
    with pytest.raises(InputError, match="full: it has 30 of 48 positions, and the call brings 19"):
        logits(chat, state, 0, 19)
    with pytest.raises(InputError, match="holds the index 100"):
        chat.run({"input_ids": [[1] * 10 + [VOCABULARY]]}, state=state)
    assert_near(logits(chat, state, 30, 47), expected[:, 30:47])
    assert_near(logits(chat, state, 47, 48), expected[:, 47:])
    with pytest.raises(InputError, match="full: it has 48 of 48"):
        logits(chat, state, 0, 1)
    assert (state.length, state.context) == (48, 48)


def test_caches_pass_between_a_state_and_calls_without_one(chat, expected):
    names = [value.name for value in chat.get_outputs()[1:]]
    held = chat.run(names, {"input_ids": TOKENS[:1, :11]}, state=chat.new_state())
    feeds = {x.replace("present", "past_key_values"): a for x, a in zip(names, held, strict=True)}
    feeds["input_ids"] = TOKENS[:1, 11:14]
    whole = feeds | {"attention_mask": np.ones((1, 14), "int64")}
    assert_near(chat.run(whole)[0], expected[:, 11:14])
    assert_near(*chat.run(["logits"], whole, last_only=True), expected[:, 13:14])
    chat.run(feeds, state=(state := chat.new_state()))
    assert_near(logits(chat, state, 14, 15), expected[:, 14:15])
    with pytest.raises(InputError, match="all of them while the state is empty"):
        chat.run(feeds, state=state)


def test_states_share_a_library_among_threads(chat, expected):
    def talk(prompt):
        state = chat.new_state()
        parts = [logits(chat, state, 0, prompt)]
        return np.hstack(parts + [logits(chat, state, at, at + 1) for at in range(prompt, CONTEXT)])

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(talk, range(1, 13)):
            assert_near(result, expected)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda chat, state: state.truncate(4), "3 positions cannot be cut back to 4"),
        (lambda chat, state: state.truncate(-1), "cannot be cut back to -1"),
        (lambda chat, state: state.truncate(1.5), "whole number"),
        (lambda chat, state: pickle.dumps(state), "cannot be pickled"),
        (lambda chat, state: chat.run({}, state=state), "no array .* 'input_ids'$"),
        (lambda chat, state: chat.run({"ids": [[1]]}, state=state), "no input 'ids'"),
        (lambda chat, state: chat.run({"input_ids": [1]}, state=state), "must have the shape"),
        (lambda chat, state: logits(chat, state, 0, 0), "is 0 .* outside its range"),
        (lambda chat, state: logits(chat, "state", 0, 1), "must come from this library"),
        (
            lambda chat, state: logits(chat, state, 0, 1, feeds={"attention_mask": [[1]]}),
            "but 4|1x4",
        ),
    ],
)
def test_misuse(chat, misuse, message):
    logits(chat, state := chat.new_state(), 0, 3)
    with pytest.raises(InputError, match=message):
        misuse(chat, state)
    assert state.length == 3


def test_it_outlives_its_library(deployed):
    with tvm_droplet.load(deployed[1]) as library:
        logits(library, state := library.new_state(), 0, 3)
    assert state.copy().length == 3
    with pytest.raises(InputError, match="closed"):
        logits(library, state, 0, 1)


def test_from_c(deployed, expected, tmp_path):
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include <string.h>
        #include "net.h"
        static int64_t tokens[48], sizes[NET_DIMENSIONS];
        static float logits[100];
        static int step(net_model *model, net_state *state, int count) {
          const void *inputs[NET_INPUTS] = {tokens + net_state_length(state)};
          void *outputs[NET_OUTPUTS] = {logits};
          sizes[0] = count;
          return net_step(model, state, inputs, outputs, sizes, 1);
        }
        int main(void) {
          net_model *model = net_create(0);
          net_state *first = net_new_state();
          if (!fread(tokens, sizeof tokens, 1, stdin) || step(model, first, 20)) return 1;
          net_state *state = net_copy_state(first);
          net_destroy_state(first);
          if (net_truncate_state(state, 10) || step(model, state, 39) != 2) return 2;
          if (!strstr(net_last_error(), "full")) return 3;
          int64_t kept = tokens[25];
          tokens[25] = 1000; /* in the second chunk */
          if (step(model, state, 20) != 2 || net_state_length(state) != 10) return 4;
          tokens[25] = kept;
          if (step(model, state, 20)) return 5;
          net_destroy_state(state), net_destroy(model);
          return !fwrite(logits, sizeof logits, 1, stdout);
        }""")
    folder = deployed[1].parent
    command = [
        "cc",
        "-Wall",
        "-Werror",
        "main.c",
        deployed[1],
        f"-I{folder}",
        f"-Wl,-rpath,{folder}",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    written = subprocess.check_output([tmp_path / "a.out"], input=TOKENS[0].tobytes())
    assert_near(np.frombuffer(written, "float32"), expected[0, 29])


def test_it_remembers_the_padding_of_a_batch(batched):
    mask = np.ones((2, 20), "int64")
    mask[1, :3] = 0
    expected, state = (
        whole_logits(optimum_decoder(), TOKENS[:, :20], attention_mask=mask),
        batched.new_state(),
    )
    logits(batched, state, 0, 5, rows=2, feeds={"attention_mask": mask[:, :5]})
    assert_near(logits(batched, state.copy(), 5, 20, rows=2), expected[:, 5:])
    assert_near(logits(batched, state, 5, 19, rows=2, last_only=True), expected[:, 18:19])
    with pytest.raises(InputError, match="'batch' is 1, but 2 in the state"):
        logits(batched, state, 19, 20)
    state.reset()
    assert_near(logits(batched, state, 0, 20), expected[:1])
    with pytest.raises(InputError, match="zeros in its part of the mask takes at most 8"):
        logits(batched, batched.new_state(), 0, 20, rows=2, feeds={"attention_mask": mask})


def test_the_callers_positions_count(batched):
    positions = np.arange(40, 20, -1)[None]
    expected = whole_logits(optimum_decoder(), TOKENS[:1, :20], position_ids=positions)
    assert_near(
        logits(batched, batched.new_state(), 0, 20, feeds={"position_ids": positions}), expected
    )


def test_a_merged_decoder_keeps_the_encoders_keys(exported):
    library = exported(
        speech_decoder("merged"), shapes={**CHUNKS_OF_8, "encoder_sequence_length": 21}
    )
    expected = whole_logits(speech_decoder("first"), TOKENS[:1], encoder_hidden_states=HEARD)
    with pytest.raises(InputError, match="does not hold the input 'encoder_hidden_states'"):
        logits(library, state := library.new_state(), 0, 4)
    assert_near(
        logits(library, state, 0, 12, feeds={"encoder_hidden_states": HEARD}), expected[:, :12]
    )
    assert_near(logits(library, state.copy(), 12, 13), expected[:, 12:13])
    state.truncate(0)
    assert_near(logits(library, state, 0, 3, last_only=True), expected[:, 2:3])
    assert_near(logits(library, state, 3, 4), expected[:, 3:4])


def test_a_decoder_with_a_past_starts_from_anothers_caches(exported):
    first, library = speech_decoder("first"), exported(speech_decoder("with past"), shapes={NEW: 1})
    session = onnxruntime.InferenceSession(first.SerializeToString())
    _, *held = session.run(None, {"input_ids": TOKENS[:1, :4], "encoder_hidden_states": HEARD})
    names = [value.name for value in library.get_inputs()[1:]]
    expected, state = (
        whole_logits(first, TOKENS[:1], encoder_hidden_states=HEARD),
        library.new_state(),
    )
    assert_near(
        logits(library, state, 4, 5, feeds=dict(zip(names, held, strict=True))), expected[:, 4:5]
    )
    assert_near(logits(library, state, 5, 6), expected[:, 5:6])


def test_a_stream_through_an_lstm(exported):
    def stream(length):
        g = Builder()
        weights = g.weights(1, 32, 4), g.weights(1, 32, 8)
        h, c = g.Split("memory", n=2, num_outputs=2)
        _, *after = g.LSTM("x", *weights, "", "", h, c, out=["y", "h", "c"], hidden_size=8)
        g.Concat(*after, axis=0, out=["next"])
        return g.model({"x": [length, 1, 4], "memory": [2, 1, 8]}, ["y", "next"])

    library, x = exported(stream(3)), HEARD[0, :9, None, :4]
    session = onnxruntime.InferenceSession(stream(9).SerializeToString())
    expected, _ = session.run(None, {"x": x, "memory": np.zeros((2, 1, 8), "float32")})
    state = library.new_state()
    for _ in range(2):
        parts = [library.run({"x": x[at : at + 3]}, state=state) for at in (0, 3)]
        parts.append(library.run({"x": x[6:]}, state=state.copy()))
        assert_near(np.concatenate([y for (y,) in parts]), expected)
        state.reset()
    with pytest.raises(InputError, match="each call replaces 'memory'"):
        state.truncate(0)
    with pytest.raises(InputError, match="last_only is for a decoder"):
        library.run({"x": x[:3]}, state=state, last_only=True)


def test_a_cache_that_other_kernels_read_too(exported):
    """The past is summed, and the whole is reshaped, so that neither can have gaps."""
    g = Builder()
    cache = g.Concat("past", "x", axis=1, out=["present"])
    before = g.ReduceSum("past", [1])
    g.Add(g.Add("x", before), g.ReduceMax(g.Reshape(cache, [-1]), keepdims=0), out=["y"])
    model = g.model({"x": [2, "new", 4], "past": [2, "old", 4]}, ["y", "present"])
    library, x = (
        exported(model, shapes={"new": "1..4", "old": "0..9"}),
        HEARD[0, :2].reshape(2, 8, 4),
    )
    state = library.new_state()
    library.run({"x": x[:, :4]}, state=state)
    (y,) = library.run({"x": x[:, 4:]}, state=state, last_only=True)
    assert_near(y, x[:, 7:] + x[:, :4].sum(1, keepdims=True) + x.max())
    with pytest.raises(InputError, match="outside its range of 1 to 4"):  # chunks would differ
        library.run({"x": x}, state=library.new_state())


def test_the_check_finds_a_fault_that_only_a_state_shows(target, monkeypatch):
    def without_room(_, value, storage, axis):
        return Value.new(value.shape, value.dtype, storage)

    monkeypatch.setattr(caches._Growth, "_with_room", without_room)
    g = Builder()
    g.ReduceSum(g.Concat("past", "x", axis=1, out=["present"]), [1], out=["y"])
    model = g.model({"x": [2, 1, 4], "past": [2, "old", 4]}, ["y", "present"])
    with pytest.raises(InputError, match="with a state that several calls go on from"):
        read_workload(model, target)


def test_only_the_outputs_that_are_asked_for_are_computed(compile_library, tmp_path):
    """A division by zero would raise."""
    g = Builder("int64")
    g.Div(g.Add("a", "a", out=["double"]), "b", out=["quotient"])
    g.Neg("double", out=["negative"])
    library = compile_library(g.model({"a": [2], "b": [2]}, ["double", "quotient", "negative"]))
    feeds = {"a": [1, 2], "b": [0, 1]}
    assert library.run(["negative"], feeds)[0].tolist() == [-2, -4]
    with pytest.raises(InputError, match="divided by 0"):
        library.run(["quotient"], feeds)
    with pytest.raises(InputError, match="has no state"):
        library.new_state()

    # A library of an earlier release writes all its outputs, and so must be given room for them.
    path = tmp_path / "model.so"
    path.write_bytes(path.read_bytes().replace(b'outputs": true', b'outputs":false'))
    assert tvm_droplet.load(path).run(["negative"], feeds | {"b": [1, 1]})[0].tolist() == [-2, -4]
    with pytest.raises(InputError, match="divided by 0"):
        tvm_droplet.load(path).run(["negative"], feeds)
