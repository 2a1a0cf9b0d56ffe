"""`torch.compile` with our backend, compared with PyTorch. `ci/test-torch` runs these."""

from unittest.mock import patch

import numpy as np
import pytest

from tvm_droplet.runtime.deployed import NativeEngine

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def native_calls():
    with patch.object(NativeEngine, "rest", autospec=True) as rest:
        yield rest


def assert_compiled_gives(compiled, module, x, native_calls, **closeness):
    """A first call may be PyTorch's own."""
    compiled(x)
    native_calls.reset_mock()
    torch.testing.assert_close(compiled(x), module(x), **closeness)
    assert native_calls.call_count == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)

    def forward(self, x):
        return {"y": self.norm(self.linear(x)).reshape(x.shape[0] * 2, 8), "rows": x.shape[0] + 1}


def test_dynamic_shapes_take_one_library_and_a_second_start_none(own_cache, native_calls, caplog):
    module = Block()
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(module, backend="tvm_droplet", dynamic=True)
        for rows in 5, 2, 31:
            assert_compiled_gives(
                compiled, module, torch.randn(8, rows).T.contiguous(), native_calls
            )
    assert caplog.text.count("is compiling") == 1 and "leaves" not in caplog.text


@pytest.mark.parametrize("is_numpys", [False, True])
def test_it_follows_weights_that_change_and_gives_up_on_those_that_keep_on(
    is_numpys, compiler, native_calls, caplog
):
    module, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    weight = module[0].weight
    if is_numpys:  # as that of a file, such memory cannot be marked
        weight.data = torch.from_numpy(np.array(weight.numpy()))
    compiled = torch.compile(module, backend="tvm_droplet")
    for change in lambda: None, lambda: weight.data[3, 5].add_(1), lambda: weight[2].add_(1):
        change()
        assert_compiled_gives(compiled, module, x, native_calls)
    for _ in range(2):
        weight.add_(1)
        torch.testing.assert_close(compiled(x), module(x))
    assert len(compiler.requests) == 3 and caplog.text.count("keep changing") == 1


def test_it_follows_weights_that_are_swapped_or_written_through_numpy(compiler, native_calls):
    module, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    weight, bias = module[0].weight, module[0].bias.detach().numpy()
    compiled, own = torch.compile(module, backend="tvm_droplet"), weight.data
    for data in own, torch.randn(8, 8), own:
        weight.data = data
        assert_compiled_gives(compiled, module, x, native_calls)
    bias[3] = 9
    assert_compiled_gives(compiled, module, x, native_calls)
    assert len(compiler.requests) == 3


@pytest.mark.parametrize("masked", [False, -torch.inf])
def test_a_query_that_sees_no_key_gives_zeros_in_pytorchs_layout(masked, compiler, native_calls):
    q, mask = torch.randn(1, 2, 4, 8), torch.full((4, 4), 0.0 if masked else True)

    def attend(mask):
        return nn.functional.scaled_dot_product_attention(q, q, q, mask).transpose(1, 3) * 2

    compiled = torch.compile(attend, backend="tvm_droplet")
    compiled(mask)
    mask[1] = masked
    assert_compiled_gives(compiled, attend, mask, native_calls, check_stride=True)


def test_weights_that_dynamo_leaves_in_the_graph_are_followed_too(compiler, native_calls):
    module, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(module, backend="tvm_droplet")
        for _ in range(2):
            assert_compiled_gives(compiled, module, x, native_calls)
            module[0].bias.add_(1)


def test_results_that_are_views_stay_views(compiler, native_calls):
    def function(x):
        return (y := x.sin() + 1), y[:, x.shape[1] - 1].unsqueeze(0), x[1:]

    compiled = torch.compile(function, backend="tvm_droplet", dynamic=True)
    for x in torch.randn(3, 4), torch.randn(5, 7):
        assert_compiled_gives(compiled, function, x, native_calls)
    whole, last, rest = compiled(x)
    last.zero_(), rest.zero_()
    assert not whole[:, -1].any() and not x[1:].any() and len(compiler.requests) == 1


def test_two_modules_in_bfloat16_share_a_graph_and_not_their_weights(compiler, native_calls):
    modules = [nn.Sequential(nn.Linear(8, 8), nn.GELU()).bfloat16() for _ in range(2)]
    compiled = torch.compile(lambda module, x: module(x), backend="tvm_droplet")
    for module in modules * 2:
        x = torch.randn(3, 8).bfloat16()
        own = lambda x, module=module: compiled(module, x)  # noqa: E731
        assert_compiled_gives(own, module, x, native_calls, atol=2e-2, rtol=2e-2)
    assert len(compiler.requests) == 2


def test_gradients_flow_through_pytorch(compiler, caplog):
    module = nn.Sequential(nn.Linear(8, 1, bias=False))
    compiled = torch.compile(module, backend="tvm_droplet")
    with torch.enable_grad():
        for _ in range(2):
            compiled(torch.ones(3, 8)).sum().backward()
    assert module[0].weight.grad.tolist() == [[6.0] * 8]
    assert caplog.text.count("needs gradients") == 1 and not compiler.requests


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "writes to its inputs"),
        (lambda x: ((y := x[1:]), y.sin()), "is a view"),
        (lambda x: nn.functional.dropout(x, 1e-9) * 2, "random numbers"),
        (lambda x: (torch._assert_async(x.min() > 0), x.log())[1], "asserts"),
        (lambda x: torch.special.bessel_j0(x), "cannot translate"),
    ],
)
def test_a_graph_that_we_refuse_runs_eagerly_with_one_notice(function, reason, compiler, caplog):
    compiled, ours, theirs = torch.compile(function, backend="tvm_droplet"), *torch.ones(2, 4, 4)
    ours, theirs = ours.clone(), theirs.clone()
    for _ in range(3):
        torch.testing.assert_close(compiled(ours), function(theirs))
    assert caplog.text.count("leaves a graph to PyTorch") == 1 and reason in caplog.text
