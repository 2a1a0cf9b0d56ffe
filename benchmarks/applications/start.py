"""From the start of a process to MiniLM's first result, with its library in the cache."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from huggingface_hub import hf_hub_download

from benchmarks.common.tables import header, row
from tvm_droplet.cache.folder import VARIABLE
from tvm_droplet.measure.turns import take_turns

# The clock starts after the import of NumPy, which both need.
_PROGRAM = """
import resource, sys, time, numpy as np
ids, start = np.arange(1000, 1032)[None], time.perf_counter()
import {package}
session = {package}.InferenceSession(sys.argv[1])
session.run(None, dict(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0))
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
_ROUNDS = 15


def start(package: str, model: str, cache: str) -> list[float]:
    command = [sys.executable, "-c", _PROGRAM.format(package=package), model]
    environment = {**os.environ, VARIABLE: cache, "ORT_DISABLE_TELEMETRY": "1"}
    return list(map(float, subprocess.check_output(command, env=environment).split()))


def main() -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as cache:
        turns = {
            name: partial(start, name, model, cache) for name in ("onnxruntime", "tvm_droplet")
        }
        turns["tvm_droplet"]()
        readings = take_turns(turns, _ROUNDS)
    header("session", "to the first result", "peak memory")
    for name, own in readings.items():
        secs, megabytes = map(statistics.median, zip(*own, strict=True))
        row(name, f"{1000 * secs:.0f} ms", f"{megabytes:.0f} MiB")


if __name__ == "__main__":
    main()
