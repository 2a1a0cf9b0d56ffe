import pytest
from random_graphs import assert_right


@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph_agrees_with_onnx_runtime(seed, tmp_path):
    assert_right(seed, tmp_path)
