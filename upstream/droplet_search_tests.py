"""Test the Droplet search strategy"""

import math

import numpy as np
import pytest
import tvm
import tvm.testing
import tvm_ffi
from tvm import te
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.search_strategy.droplet import DropletSearch

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})


def _matmul(size):
    a, b = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    k = te.reduce_axis((0, size), "k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    return te.create_prim_func([a, b, c])


def _made_up_secs(candidate):
    """Least where every innermost tile is 16."""
    trace = candidate.sch.trace
    tiles = [trace.decisions[i] for i in trace.insts if i.kind.name == "SamplePerfectTile"]
    return 1e-3 * (1 + sum(abs(math.log2(int(tile[-1]) / 16)) for tile in tiles))


def _search(strategy, max_trials):
    context = ms.TuneContext(
        _matmul(64),
        target=TARGET,
        space_generator="post-order-apply",
        search_strategy=strategy,
        rand_state=1,
    )
    context.pre_tuning(max_trials, num_trials_per_iter=8)
    measured = []
    while (candidates := context.generate_measure_candidates()) is not None:
        results = [ms.runner.RunnerResult([_made_up_secs(c)], None) for c in candidates]
        context.notify_runner_results(candidates, results)
        measured.extend(candidates)
    context.post_tuning()
    return measured


def test_meta_schedule_droplet_create():
    assert isinstance(ms.SearchStrategy.create("droplet", explore_trials=4), DropletSearch)
    with pytest.raises(ValueError, match="pvalue"):
        ms.SearchStrategy.create("droplet", pvalue=2)


@pytest.mark.parametrize("explorer", [None, "replay-trace"])
def test_meta_schedule_droplet_descends_to_the_optimum(explorer):
    strategy = DropletSearch(explore_trials=4, descent_trials=400, explorer=explorer)
    secs = [_made_up_secs(candidate) for candidate in _search(strategy, 1000)]
    assert min(secs[:4]) > min(secs) == pytest.approx(1e-3)
    assert len(secs) <= 404


def test_meta_schedule_droplet_keeps_its_budget_without_repeats():
    measured = _search(DropletSearch(), 61)
    assert len({tvm_ffi.structural_hash(c.sch.mod) for c in measured}) == len(measured) == 61


def test_meta_schedule_droplet_tune_tir(tmp_path):
    def build(mod, target, _params):  # spares each worker the import of every tensor intrinsic
        return tvm.tirx.build(mod, target)

    func = _matmul(32)
    database = ms.tune_tir(
        func,
        TARGET,
        str(tmp_path),
        max_trials_global=8,
        num_trials_per_iter=4,
        strategy="droplet",
        builder=ms.builder.LocalBuilder(max_workers=1, f_build=build),
    )
    assert len(database) == 8
    kernel = tvm.tirx.build(ms.tir_integration.compile_tir(database, func, TARGET).mod, TARGET)
    a, b, c = np.random.default_rng(0).random((3, 32, 32), "float32")
    tensors = [tvm.runtime.tensor(array) for array in (a, b, c)]
    kernel(*tensors)
    tvm.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)


if __name__ == "__main__":
    tvm.testing.main()
