"""A model's directory in format 2 or 3 still opens, and its choices apply."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures import make_narrowed_model as narrowed
from fixtures.make_model_directory_2 import OPTIONS, make_model

import tvm_droplet
from tvm_droplet.graph.choices import Decision, SiteKey
from tvm_droplet.runtime.host import architecture
from tvm_droplet.workdir.models import read_models

FIXTURE = Path(__file__).parents[1] / "fixtures" / "models-2"


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
def test_its_choice_and_its_records_apply(tmp_path, warm_workers, caplog):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    result = tvm_droplet.tune(make_model(), work_dir=folder, trials=0, **OPTIONS)
    site = result._workload.model.sites[SiteKey.of(Decision.FUSION, (32, 48), (32, 48))]
    assert (site.options[0], site.value) == ("fused", "apart")
    assert all(task.secs for task in result.tasks) and "seeded" not in caplog.text
    assert result.model.secs == read_models(FIXTURE)["dense"].latencies.secs
    result.export(tmp_path / "model.so")
    x = np.random.default_rng(0).standard_normal((32, 48), "float32")
    np.testing.assert_array_equal(tvm_droplet.load(tmp_path / "model.so")(x), -x[:, ::-1])


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
def test_format_3_gives_its_mixture_and_its_records(tmp_path, warm_workers):
    folder = shutil.copytree(FIXTURE.with_name("models-3"), tmp_path / "run")
    result = tvm_droplet.tune(narrowed.make_model(), work_dir=folder, trials=0, **narrowed.OPTIONS)
    assert result.accuracy.layers == {"product": "int16"} and result.accuracy.error < 2e-4
    assert [task.name for task in result.tasks if task.secs] == ["int16_matmul_1"]
