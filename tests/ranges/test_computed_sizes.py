"""Ranges through recurrent layers, and sizes that are products, remainders or rounded floats."""

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import parsed
from tvm import relax

from tvm_droplet.shapes.tables import staircase


def test_a_recogniser_of_any_width_and_batch(compare):
    model = parsed(
        """(float[batch, 1, 4, width] image) => (float[] y, float[] last) {
            a = Conv<strides = [1, 2], pads = [0, 1, 0, 1]>(image, w)
            b = MaxPool<kernel_shape = [1, 2], strides = [1, 2]>(a)
            c = Squeeze(b, third)  steps = Transpose<perm = [2, 0, 1]>(c)
            y, last = LSTM<hidden_size = 4, direction = "bidirectional">(steps, wx, wh)
        }""",
        **{"w": (8, 1, 4, 3), "third": [2], "wx": (2, 16, 8), "wh": (2, 16, 4)},
    )
    compare(model, {"batch": "1..3", "width": "4..90"}, (1, 4), (2, 23), (3, 89))


def test_windows_a_relative_shift_and_a_size_from_floats(compare):
    model = parsed(
        """(float[n, 3] x) => (float[] windows, float[] shifted, float[] kept) {
            n1 = Shape<end = 1>(x)  over = Mod(n1, four)  lack = Sub(four, over)
            more = Mod(lack, four)  pads = Concat<axis = 0>(none, none, more, none)
            whole = Pad(x, pads)  cut = Reshape(whole, by_four)  windows = Softmax<axis = 1>(cut)

            t = Transpose(x)  scores = MatMul(x, t)  wider = Pad(scores, left)  n2 = Add(n1, one)
            turned = Concat<axis = 0>(n2, n1)  skew = Reshape(wider, turned)
            shifted = Slice(skew, one, n2)

            real = Cast<to = 1>(n1)  part = Mul(real, share)  up = Ceil(part)
            end = Cast<to = 7>(up)  kept = Slice(x, none, end)
        }""",
        **{"four": [4], "none": [0], "one": [1], "by_four": [-1, 4, 3], "left": [0, 1, 0, 0]},
        share=np.float32([0.75]),
    )
    compare(model, {"n": "1..40"}, (1,), (6,), (20,), (39,))


@given(st.integers(0, 9), st.integers(-9, 9), st.integers(1, 9))
def test_a_staircase_is_found_again(a, b, c):
    xs = np.arange(3, 60)
    found_a, found_b, found_c = staircase(xs, (a * xs + b) // c)
    assert ((found_a * xs + found_b) // found_c == (a * xs + b) // c).all()


@pytest.mark.parametrize("ys", [[0, 1, 4, 9, 16], [0, 1, 0, 1, 0]])
def test_no_staircase_is_made_up(ys):
    assert staircase(np.arange(5), np.array(ys)) is None


def test_a_relax_module_with_a_second_public_function(compile_library):
    builder, kind = relax.BlockBuilder(), relax.TensorType((tvm.ir.Var("n", "int64"), 2), "float32")
    with builder.function("double", [a := relax.Var("a", kind)]):
        double = builder.emit_func_output(relax.op.add(a, a))
    with builder.function("main", [x := relax.Var("x", kind)]):
        builder.emit_func_output(double(relax.op.add(x, x)))
    library = compile_library(builder.get(), shapes={"n": "1..5"})
    assert library(np.ones((3, 2), "float32")).tolist() == [[4, 4]] * 3
