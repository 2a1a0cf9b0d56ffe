"""Models that are compiled only in part, compared with ONNX Runtime on the whole."""

from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
from model_fixtures import parsed
from session_fixtures import normal, perceptron

import tvm_droplet
from tvm_droplet.errors import InputError
from tvm_droplet.parts import timing
from tvm_droplet.parts.agreement import error_between
from tvm_droplet.parts.building import Builder
from tvm_droplet.runtime.deployed import NativeEngine

W, V = normal(16, 16) / 4, normal(16, 16, seed=1) / 4


def session_for(model, *calls, names=None, **options):
    """It has answered these calls as ONNX Runtime does."""
    if all(x.domain != "ai.onnx.ml" for x in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    ours = tvm_droplet.InferenceSession(model.SerializeToString(), **options)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in calls:
        assert error_between(ours.run(names, feeds), theirs.run(names, feeds)) < 1e-5
    return ours


def kinds(session):
    return ["ours" if x.is_compiled else "theirs" for x in session._keeper.stages.plan.stages]


def test_a_size_that_depends_on_data_is_a_range_of_the_next_part(compiler):
    model = parsed(
        """(float[40, 16] x) => (float[?, 16] y, int64[1, ?] rows) {
            h = MatMul(x, w)  score = ReduceSum <keepdims = 0> (h, one)
            is_kept = Greater(score, zero)  rows = NonZero(is_kept)  flat = Squeeze(rows, first)
            kept = Gather(h, flat)  g = MatMul(kept, v)
            shape = Shape(kept)  ones = ConstantOfShape <value = float[1] {1}> (shape)
            y = Add(g, ones) }""",
        **{"w": W, "v": V, "zero": np.float32(0), "one": np.array([1]), "first": np.array([0])},
    )
    calls = [{"x": normal(40, 16, seed=seed)} for seed in range(8)]
    with patch.object(NativeEngine, "rest", autospec=True, side_effect=NativeEngine.rest) as rest:
        session = session_for(model, *calls)
        assert rest.call_count >= 2 * len(calls)
    assert kinds(session) == ["ours", "theirs", "ours"] and len(compiler.requests) <= 2
    assert "(NonZero) has a shape that depends on data" in session.report()
    assert "for axis0=1.." in session.report()


def test_noise_stays_random_between_two_parts(compiler):
    model = parsed(
        """(float[n, 16] x, float[1] scale) => (float[n, 16] y) {
            h = MatMul(x, w)  noise = RandomNormalLike(h)  scaled = Mul(noise, scale)
            g = Add(h, scaled)  y = MatMul(g, v) }""",
        w=W,
        v=V,
    )
    noisy = {"x": normal(5, 16), "scale": np.ones(1, "float32")}
    session = session_for(model)
    assert not np.array_equal(session.run(None, noisy), session.run(None, noisy))
    assert kinds(session) == ["ours", "theirs", "ours"]
    session_for(model, *({"x": normal(n, 16), "scale": np.zeros(1, "float32")} for n in (3, 11)))
    assert len(compiler.requests) == 1


def test_texts_and_maps_and_unknown_operators_go_around_a_part(compiler):
    model = parsed(
        """(string[n] words, float[n, 16] x) => (seq(map(int64, float)) scores, string[n] again) {
            ids = ai.onnx.ml.CategoryMapper
                <cats_strings = ["a", "b"], cats_int64s = [1, 2], default_int64 = 0> (words)
            scaled = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (x)
            rows = Gather(w, ids)  h = Add(rows, scaled)  g = MatMul(h, v)  p = Softmax(g)
            scores = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (p)
            again = Identity(words) }""",
        w=W,
        v=V[:, :2].copy(),
    )
    model.graph.node.reverse()  # ONNX Runtime takes any order
    words = np.array(["b", "a", "z", "b"], object)
    session = session_for(model, *({"words": words[:n], "x": normal(n, 16)} for n in (3, 4)))
    assert kinds(session) == ["theirs", "ours", "theirs"] and len(compiler.requests) == 1


def test_a_part_that_is_not_faster_is_left_until_calls_are_far_larger(compiler):
    compiler.ours = lambda _: 0.99
    session = session_for(perceptron(), {"x": normal(2, 16)}, {"x": normal(30, 16)})
    assert (
        kinds(session) == ["theirs"] and "compiled, it takes 990 ms against 1 s" in session.report()
    )
    compiler.ours = lambda _: 0.5
    session.run(None, {"x": normal(40, 16)})
    assert kinds(session) == ["ours"] and len(compiler.requests) == 2


def test_calls_that_are_too_small_to_gain_go_to_onnx_runtime(compiler):
    compiler.ours = lambda call: 0.5 if len(call.args[0]["x"]) >= 16 else 2.0
    session = session_for(perceptron(), {"x": normal(64, 16)})
    with patch.object(
        NativeEngine, "__call__", autospec=True, side_effect=NativeEngine.__call__
    ) as ours:
        for rows in 1, 15, 16, 64:
            session.run(None, {"x": normal(rows, 16)})
    assert [len(call.args[1][0]) for call in ours.call_args_list] == [16, 64]


def test_a_model_of_microseconds_is_called_with_nothing_in_between(compiler):
    compiler.rough_secs = 1e-5
    session = session_for(perceptron(), {"x": normal(2, 16)})
    assert isinstance(session.run.__self__, onnxruntime.InferenceSession)


def test_a_part_that_fails_its_check_is_halved(compiler):
    text = "(float[3, 16] x) => (float[3, 16] y) { h = MatMul(x, w)  g = Erf(h)  y = MatMul(g, v) }"
    read = Builder.read

    def failing(builder, piece, *arguments):
        if "g" in (x for at in piece.own for x in builder._graph.nodes[at].output):
            raise InputError("it is wrong")
        return read(builder, piece, *arguments)

    with patch.object(Builder, "read", failing):
        session = session_for(parsed(text, w=W, v=V), {"x": normal(3, 16)})
    assert kinds(session) == ["theirs", "ours"] and "it is wrong" in session.report()


def test_an_early_part_is_given_back_if_the_rest_magnifies_its_last_bits(compiler):
    model = parsed(
        """(float[8, 1024] x) => (float[8, 16] y) {
            h = MatMul(x, w)  large = ai.onnx.ml.Scaler <offset = [0.0], scale = [1e6]> (h)
            phase = Sin(large)  y = MatMul(phase, v) }""",
        w=normal(1024, 16),
        v=V,
    )
    session = session_for(model, {"x": normal(8, 1024)})
    assert kinds(session) == ["theirs", "ours"] and "magnifies" in session.report()


def test_padding_is_skipped_only_for_the_outputs_that_cannot_tell(compiler):
    model = parsed(
        """(int64[b, n] ids, int64[b, n] mask) => (float[b, 16] pooled, float[b, 16] mean,
                float[b, n, 16] states, float[b, 16] largest) {
            rows = Gather(w, ids)  states = MatMul(rows, v)
            kept = Cast <to = 1> (mask)  weights = Unsqueeze(kept, two)
            masked = Mul(states, weights)
            largest = ReduceMax <keepdims = 0> (states, one)
            pooled = ReduceSum <keepdims = 0> (masked, one)
            mean = ReduceMean <keepdims = 0> (masked, one) }""",
        **{"w": W, "v": V, "one": np.array([1]), "two": np.array([2])},
    )
    ids = np.random.default_rng(0).integers(16, size=(4, 90))
    mask = (np.arange(90) < np.array([[3], [80], [5], [4]])).astype("int64")
    holes, empty = mask.copy(), mask.copy()
    holes[1, 10:70], empty[2] = 0, 0
    calls = [{"ids": ids, "mask": x} for x in (mask, holes, empty, 2 * mask)]
    warm_up = {"ids": 0 * ids, "mask": 0 * ids + 1}  # on which no output could tell
    session = session_for(model, warm_up, *calls, names=["pooled"])
    assert session._keeper.stages.plan.padding.outputs == ["pooled"]
    session_for(model, *calls)
    with patch.object(
        NativeEngine, "__call__", autospec=True, side_effect=NativeEngine.__call__
    ) as ours:
        session.run(["pooled"], calls[0])
    assert sorted(call.args[1][0].shape for call in ours.call_args_list) == [(1, 80), (3, 5)]


def test_a_tolerance_is_tuned_for_and_holds_on_the_examples(compiler, warm_workers):
    model, calls = perceptron(8), [{"x": normal(8, 16, seed=seed)} for seed in range(2)]
    with patch.object(
        Builder, "library_of", autospec=True, side_effect=Builder.library_of
    ) as build:
        session = tvm_droplet.InferenceSession(
            model.SerializeToString(), inputs=calls, tolerance=1e-2, time_limit=1
        )
    assert build.call_args.args[2:] == (1, 1e-2) and kinds(session) == ["ours"]
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    assert all(error_between(session.run(None, x), theirs.run(None, x)) <= 1e-2 for x in calls)


@pytest.mark.parametrize(
    ("ours", "is_won"), [([3, 1, 1, 3, 1, 1, 1], True), ([1, 3, 3, 3, 3], False)]
)
def test_timing_goes_on_until_one_side_leads(ours, is_won):
    readings = iter(ours)
    with patch.object(timing, "block", lambda sample, *_, **__: [sample.args[0]()]):
        assert timing.compared(lambda: next(readings), lambda: 2, 1.0).is_won == is_won
    assert next(readings, None) is None
