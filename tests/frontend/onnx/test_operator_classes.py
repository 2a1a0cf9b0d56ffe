"""What an operator does decides how a model is computed and checked, and its name does not."""

import onnx
import pytest

from tvm_droplet.frontend.onnx import operators
from tvm_droplet.frontend.onnx.ops.node import CONVERTERS, STOCK
from tvm_droplet.frontend.onnx.read import read_onnx

ROUNDS = "s = Constant<value = float {0.1}>()  q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)"


@pytest.mark.parametrize(
    ("name", "body", "is_quantised"), [("Quantile", "y = Tanh(x)", False), ("Steps", ROUNDS, True)]
)
def test_a_function_is_quantised_by_its_body(name, body, is_quantised):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        main (float[8] x) => (float[8] y) {{ y = own.{name}(x) }}
        <domain: "own", opset_import: ["": 17]>
        {name} (x) => (y) {{ {body} }}"""
    )
    assert read_onnx(model, {}, {}).reference.tolerance.is_quantised == is_quantised


def test_no_listed_operator_is_misspelt():
    known = {*CONVERTERS, *STOCK, *(schema.name for schema in onnx.defs.get_all_schemas())}
    assert known >= operators.WIDENED | operators.QUANTISING | operators.RANDOM


def test_no_quantising_converter_is_left_out():
    assert {name for name in CONVERTERS if name.startswith("QLinear")} <= operators.QUANTISING
