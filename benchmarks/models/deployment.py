"""A deployed library beside `load()` and ONNX Runtime. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from timeit import timeit
from types import ModuleType

import numpy as np
import onnx
import psutil

import tvm_droplet
from benchmarks.common.kept import THREADS
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned, model_file
from tvm_droplet.frontend.onnx.sessions import onnxruntime, open_session
from tvm_droplet.measure.turns import in_turns

SITE = FOLDER / "site"
IMAGE = np.random.default_rng(0).random((1, 3, 224, 224), "float32")
TINY = '<ir_version: 8, opset_import: ["": 17]> tiny (float[4] x) => (float[4] y) { y = Relu(x) }'
_STARTS, _BATCH = 9, 1000
_FIRST_RESULT = """
import numpy
{opening}
image = numpy.ones((1, 3, 224, 224), "float32")
model.run(None, {{model.get_inputs()[0].name: image}})
print(*(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
"""


@cache
def deployed(model: str) -> tuple[Tuned, ModuleType]:
    """Tuned once, and deployed and installed anew."""
    if model == "tiny":
        (FOLDER / model).mkdir(parents=True, exist_ok=True)
        onnx.save(onnx.parser.parse_model(TINY), FOLDER / model / "tiny.onnx")
    run = Tuned(model, "deployed").by_command(
        *(("--trials", 0) if model == "tiny" else ("--time", 90))
    )
    result = tvm_droplet.tune(model_file(model), work_dir=run.folder, trials=0, progress=False)
    result.export(run.library)
    *_, wheel = result.deploy(run.folder / model)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--upgrade", "--target", SITE, wheel], check=True)
    sys.path.append(str(SITE))
    importlib.invalidate_caches()
    return run, importlib.import_module(model)


def _sides(model: str) -> dict[str, Callable[[], object]]:
    run, package = deployed(model)
    opened = {
        "the wheel": package.load(),
        "`load()`": tvm_droplet.load(run.library),
        "ONNX Runtime": open_session(model_file(model), THREADS),
    }
    feeds = {
        opened["the wheel"].get_inputs()[0].name: IMAGE[0, 0, 0, :4] if model == "tiny" else IMAGE
    }
    return {side: partial(it.run, None, feeds) for side, it in opened.items()}


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def size() -> None:
    _, package = deployed("resnet50")
    weights = onnx.load(model_file("resnet50")).graph.initializer
    installed = Path(package.__file__).parent
    sections = subprocess.check_output(["size", "-A", installed / "libresnet50.so"], text=True)
    stored = int(sections.partition(".lrodata")[2].split()[0]) / 1e6
    header("size: MB", "")
    row("the ONNX file's weights", f"{sum(tensor.ByteSize() for tensor in weights) / 1e6:.1f}")
    row("the library's weights", f"{stored:.1f}")
    row("all else that the wheel installs", f"{_megabytes(installed) - stored:.1f}")
    row("ONNX Runtime's package", f"{_megabytes(Path(onnxruntime.__file__).parent):.1f}")


def start() -> None:
    run, _ = deployed("resnet50")
    openings = {
        "the wheel": "import resnet50; model = resnet50.load()",
        "`load()`": f"import tvm_droplet; model = tvm_droplet.load({str(run.library)!r})",
        "ONNX Runtime": "import onnxruntime as ort; options = ort.SessionOptions(); "
        f"options.intra_op_num_threads = {THREADS}; "
        f"model = ort.InferenceSession({str(model_file('resnet50'))!r}, options)",
    }

    def once(opening: str) -> tuple[float, float]:
        command = [sys.executable, "-c", _FIRST_RESULT.format(opening=opening)]
        began, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(SITE)}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            peak = int(process.stdout.readline())
            return time.perf_counter() - began, peak / 1024

    samples = [[once(opening) for opening in openings.values()] for _ in range(_STARTS)]
    header("start", "to the first result", "peak memory")
    for side, (secs, peak) in zip(openings, np.median(samples, 0), strict=True):
        row(side, f"{secs:.2f} s", f"{peak:.0f} MiB")


def calls() -> None:
    header("calls", "one tiny operator, µs", "ResNet-50, ms")
    columns = []
    for model, number in ("tiny", _BATCH), ("resnet50", 1):
        sides = _sides(model)
        np.testing.assert_array_equal(sides["the wheel"](), sides["`load()`"]())
        samplers = {side: partial(timeit, call, number=number) for side, call in sides.items()}
        columns.append(in_turns(samplers, 12, 0.2, own_threads=True))
    for side in sides:
        row(side, *(f"{1000 * column[side]:.1f}" for column in columns))


def throughput() -> None:
    def secs_for_each(callers: int, library: Callable[[np.ndarray], object]) -> float:
        def work(_: int) -> None:
            for _ in range(3):
                library(IMAGE)

        return timeit(lambda: list(pool.map(work, range(callers))), number=1) / callers

    run, package = deployed("resnet50")
    header("throughput", "two callers over one, with `threads=1`")
    for side, load in {
        "the wheel": package.load,
        "`load()`": partial(tvm_droplet.load, run.library),
    }.items():
        library = load(threads=1)
        with ThreadPoolExecutor(2) as pool:
            secs = in_turns({n: partial(secs_for_each, n, library) for n in (1, 2)}, 4)
        row(side, f"{secs[1] / secs[2]:.2f}x")


def flat() -> None:
    """The many calls are of a small model that starts threads, and the loads of ResNet-50."""

    def growth(step: Callable[[], object], times: int) -> str:
        states = []
        for count in times // 20, times:
            for _ in range(count):
                step()
            states.append(np.array([process.memory_info().rss / 2**20, process.num_threads()]))
        return "{:+.1f} MiB, {:+.0f} threads".format(*states[1] - states[0])

    process, (run, package) = psutil.Process(), deployed("resnet50")
    kernel = tvm_droplet.tune(
        "matmul:m=64,k=64,n=64", work_dir=FOLDER / "small", trials=0, progress=False
    )
    kernel.export(FOLDER / "small" / "small.so")
    small, *_ = kernel.deploy(FOLDER / "small" / "small")
    a = IMAGE[0, 0, :64, :64].copy()
    header("flat", "100,000 calls", "200 loads")
    for side, load, paths in (
        ("the wheel", package.load, (small, None)),
        ("`load()`", tvm_droplet.load, (FOLDER / "small" / "small.so", run.library)),
    ):
        called = growth(partial(load(paths[0]), a, a), 100_000)
        row(side, called, growth(lambda load=load, path=paths[1]: load(path)(IMAGE), 200))


def main() -> None:
    figures = {figure.__name__: figure for figure in (size, start, calls, throughput, flat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    for name in parser.parse_args().figures:
        figures[name]()


if __name__ == "__main__":
    main()
