"""Time a library, alone and in turns with ONNX Runtime."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..errors import InputError
from ..runtime.loading import load
from ..runtime.metadata import Signature, read_metadata
from ..runtime.tensors import Arrays, format_shape, sample_inputs
from ..runtime.threads import usable_threads

_Call = Callable[[], object]
_ROUNDS = 8
_LEAST_CALLS = 3
_QUIET_WINDOW = 0.02
_LONGEST_WAIT = 1.0


@dataclass(frozen=True)
class Comparison:
    """Median seconds for one call, from NumPy arrays to NumPy arrays."""

    threads: int
    #: In blocks of calls that alternate between the two sides.
    secs: float
    #: In one unbroken run of calls.
    secs_alone: float
    onnxruntime_secs: float | None = None
    onnxruntime_secs_alone: float | None = None

    @property
    def ratio(self) -> float | None:
        """The library's latency over ONNX Runtime's: below 1, the library is faster."""
        return self.secs / self.onnxruntime_secs if self.onnxruntime_secs else None


def compare(
    library_path: str | os.PathLike[str],
    onnx_path: str | os.PathLike[str] | None = None,
    *,
    duration: float = 6.0,
) -> Comparison:
    """Time for about ``duration`` seconds. One call of a library runs each function in it once."""
    metadata = read_metadata(Path(library_path))
    library = load(library_path)
    threads = usable_threads(metadata.threads)
    samples = {function.name: sample_inputs(function.inputs, 0) for function in metadata.functions}

    def ours() -> None:
        for name, sample in samples.items():
            library[name].run(sample)

    if onnx_path is None:
        alone = statistics.median(_block(ours, duration))
        return Comparison(threads, alone, alone)
    if len(metadata.functions) > 1:
        raise InputError(f"{library_path} holds several kernels, so no one model compares with it")
    signature = metadata.functions[0]
    theirs = _onnxruntime_call(Path(onnx_path), signature, samples[signature.name], threads)
    ours_in_turn, theirs_in_turn = _in_turns([ours, theirs], duration * 2 / 3)
    ours_alone, theirs_alone = (statistics.median(_block(c, duration / 6)) for c in (ours, theirs))
    return Comparison(threads, ours_in_turn, ours_alone, theirs_in_turn, theirs_alone)


def _onnxruntime_call(path: Path, signature: Signature, sample: Arrays, threads: int) -> _Call:
    from ..frontend.onnx.file import read_onnx
    from ..frontend.onnx.inputs import input_specs
    from ..frontend.onnx.sessions import open_session, run_session, within_reach

    model = within_reach(read_onnx(path))
    try:
        sample_inputs(input_specs(model.graph, {}, sample), 0, sample)
    except InputError as error:
        raise InputError(f"cannot compare the library with {path}: {error}") from None
    call = partial(run_session, open_session(model, threads), sample)
    theirs = ", ".join(format_shape(output.shape) for output in call())
    ours = ", ".join(format_shape(spec.shape) for spec in signature.outputs)
    if ours != theirs:
        raise InputError(f"{path} is another model: it returns {theirs}, and the library {ours}")
    return call


def _in_turns(calls: Sequence[_Call], duration: float) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, samples in zip(calls, times, strict=True):
            samples += _block(call, duration / _ROUNDS / len(calls))
    return [statistics.median(samples) for samples in times]


def _block(call: _Call, duration: float) -> list[float]:
    _wait_until_threads_sleep()
    call()  # wakes this side's threads, and brings its weights back into the cache
    times: list[float] = []
    end = time.perf_counter() + duration
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return times


def _wait_until_threads_sleep() -> None:
    """Both thread pools spin for a while after their work, on the cores that the other needs."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_WINDOW)
        if time.process_time() - used < _QUIET_WINDOW / 10:
            return
