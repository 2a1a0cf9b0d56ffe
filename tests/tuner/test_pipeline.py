"""``droplet_tuning``, in the place of TVM's ``static_shape_tuning``."""

from collections import Counter

import numpy as np
import pytest
import tvm
from support import relax_matmul, trials_in
from tvm import relax
from tvm.relax.frontend import nn

import tvm_droplet
from tvm_droplet import InputError

pytestmark = pytest.mark.usefixtures("warm_workers")


class Perceptron(nn.Module):
    def __init__(self):
        self.hidden, self.last = nn.Linear(48, 32), nn.Linear(32, 10, bias=False)

    def forward(self, x):
        return self.last(nn.relu(self.hidden(x)))

    def again(self, x):
        return self.hidden(x)


def exported(*names):
    spec = {"x": nn.spec.Tensor((4, 48), "float32")}
    return Perceptron().export_tvm(dict.fromkeys(names, spec))[0]


def test_it_tunes_and_applies(target, tmp_path):
    mod, weight = relax_matmul()
    options = {"target": target, "work_dir": tmp_path, "progress": False}
    tuned = relax.get_pipeline("droplet_tuning", trials=9, trials_per_task=4, **options)(mod)
    assert len(trials_in(tmp_path)) == 4 and "T.vectorized" in tuned.script()
    x = np.ones((8, 16), "float32")
    machine = relax.VirtualMachine(tvm.compile(tuned, target), tvm.cpu())
    np.testing.assert_allclose(
        machine["main"](tvm.runtime.tensor(x)).numpy(), x @ weight, atol=1e-4
    )


@pytest.mark.parametrize("is_lowered", [False, True])
def test_tvms_arguments_and_a_function_named_forward(is_lowered, target, tmp_path):
    with target:
        mod = relax.get_pipeline("zero")(exported("forward")) if is_lowered else exported("forward")
        tuned = relax.get_pipeline(
            "droplet_tuning",
            work_dir=str(tmp_path),
            total_trials=50,
            max_trials_per_task=3,
            cpu_weight_prepack=not is_lowered,
        )(mod)
    counts = Counter(trial.workload for trial in trials_in(tmp_path))
    assert list(counts.values()) == [3, 3]
    machine = relax.VirtualMachine(tvm.compile(tuned, target), tvm.cpu())
    rng = np.random.default_rng(0)
    x, w, bias, v = (rng.standard_normal(s, "float32") for s in [(4, 48), (32, 48), 32, (10, 32)])
    weights = list(map(tvm.runtime.tensor, (w, bias, v)))
    weights = weights if is_lowered else machine["forward_transform_params"](weights)
    y = machine["forward"](tvm.runtime.tensor(x), *weights).numpy()
    np.testing.assert_allclose(y, (x @ w.T + bias).clip(0) @ v.T, atol=1e-3)


def test_what_is_ambiguous_is_refused(target):
    with pytest.raises(InputError, match="total_trials or trials, not both"):
        relax.get_pipeline("droplet_tuning", total_trials=1, trials=1)
    with pytest.raises(InputError, match="it has again, forward"):
        relax.get_pipeline("droplet_tuning", target=target)(exported("forward", "again"))


def test_a_run_that_its_limit_for_each_task_ends_has_not_settled(tmp_path):
    options = {"time_limit": 600, "trials_per_task": 2, "progress": False}
    result = tvm_droplet.tune(relax_matmul()[0], work_dir=tmp_path, **options)
    assert result.trials == 2 and not result.settled
