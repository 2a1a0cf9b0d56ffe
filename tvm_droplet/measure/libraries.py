"""Time a library, alone and in turns with ONNX Runtime and OpenVINO."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from ..errors import InputError
from ..frontend.sized_checks import stretched
from ..runtime.dimensions import Sizes
from ..runtime.library import Library
from ..runtime.loading import load, threads_for
from ..runtime.metadata import Accuracy, Signature, read_metadata
from ..runtime.tensors import Arrays, format_shape, ordered_inputs, require_known_names, sizes_shown
from ..verify.allowed_error import error_of
from ..verify.inputs import check_given, draw_inputs
from .by_size import pinned, sweeps
from .openvino import openvino_call
from .turns import in_turns

_ROUNDS = 8
_REFERENCE = "onnxruntime"
_OPENVINO = {"openvino": False, "openvino_default": True}  # whether it may round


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
    sizes: dict[str, int] = field(default_factory=dict)  # of the dimensions that have ranges
    by_size: list["Comparison"] = field(default_factory=list)
    #: OpenVINO as it comes. The figures above are with it held to float32.
    openvino_default_secs: float | None = None
    openvino_default_secs_alone: float | None = None
    openvino_default_ratio: float | None = None
    #: Relative to ONNX Runtime's outputs, on the inputs that were timed.
    error: float | None = None
    openvino_error: float | None = None
    openvino_default_error: float | None = None
    accuracy: Accuracy | None = None  # as the library states it


def compare(
    path: Path,
    onnx_path: Path | None = None,
    *,
    duration: float = 6.0,
    fixed: Sizes | None = None,
    given: Arrays | None = None,
) -> Comparison:
    """Time for about ``duration`` seconds. One call of a library runs each function in it once.

    One with ranges is timed as long again along each range that is not `fixed`. The inputs
    that are not `given` are seeded.
    """
    metadata, library = read_metadata(path), load(path)
    if onnx_path and len(metadata.functions) > 1:
        raise InputError(f"{path} holds several kernels, so no one model compares with it")
    dimensions = {x.name: x for function in metadata.functions for x in function.dimensions}
    whole = Signature("", "", (), dimensions=tuple(dimensions.values()))
    given, specs = given or {}, [spec for x in metadata.functions for spec in x.inputs]
    require_known_names(given, [spec.name for spec in specs])
    shown = sizes_shown(specs, whole.dimensions, given) if given and dimensions else {}
    centre, threads = pinned(whole, {**shown, **(fixed or {})}), threads_for(metadata)
    check_given([spec.at({**centre, **shown}) for spec in specs], given)
    peer = _Peer(onnx_path, metadata.functions[0].at(centre), threads) if onnx_path else None
    at = partial(_compare_at, library, metadata.functions, peer, threads, given)
    usual, by_size = at(centre, duration), []
    points = [sizes for _, sizes in sweeps(whole, fixed or {})]
    for sizes in points:
        # Sizes that are each in range may be too much for the model together.
        with contextlib.suppress(InputError):
            by_size.append(at(sizes, duration * len(dimensions) / len(points), _ROUNDS // 4))
    return replace(usual, by_size=by_size, accuracy=metadata.functions[0].accuracy)


def _compare_at(
    library: Library,
    functions: Sequence[Signature],
    peer: "_Peer | None",
    threads: int,
    given: Arrays,
    sizes: dict[str, int],
    duration: float,
    rounds: int = _ROUNDS,
) -> Comparison:
    specs = {x.name: x.at(sizes).inputs for x in functions}
    samples = {name: draw_inputs(own, stretched(given, own)) for name, own in specs.items()}

    def timed(rounds: int, secs: float, *calls: Callable[[], object]) -> list[float]:
        samplers = {call: partial(timeit, call, number=1) for call in calls}
        block_secs = secs / rounds / len(calls)
        return list(in_turns(samplers, rounds, block_secs, own_threads=True).values())

    def ours() -> None:
        for name, sample in samples.items():
            library[name].run(sample)

    if peer is None:
        (alone,) = timed(1, duration, ours)
        return Comparison(threads, alone, alone, sizes=sizes)
    (sample,) = samples.values()
    calls = peer.calls(sample)
    secs, *peers = timed(rounds, duration * 2 / 3, ours, *calls.values())
    alone, *peers_alone = timed(1, duration / 3, ours, *calls.values())
    expected = calls[_REFERENCE]()
    figures: dict[str, Any] = {"error": error_of(library.run(sample), expected)}
    for (name, call), own, apart in zip(calls.items(), peers, peers_alone, strict=True):
        figures |= {f"{name}_secs": own, f"{name}_secs_alone": apart}
        if name == _REFERENCE:
            figures["ratio"] = secs / own
        else:
            figures |= {f"{name}_ratio": secs / own, f"{name}_error": error_of(call(), expected)}
    return Comparison(threads, secs, alone, sizes=sizes, **figures)


class _Peer:
    """The model in ONNX Runtime, and in OpenVINO unless it has to be cut."""

    def __init__(self, path: Path, signature: Signature, threads: int) -> None:
        from ..frontend.onnx.cutting import Part, cut
        from ..frontend.onnx.file import load_onnx
        from ..frontend.onnx.inputs import inputs_of
        from ..frontend.onnx.sessions import open_session, run_session, within_reach

        model, names = load_onnx(path), [spec.name for spec in signature.outputs]
        self._path, self._threads = path, threads
        computed = {name for node in model.graph.node for name in node.output}
        has_own_outputs = names == [value.name for value in model.graph.output]
        outputs = [] if has_own_outputs or not computed.issuperset(names) else names
        fed = [spec.name for spec in signature.inputs]
        part = cut(model, Part(outputs, [name for name in fed if name in computed], fed))
        self._is_cut = part is not model
        model, sample = within_reach(part), draw_inputs(signature.inputs, {})
        try:
            ordered_inputs(inputs_of(model.graph, {}, sample)[0], sample)
        except InputError as error:
            raise InputError(f"cannot compare the library with {path}: {error}") from None
        self._run = partial(run_session, open_session(model, threads))
        theirs = ", ".join(format_shape(output.shape) for output in self._run(sample))
        ours = ", ".join(format_shape(spec.shape) for spec in signature.outputs)
        if ours != theirs:
            raise InputError(
                f"{path} is another model: it returns {theirs}, and the library {ours}"
            )

    def calls(self, sample: Arrays) -> dict[str, Callable[[], list[np.ndarray]]]:
        """By the names that their figures have in a `Comparison`."""
        calls: dict[str, Callable[[], list[np.ndarray]]] = {_REFERENCE: partial(self._run, sample)}
        for name, may_round in () if self._is_cut else _OPENVINO.items():
            if not (call := openvino_call(self._path, sample, self._threads, may_round=may_round)):
                break
            calls[name] = call
        return calls
