"""PyTorch's modules and programs, compared with PyTorch. `ci/test-torch` runs these."""

import numpy as np
import pytest

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.errors import InputError
from tvm_droplet.tuner.reading import read_workload

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.torch


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.dropout = nn.Embedding(50, 8), nn.Dropout(0.5)
        self.lstm = nn.LSTM(8, 8, bidirectional=True, batch_first=True)

    def forward(self, tokenIds, gain):
        states, _ = self.lstm(self.dropout(self.words(tokenIds)))
        return {"states": states * gain, "mean": states.mean(1)}


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(128, 4)
    )


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5, strict=True)


def test_a_module_in_training_mode_is_tuned_as_evaluated_and_left_as_it_was(tmp_path):
    module, inputs = Tagger(), {"gain": torch.ones(16), "tokenIds": np.arange(20)[None]}
    result = tvm_droplet.tune(module, inputs=inputs, trials=4, work_dir=tmp_path, progress=False)
    result.export(tmp_path / "tagger.so")
    assert module.dropout.training
    other = {"tokenIds": np.arange(49, 29, -1)[None], "gain": np.full(16, 3, "float32")}
    expected = module.eval()(**{name: torch.tensor(x) for name, x in other.items()})
    for pair in zip(
        tvm_droplet.load(tmp_path / "tagger.so").run(other), expected.values(), strict=True
    ):
        assert_same(*pair)


def test_the_command_takes_a_saved_program_at_another_size(tmp_path):
    module, path = classifier().eval(), tmp_path / "my net.pt2"
    batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(module, (torch.zeros(2, 3, 6, 6),), dynamic_shapes=batch), path
    )
    flags = ["--trials", "0", "--work-dir", str(tmp_path / "run"), "--shape", "input=5x3x6x6"]
    assert main(["tune", str(path), *flags, "-o", str(tmp_path / "net.so")]) == 0
    x = torch.randn(5, 3, 6, 6)
    assert_same(tvm_droplet.load(tmp_path / "net.so")(x.numpy()), module(x))


def test_a_module_in_a_script_is_not_called_to_read_it(tmp_path, target):
    # Whole vectors on any CPU: a narrower layer may get no template, and then its bias counts too.
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(8, 32)\n")
    workload = read_workload(f"{tmp_path}/net.py:net", target, shapes={"input": (2, 8)})
    assert [task.flop for task in workload.tasks] == [2 * 2 * 8 * 32]
    assert workload.model.reference.inputs["input"].std() > 0.5


def test_pytorch_and_not_its_export_is_the_reference(target):
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x * (1 if torch.compiler.is_exporting() else 2)  # the same on the example

    with pytest.raises(InputError, match="differs"):
        read_workload(TwoFaced(), target, inputs=torch.zeros(4))


def test_what_cannot_be_exported_is_refused_in_a_line(tmp_path, target, capfd):
    class Deciding(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    (tmp_path / "empty.pt2").write_text("")
    for source, inputs, message in [
        (Deciding(), (torch.ones(2),), "cannot export Deciding: .*data-dependent"),
        (Deciding(), {"y": torch.ones(2)}, "cannot export Deciding: .*'x'"),
        (Deciding(), None, "needs an example"),
        (tmp_path / "empty.pt2", None, "cannot read .*empty.pt2"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            read_workload(source, target, inputs=inputs)
        assert "\n" not in str(caught.value)


def test_one_tensor_as_the_example_of_two_inputs(target, tmp_path):
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - 2 * b

    x = torch.ones(3)
    result = tvm_droplet.tune(
        Difference(), inputs=(x, x), trials=0, work_dir=tmp_path, progress=False
    )
    result.export(tmp_path / "d.so")
    assert tvm_droplet.load(tmp_path / "d.so")(x.numpy(), 5 * x.numpy()).tolist() == [-9] * 3


def test_a_module_with_state_is_refused_and_left_as_it_was(target):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    with pytest.raises(InputError, match=r"updates its buffers \(calls\)"):
        read_workload(module := Counting(), target, inputs=torch.ones(3))
    assert module.calls.item() == 0


def test_a_module_takes_ranges_by_its_parameters_names(tmp_path):
    module = classifier().eval()
    result = tvm_droplet.tune(module, shapes={"input": "1..9x3x6x6"}, trials=0, work_dir=tmp_path)
    result.export(tmp_path / "any.so")
    for batch in 1, 4, 9:
        x = torch.randn(batch, 3, 6, 6)
        assert_same(tvm_droplet.load(tmp_path / "any.so")(x.numpy()), module(x))
