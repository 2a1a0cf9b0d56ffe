"""Convolutions in groups."""

import numpy as np
import pytest
from onnx.helper import make_node as node

from tvm_droplet.frontend.onnx.sessions import reference_outputs
from tvm_droplet.graph.relax_graph import call_counts
from tvm_droplet.tuner.reading import read_workload


def grouped(make_model, image, filters, groups):
    nodes = [
        node("Conv", ["x", "w", "bias"], ["a"], group=groups, pads=[1] * 4),
        node("Relu", ["a"], ["y"]),
    ]
    constants = {"w": (filters, image[1] // groups, 3, 3), "bias": (filters,)}
    return make_model(nodes, {"x": image}, constants)


@pytest.mark.parametrize(("width", "shapes"), [(11, None), ("w", {"w": "1..40"})])
def test_a_nan_stays_in_its_group(width, shapes, make_model, compile_library, target):
    model = grouped(make_model, [2, 16, 5, width], 20, 4)
    assert "grouped_add_relu_1" in call_counts(
        read_workload(model, target, shapes=shapes).model.mod
    )
    x = np.random.default_rng(0).standard_normal((2, 16, 5, 11), "float32")
    x[0, 5, 2, 2] = np.nan
    ours = compile_library(model, shapes=shapes)(x)
    np.testing.assert_allclose(ours, reference_outputs(model, {"x": x})[0], atol=1e-4)
    assert np.isnan(ours).sum() == 5 * 9
