"""Each operator that moves values has one converter, which serves fixed sizes and ranges."""

import numpy as np
import onnx
import onnxruntime
import pytest

END = 2**63 - 1
# The operator, with its attributes, and its operands after x, which is float[n, 6].
CASES = [
    ("Slice", [END], [-END], [0], [-1]),
    ("Slice", [-2, 1], [-100, END], [1, 0], [-3, 2]),
    ("Slice", [4], [0], [-1], [-2]),
    ("Slice", [2], [2], [1], [-1]),
    ("Slice", [0], [END], [0], [1]),
    ("Pad", [1, -2, 0, 3]),
    ("Pad", [0, 2, 0, -7]),
    ('Pad<mode = "reflect">', [2, -1, 1, 3]),
    ('Pad<mode = "edge">', [-1, 2, 3, -2]),
    ('Pad<mode = "wrap">', [1, 2, 2, 4]),
    ("Tile", [2, 3]),
    ("Tile", [1, 0]),
    ("Expand", [2, 1, 1]),
    ("Reshape", [0, -1, 2]),
    ("Flatten<axis = -2>",),
    ("Squeeze",),
    ("Size",),
]


def all_cases():
    lines = ["y0, y1, y2, y3 = Split<axis = 0, num_outputs = 4>(x)"]
    for number, (operator, *operands) in enumerate(CASES, start=4):
        names = [f"c{number}_{position}" for position in range(len(operands))]
        for name, values in zip(names, operands, strict=True):
            lines.append(f"{name} = Constant<value_ints = {values}>()")
        lines.append(f"y{number} = {operator}({', '.join(['x', *names])})")
    outputs = ", ".join(f"y{number}" for number in range(len(CASES) + 4))
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]>
        moves (float[n, 6] x) => ({outputs}) {{ {" ".join(lines)} }}"""
    )


@pytest.mark.parametrize(("given", "rows"), [(11, [11]), ("10..12", [10, 11, 12])])
def test_moves_agree_with_onnx_runtime(compile_library, given, rows):
    model = all_cases()
    library = compile_library(model, shapes={"n": given})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for count in rows:
        inputs = {"x": np.arange(1, count * 6 + 1, dtype="float32").reshape(count, 6)}
        for ours, theirs in zip(library.run(inputs), session.run(None, inputs), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
