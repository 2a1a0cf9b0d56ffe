import pytest
from random_graphs import assert_right, ranged_graph

SHORT_TILES, REFLECTED_PRODUCERS, NAN_IN_A_MAXIMUM = (1145, 1686), (1553, 1621), 1581
TWO_SPELLINGS_OF_A_SIZE = 13


@pytest.mark.parametrize("seed", [*range(24), *SHORT_TILES, *REFLECTED_PRODUCERS, NAN_IN_A_MAXIMUM])
def test_a_random_graph_agrees_with_onnx_runtime(seed, tmp_path):
    assert_right(seed, tmp_path)


@pytest.mark.parametrize("seed", [0, 1, 2, TWO_SPELLINGS_OF_A_SIZE])
def test_a_random_graph_with_a_range_agrees_too(seed, tmp_path, caplog):
    assert_right(seed, tmp_path, ranged_graph)
    assert "the model keeps" not in caplog.text
