"""Test Meta Schedule DropletSearch"""

import math

import numpy as np
import tvm
import tvm.testing
import tvm_ffi
from tvm import relax, te
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})


def _distance(candidate):
    """A made-up time, which is 1 where every innermost tile is 8."""
    trace = candidate.sch.trace
    tiles = [trace.decisions[i] for i in trace.insts if i.kind.name == "SamplePerfectTile"]
    return 1 + sum(abs(math.log2(int(tile[-1]) / 8)) for tile in tiles)


def _search(max_trials, secs, database, **options):
    func = te.create_prim_func(te_workload.matmul(32, 32, 32))
    strategy = ms.SearchStrategy.create("droplet", **options)
    parts = {"space_generator": "post-order-apply", "search_strategy": strategy}
    context = ms.TuneContext(func, target=TARGET, rand_state=1, num_threads=1, **parts)
    context.pre_tuning(max_trials, 16, database=database)
    measured, workload = [], database.commit_workload(context.mod)
    while (batch := context.generate_measure_candidates()) is not None:
        results = [ms.runner.RunnerResult([secs(c)], None) for c in batch]
        context.notify_runner_results(batch, results)
        for record in (ms.database.TuningRecord(c.sch.trace, workload, [secs(c)]) for c in batch):
            database.commit_tuning_record(record)
        measured.extend(batch)
    context.post_tuning()
    return measured


def test_meta_schedule_droplet_search_ends_at_the_optimum():
    found = _search(999, _distance, ms.database.MemoryDatabase(), descent_trials=500)
    assert min(map(_distance, found[:16])) > min(map(_distance, found)) == 1
    assert len(found) < 500


def test_meta_schedule_droplet_search_resumes_without_repeats():
    database = ms.database.MemoryDatabase()
    found = _search(21, lambda _: 1e10, database) + _search(40, lambda _: 1.0, database)
    assert len({tvm_ffi.structural_hash(c.sch.mod) for c in found}) == len(found) == 61


def test_meta_schedule_droplet_search_tunes_and_builds_a_model(tmp_path):
    x, builder = relax.Var("x", relax.TensorType((16, 16), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(tvm.topi.matmul, x, x))
    mod, folder = builder.get(), str(tmp_path)
    database = ms.relax_integration.tune_relax(mod, {}, TARGET, folder, 5, strategy="droplet")
    assert len(database) == 5 and float(database.get_all_tuning_records()[0].run_secs[0]) < 1
    library = ms.relax_integration.compile_relax(database, mod, TARGET, {})
    a = np.arange(256, dtype="float32").reshape(16, 16)
    result = relax.VirtualMachine(library, tvm.cpu())["main"](tvm.runtime.tensor(a))
    tvm.testing.assert_allclose(result.numpy(), a @ a, rtol=1e-5)


if __name__ == "__main__":
    tvm.testing.main()
