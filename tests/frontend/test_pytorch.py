"""PyTorch's modules and programs, compared with PyTorch. `ci/test-torch` runs these."""

import ml_dtypes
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


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def library_of(source, folder, **options):
    result = tvm_droplet.tune(source, trials=0, work_dir=folder, progress=False, **options)
    result.export(folder / "net.so")
    return tvm_droplet.load(folder / "net.so")


def test_arithmetic_is_exact_where_the_exporters_would_round(tmp_path):
    large = 2**53 + 1

    def arithmetic(x, y):
        return [
            *(torch.div(x, by, rounding_mode=m) for by in (1000, y) for m in ("trunc", "floor")),
            torch.div(x.int(), y.int(), rounding_mode="trunc"),
            *(x // y, large // y, x % y, large % y, torch.fmod(x, y)),
            *(y**21, 3 ** (y.abs() * 5), y ** (y * 3), 2 ** (y > 0)),
            torch.addcmul(x, y, y, value=2**25 + 1),
            nn.functional.hardtanh(x, -large, large),
            *(y.float() // 0.1, x.double() // 7.3, x.float() % 0.7),
            torch.div(y.float(), 0.3, rounding_mode="trunc"),
        ]

    small = {"x": torch.arange(6), "y": torch.ones(6, dtype=torch.int64)}
    library = library_of(Function(arithmetic), tmp_path, inputs=small)
    x = torch.tensor([large, -large, 1_700_000_000_999, -(2**24) - 1, large + 2, -3000])
    y = torch.tensor([7, -7, 3, -1, 1, 5])
    for ours, right in zip(library(x.numpy(), y.numpy()), arithmetic(x, y), strict=True):
        np.testing.assert_array_equal(ours, right.numpy(), strict=True)


class Adapted(nn.Linear):
    """As LoRA's layers: for evaluation, the adapter is merged into the weights."""

    def __init__(self):
        super().__init__(4, 4)
        self.adapter, self.is_merged = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        super().train(mode)
        if self.is_merged == mode:
            self.weight.data += -self.adapter if mode else self.adapter
            self.is_merged = not mode

    def forward(self, x):
        return super().forward(x) + (x @ self.adapter.T if self.training else 0)


def test_a_modules_own_train_is_called_but_not_on_the_users_module(tmp_path):
    layers = Adapted(), nn.Dropout(), nn.utils.weight_norm(nn.Linear(4, 4)), Adapted()
    module, x = nn.Sequential(*layers), torch.randn(3, 4)
    module[3].eval()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    library = library_of(module, tmp_path, inputs=x)
    assert [part.training for part in module.modules()] == [True, True, True, True, False]
    assert [module[0].is_merged, module[3].is_merged] == [False, True]
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert_same(library(x.numpy()), module.eval()(x))


def doubling_if(condition):
    return Function(
        lambda *xs: xs[0] * 2 if condition(*map(lambda x: x.shape[0], xs)) else xs[0] + 1
    )


@pytest.mark.parametrize(
    ("condition", "ranges", "message"),
    [
        (
            lambda n: n % 8 == 0,
            ["2..100"],
            r"x.shape\[0\] % 8 != 0.* = 8; 8..96:8 for x.* would do",
        ),
        (lambda n: 40 < n < 44, ["2..100"], r"<= 40.* = 41; 2..40 for x.* would do"),
        (lambda n: n == 77, ["2..100"], r"!= 77.* = 77; 2..76 for x.* would do"),
        (lambda n: n == 1, ["0..9"], r">= 2.* = 1; 2..9 for x.* would do"),
        (lambda n, m: n == m, ["2..9", "5..99"], r"x.shape\[0\] != y.shape\[0\].* would do"),
        (lambda n, m: n / m > 2.5, ["2..9", "3..9"], r"<= 2.5.* 4..9 for y.* would do"),
        (lambda n, m: n == 1 and m == 6, ["1..9", "2..9"], r"y.shape\[0\] != 6"),
    ],
)
def test_sizes_that_take_another_way_through_a_module_are_refused(
    condition, ranges, message, target
):
    with pytest.raises(InputError, match=message):
        read_workload(doubling_if(condition), target, shapes=dict(zip("xy", ranges, strict=False)))


def test_a_size_that_only_changes_a_number_is_refused(target):
    for function in (
        lambda x: x * (x.shape[0] if x.shape[0] < 50 else 50),
        lambda x: x * torch.tensor(2.0 if x.shape[0] < 50 else 3.0),
        lambda x: x[:50] * 2,
    ):
        with pytest.raises(InputError, match=r"< 50.* 50..100 for x.* would do"):
            read_workload(Function(function), target, shapes={"x": "2..100"})


def test_guards_that_hold_or_change_nothing_refuse_no_range(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(1, 2, 3, stride=8)

        def forward(self, x, y):
            rows, gain = x.shape[2], 2 if x.shape[2] % 8 == 0 else 3
            # PyTorch has guards of its own on whether the convolution leaves one row.
            halves = x.reshape(-1, 2, rows // 2, 3)
            return self.convolution(x + y) * gain, halves, x * -(-rows // 16)

    module, shapes = Net(), dict.fromkeys("xy", "1..3x1x8..32:8x3")
    library = library_of(module, tmp_path, shapes=shapes)
    for batch, rows in (1, 8), (2, 8), (1, 24), (3, 32):
        x = torch.randn(batch, 1, rows, 3)
        for pair in zip(library(x.numpy(), x.numpy()), module(x, x), strict=True):
            assert_same(*pair)


def test_a_saved_programs_conditions_are_held_against_the_ranges(tmp_path, target):
    def checked(x):
        torch._check(x.shape[0] % 3 != 1)
        return x + 1

    def saved(module, dimension, **options):
        path, example = tmp_path / "net.pt2", (torch.zeros(24),)
        program = torch.export.export(module, example, dynamic_shapes=({0: dimension},), **options)
        torch.export.save(program, path)
        return path

    dim, plain = torch.export.Dim, Function(torch.neg)
    asserting = {"prefer_deferred_runtime_asserts_over_guards": True}
    for module, dimension, options, message in [
        (plain, dim("n", min=5, max=60), {}, r">= 5.* 5..60 for x"),
        (plain, 8 * dim("blocks"), {}, r"8..96:8 for x"),
        (Function(checked), dim.DYNAMIC, asserting, r"% 3 != 1.* 3..99:3 for x"),
        (doubling_if(lambda n: n % 8 == 0), dim.DYNAMIC, {}, r"% 8 == 0.* 8..96:8 for x"),
    ]:
        with pytest.raises(InputError, match=message):
            read_workload(saved(module, dimension, **options), target, shapes={"x": "2..100"})
    library = library_of(tmp_path / "net.pt2", tmp_path / "run", shapes={"x": "8..96:8"})
    assert library(np.ones(40, "float32")).tolist() == [2] * 40


def test_a_guard_on_a_nested_input_has_that_inputs_name(target):
    class Nested(nn.Module):
        def forward(self, named, *others):
            return named["a"] * (2 if others[1].shape[0] > 4 else 3)

    varying, example = torch.export.ShapesCollection(), ({"a": torch.ones(3)}, 1, torch.ones(9))
    varying[example[2]] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Nested(), example, dynamic_shapes=varying)
    with pytest.raises(InputError, match=r"others_1.shape\[0\] > 4.* 5..20 for others_1"):
        read_workload(program, target, shapes={"others_1": "2..20"})


def test_a_program_is_checked_at_the_size_that_its_exporter_passed_over(target):
    varying = ({0: torch.export.Dim("n")},)
    program = torch.export.export(Function(torch.neg), (torch.ones(5),), dynamic_shapes=varying)
    model = read_workload(program, target, shapes={"x": "0..900"}).model
    assert (1,) in [reference.inputs["x"].shape for reference in model.references()]


@pytest.mark.parametrize("form", [lambda x: (x,), lambda x: {"input": x}], ids=["tuple", "dict"])
def test_a_list_of_examples(form, target):
    images = list(torch.randn(3, 1, 3, 6, 6))
    workload = read_workload(classifier(), target, inputs=list(map(form, images)))
    for feed, image in zip(workload.examples, images, strict=True):
        assert_same(feed["input"], image)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, mask):
        y = self.linear(x) * mask[..., None]
        return {"logits": y.clamp(min=0), "states": (y + 1, None, y - 1), "x": x * 2}


def test_outputs_keep_their_keys_and_named_sizes_are_one_dimension(tmp_path):
    module = Masked()
    shapes = {
        "x": ("batch", "length", 4),
        "mask": "batchxlength",
        "batch": "1..3",
        "length": "2..9",
    }
    result = tvm_droplet.tune(module, shapes=shapes, trials=0, work_dir=tmp_path, progress=False)
    result.export(tmp_path / "masked.so")
    library, x = tvm_droplet.load(tmp_path / "masked.so"), torch.randn(3, 5, 4)
    assert [x.name for x in library.get_outputs()] == ["logits", "states.0", "states.2", "x_out"]
    assert library.get_inputs()[1].shape == ["batch", "length"]
    mask = torch.full((3, 5), np.inf)
    (logits,) = library.run(["logits"], {"x": x.numpy(), "mask": mask.numpy()})
    assert_same(logits, module(x, mask)["logits"])


def test_sizes_that_the_export_found_equal_are_refused_where_they_differ(tmp_path, target):
    module, shapes = doubling_if(lambda n, m: n == m), {"x": "2..9", "y": "2..9"}
    result = tvm_droplet.tune(module, shapes=shapes, trials=0, work_dir=tmp_path, progress=False)
    result.export(tmp_path / "equal.so")
    with pytest.raises(InputError, match="is 3 in input 'x', but 4 in input 'y'"):
        tvm_droplet.load(tmp_path / "equal.so")(np.ones(3, "float32"), np.ones(4, "float32"))
    with pytest.raises(InputError, match="named 'n' and 'm'"):
        read_workload(module, target, shapes={"x": "n", "y": "m", "n": "2..9", "m": "2..9"})


def test_a_module_in_bfloat16_takes_and_gives_that_type(tmp_path):
    module, x = classifier().bfloat16().eval(), torch.randn(2, 3, 6, 6).bfloat16()
    result = tvm_droplet.tune(module, inputs=(x,), trials=2, work_dir=tmp_path, progress=False)
    result.export(tmp_path / "narrow.so")
    ours = tvm_droplet.load(tmp_path / "narrow.so")(x.float().numpy().astype(ml_dtypes.bfloat16))
    assert ours.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(ours.astype("float32"), module(x).detach().float(), atol=2e-2)
