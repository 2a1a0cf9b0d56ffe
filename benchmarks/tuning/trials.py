"""What a trial costs, and how far its timing can be trusted. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from benchmarks.common.kept import TARGET, THREADS
from benchmarks.common.retiming import Stage
from benchmarks.common.tables import header, row
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.zoo.kernels import make_kernel

COUNT = 64
KERNELS = ("matmul", "conv2d_relu")  # built in, at their default sizes
# For both sides. A stock worker can spend its default 30 s on imports alone, and then starts over.
BUILD_TIMEOUT_SECS = 120


def _context(kernel: str) -> ms.TuneContext:
    options = {"space_generator": "post-order-apply", "search_strategy": "replay-trace"}
    return ms.TuneContext(make_kernel(kernel), target=TARGET, rand_state=1, **options)


def _random_candidates(context: ms.TuneContext) -> list[ms.MeasureCandidate]:
    """As the first batch of a stock run."""
    context.pre_tuning(COUNT, COUNT)
    return list(context.generate_measure_candidates())


def _searched_candidates(kernel: str) -> list[ms.MeasureCandidate]:
    """The first trials of `tune()`, among which many are close to the best."""
    with tempfile.TemporaryDirectory() as folder:
        result = tvm_droplet.tune(kernel, work_dir=folder, trials=COUNT, progress=False)
    records = {str(r.trace): r for r in result.database.get_all_tuning_records()}
    return [records[trace].as_measure_candidate() for trace in sorted(records)]


def _jobs(
    builder: ms.Builder, candidates: list[ms.MeasureCandidate]
) -> dict[int, ms.runner.RunnerInput]:
    built = builder.build([ms.builder.BuilderInput(c.sch.mod, TARGET) for c in candidates])
    return {
        i: ms.runner.RunnerInput(artifact.artifact_path, "cpu", candidates[i].args_info)
        for i, artifact in enumerate(built)
        if not artifact.error_msg
    }


def _secs_per_trial(
    builder: ms.Builder,
    runner: ms.Runner,
    candidates: list[ms.MeasureCandidate],
    batch: int,
    context: ms.TuneContext,
) -> tuple[float, float]:
    """In all, and in building."""
    start, building = time.perf_counter(), 0.0
    if hasattr(runner, "begin_task"):
        runner.begin_task(context)
    for first in range(0, len(candidates), batch):
        before = time.perf_counter()
        jobs = list(_jobs(builder, candidates[first : first + batch]).values())
        building += time.perf_counter() - before
        for job, future in zip(jobs, runner.run(jobs), strict=True):
            future.result()
            ms.utils.remove_build_dir(job.artifact_path)
    return (time.perf_counter() - start) / len(candidates), building / len(candidates)


def cost(kernels: list[str]) -> None:
    header("kernel, candidates", "stock", "ours (building)", "ratio", "batches of 8, over 64")
    for kernel in kernels:
        context = _context(kernel)
        sets = {"random": _random_candidates(context), "from tune()": _searched_candidates(kernel)}
        for origin, candidates in sets.items():

            def ours(
                batch: int,
                candidates: list[ms.MeasureCandidate] = candidates,
                context: ms.TuneContext = context,
            ) -> tuple[float, float]:
                builder = tvm_droplet.WarmBuilder(timeout_sec=BUILD_TIMEOUT_SECS)
                with builder, tvm_droplet.AdaptiveRunner() as runner:
                    # The stock parts start their first workers when made, before their clock too.
                    _jobs(builder, candidates[:1])
                    return _secs_per_trial(builder, runner, candidates, batch, context)

            whole, building = ours(COUNT)
            stock_parts = (
                ms.builder.LocalBuilder(max_workers=THREADS, timeout_sec=BUILD_TIMEOUT_SECS),
                ms.runner.LocalRunner(),
            )
            stock, _ = _secs_per_trial(*stock_parts, candidates, COUNT, context)
            small, _ = ours(8)
            row(
                *(f"{kernel}, {origin}", f"{stock:.2f} s", f"{whole:.2f} s ({building:.2f} s)"),
                *(f"{stock / whole:.1f}x", f"{small / whole:.2f}x"),
            )


def pick(kernels: list[str]) -> None:
    for kernel in kernels:
        context, candidates = _context(kernel), _searched_candidates(kernel)
        picks, ranks = [], []
        with tvm_droplet.WarmBuilder() as builder:
            jobs = _jobs(builder, candidates)
            for _ in range(10):
                with tvm_droplet.AdaptiveRunner() as runner:
                    runner.begin_task(context)
                    results = [future.result() for future in runner.run(list(jobs.values()))]
                secs = {
                    i: statistics.fmean(map(float, r.run_secs or [1e10]))
                    for i, r in zip(jobs, results, strict=True)
                }
                picks.append(min(secs, key=secs.get))
                ranks.append({i: value / secs[picks[-1]] for i, value in secs.items()})
        leaders = sorted(jobs, key=lambda i: statistics.median(rank[i] for rank in ranks))[:10]
        stage = Stage(context.mod)
        truth = in_turns({i: stage.sampler(candidates[i].sch) for i in {*leaders, *picks}}, 50)
        regrets = sorted(truth[i] / min(truth.values()) - 1 for i in picks)
        spread = max(truth[i] for i in leaders) / min(truth.values()) - 1
        print(
            f"{kernel}: {sum(regret <= 0.03 for regret in regrets)} of 10 picks "
            f"within 3% of the best (worst {regrets[-1]:.1%}; the best ten span {spread:.1%})",
            flush=True,
        )


def _watch(kernel: str, trials: int) -> Iterator[tuple]:
    """Run the command, and yield its process and the trials stored so far."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "tvm_droplet",
            "tune",
            kernel,
            "--trials",
            str(trials),
            "--work-dir",
            folder,
        ]
        process = psutil.Popen(
            [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        log = Path(folder, "tvm.log"), Path(folder, "droplet_trials.jsonl")
        while process.poll() is None:
            yield process, *(path.read_bytes() if path.exists() else b"" for path in log)
        if process.returncode:
            raise SystemExit(f"tuning {kernel} failed")


def memory(_: list[str]) -> None:
    peaks = {200: 0, 2000: 0}
    for process, _, trials in _watch("matmul:m=240,k=240,n=240", 2000):
        with contextlib.suppress(psutil.Error):
            # Proportional sizes, since the workers share most of their pages.
            total = sum(
                p.memory_full_info().pss for p in [process, *process.children(recursive=True)]
            )
            stored = trials.count(b"\n")
            peaks = {n: max(peak, total) if stored <= n else peak for n, peak in peaks.items()}
        time.sleep(0.5)
    print(
        f"peak memory: {peaks[200] >> 20} MiB at 200 trials, {peaks[2000] >> 20} MiB at {stored} "
        f"({peaks[2000] / peaks[200]:.2f}x)"
    )


def start(kernels: list[str]) -> None:
    delays = []
    for _ in range(3):
        began, delay = time.perf_counter(), None
        for process, log, _ in _watch(kernels[0], 1):
            if delay is None and b"to builder" in log and len(process.children(recursive=True)) > 2:
                delay = time.perf_counter() - began
            time.sleep(0.02)
        delays.append(delay)
    print("from the command's start to its first build:", ", ".join(f"{d:.1f} s" for d in delays))


if __name__ == "__main__":
    figures = {figure.__name__: figure for figure in (cost, pick, memory, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument("--kernels", nargs="+", default=list(KERNELS))
    options = parser.parse_args()
    for name in options.figures:
        figures[name](options.kernels)
