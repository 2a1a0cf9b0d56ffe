"""From the arguments of a session to the compiler's settings."""

import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, require_names, require_seconds, require_share, suggest
from ..runtime.cores import thread_count, usable_cores
from ..runtime.library import Description
from ..shapes.settling import Shapes, shape_from, size_from
from .onnx_runtime import CPU, onnxruntime
from .plan import GivenSizes, Settings

_SECS_FOR_A_TOLERANCE = 60.0


def settings_of(
    threads: int, time_limit: float | None, tolerance: float | None, inputs: object
) -> Settings:
    """With 0 `threads`, it takes all that it may."""
    tolerance = None if tolerance is None else require_share("tolerance", tolerance)
    secs = _SECS_FOR_A_TOLERANCE if tolerance else None
    secs = secs if time_limit is None else require_seconds("time_limit", time_limit)
    threads = min(thread_count(threads if threads > 0 else None), usable_cores())
    return Settings(threads, {}, secs, tolerance, _examples_in(inputs))


def why_not_compiled(options: Any, providers: Sequence[Any] | None) -> str | None:
    """With these, only ONNX Runtime can do what the caller has asked for."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "models are compiled only for Linux on x86-64 and AArch64"
    if options is not None and (options.enable_profiling or options.optimized_model_filepath):
        return "its options ask for ONNX Runtime's profile, or for its optimised model"
    if options is not None and options.has_providers():
        return "its options name providers"
    names = [x if isinstance(x, str) else x[0] for x in providers or ()]
    if names and names[0] != CPU:
        # Many programs name a GPU first, on machines without one too.
        first = next((x for x in names if x in onnxruntime().get_available_providers()), CPU)
        if first not in (CPU, "AzureExecutionProvider"):  # that one only calls remote models
            return f"it is to run on {first}"
    return None


def _examples_in(inputs: Any) -> list[dict[str, np.ndarray]]:
    feeds = [] if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    for feed in feeds:
        require_names("inputs", feed, "arrays")
    return [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]


def given_sizes(shapes: Shapes, inputs: Sequence[Description]) -> GivenSizes:
    """`shapes` is as for `tune`. A sum of dimensions is left out, since the calls show it."""
    declared = {spec.name: spec.shape for spec in inputs}
    labels = {x for shape in declared.values() for x in shape if isinstance(x, str)}
    by_label: dict[object, int | range] = {}
    by_place: dict[tuple[str, int], int | range] = {}
    for name, value in shapes.items():
        if name in declared:
            by_place |= _along_axes(name, shape_from(name, value), declared[name])
        elif name not in labels:
            hint = suggest(str(name), [*declared, *labels])
            raise InputError(f"{name!r} is neither an input nor a dimension of the model{hint}")
        elif not (isinstance(value, str) and any(label in value for label in labels)):
            by_label[name] = size_from(value, f"dimension {name!r}")
    for (name, axis), size in by_place.items():
        if isinstance(label := declared[name][axis], str):
            by_label.setdefault(label, size)
    return {
        name: [_as_range(by_place.get((name, at), by_label.get(x))) for at, x in enumerate(shape)]
        for name, shape in declared.items()
    }


def _along_axes(
    name: str, sizes: Sequence[int | range], declared: Sequence[object]
) -> Mapping[tuple[str, int], int | range]:
    fixed = [
        (own, size) for own, size in zip(declared, sizes, strict=False) if isinstance(own, int)
    ]
    if len(sizes) != len(declared) or any(own != size for own, size in fixed):
        raise InputError(f"the shape given for input {name!r} contradicts the model's {declared}")
    return {(name, axis): size for axis, size in enumerate(sizes)}


def _as_range(size: int | range | None) -> range | None:
    return range(size, size + 1) if isinstance(size, int) else size
