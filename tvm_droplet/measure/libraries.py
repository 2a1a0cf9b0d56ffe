"""Time a library, alone and in turns with ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import timeit

from ..errors import InputError
from ..runtime.loading import load, threads_for
from ..runtime.metadata import Signature, read_metadata
from ..runtime.tensors import Arrays, format_shape, ordered_inputs
from ..verify.inputs import draw_inputs
from .openvino import openvino_call
from .turns import in_turns

_ROUNDS = 8


@dataclass(frozen=True)
class Comparison:
    """Median seconds for one call, from NumPy arrays to NumPy arrays."""

    threads: int
    secs: float  # in blocks of calls that alternate between the two sides
    secs_alone: float  # in one unbroken run of calls
    onnxruntime_secs: float | None = None
    onnxruntime_secs_alone: float | None = None
    ratio: float | None = None  # below 1, the library is faster
    openvino_secs: float | None = None
    openvino_secs_alone: float | None = None
    openvino_ratio: float | None = None


def compare(path: Path, onnx_path: Path | None = None, *, duration: float = 6.0) -> Comparison:
    """Time for about ``duration`` seconds. One call of a library runs each function in it once."""
    metadata, library = read_metadata(path), load(path)
    threads, (first, *others) = threads_for(metadata), metadata.functions
    samples = {function.name: draw_inputs(function.inputs, {}) for function in metadata.functions}

    def timed(rounds: int, secs: float, *calls: Callable[[], object]) -> list[float]:
        samplers = {call: partial(timeit, call, number=1) for call in calls}
        block_secs = secs / rounds / len(calls)
        return list(in_turns(samplers, rounds, block_secs, own_threads=True).values())

    def ours() -> None:
        for name, sample in samples.items():
            library[name].run(sample)

    if onnx_path is None:
        (alone,) = timed(1, duration, ours)
        return Comparison(threads, alone, alone)
    if others:
        raise InputError(f"{path} holds several kernels, so no one model compares with it")
    theirs, is_cut = _onnxruntime_call(onnx_path, first, samples[first.name], threads)
    third = None if is_cut else openvino_call(onnx_path, samples[first.name], threads)
    calls = [ours, theirs, *filter(None, [third])]
    secs, *peers = timed(_ROUNDS, duration * 2 / 3, *calls)
    alone, *peers_alone = timed(1, duration / 3, *calls)
    figures = [
        x for own, apart in zip(peers, peers_alone, strict=True) for x in (own, apart, secs / own)
    ]
    return Comparison(threads, secs, alone, *figures)


def _onnxruntime_call(
    path: Path, signature: Signature, sample: Arrays, threads: int
) -> tuple[Callable[[], object], bool]:
    """With whether the model has been cut."""
    from ..frontend.onnx.cutting import cut
    from ..frontend.onnx.file import load_onnx
    from ..frontend.onnx.inputs import input_specs
    from ..frontend.onnx.sessions import open_session, run_session, within_reach

    model, names = load_onnx(path), [spec.name for spec in signature.outputs]
    is_cut = names != [value.name for value in model.graph.output]
    if is_cut and {name for node in model.graph.node for name in node.output}.issuperset(names):
        model = cut(model, names)
    model = within_reach(model)
    try:
        ordered_inputs(input_specs(model.graph, {}, sample), sample)
    except InputError as error:
        raise InputError(f"cannot compare the library with {path}: {error}") from None
    call = partial(run_session, open_session(model, threads), sample)
    theirs = ", ".join(format_shape(output.shape) for output in call())
    ours = ", ".join(format_shape(spec.shape) for spec in signature.outputs)
    if ours != theirs:
        raise InputError(f"{path} is another model: it returns {theirs}, and the library {ours}")
    return call, is_cut
