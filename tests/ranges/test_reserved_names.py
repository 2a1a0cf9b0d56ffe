"""The compiler keeps facts in variables' names. A user's names that look alike mean nothing."""

import numpy as np
import tvm
from onnx import helper
from tvm import relax, te

from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.frontend.relax import read_relax
from tvm_droplet.graph.instances import CARRIER
from tvm_droplet.graph.origins import name_for, origin_of
from tvm_droplet.shapes.sizes import Variable, vars_of

ROWS = np.arange(12, dtype="float32").reshape(3, 4)


def test_an_input_is_not_taken_for_the_carrier_of_sizes(make_model, compile_library):
    model = make_model([helper.make_node("Neg", [CARRIER], ["y"])], {CARRIER: ["n", 4]})
    np.testing.assert_array_equal(compile_library(model, shapes={"n": "1..4"})(ROWS), -ROWS)


def test_an_input_has_no_origin(make_model):
    name = name_for(["other"])
    model = make_model([helper.make_node("Neg", [name], ["y"])], {name: [4]})
    assert origin_of(read_onnx(model, {}, {}).mod["main"].params[0]) == ""


def test_a_relax_modules_variables_have_only_the_ranges_that_are_given(target):
    name = Variable(number=0, least=1, usual=2, most=4).name
    values = te.placeholder([tvm.ir.Var(name, "int64")])
    kernel = te.create_prim_func([values, te.compute(values.shape, lambda i: -values[i])])
    x = relax.Var("x", relax.TensorType([tvm.ir.Var(name, "int64")], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        negate = builder.add_func(kernel.without_attr("global_symbol"), "negate")
        builder.emit_func_output(builder.emit(relax.call_tir(negate, [x], x.ty)))
    mod = read_relax(builder.get(), target, {}, shapes={name: 9}).mod
    assert list(mod["main"].params[0].ty.shape) == [9] and not vars_of(mod["negate"])
