"""From a network and its tuning records to a verified library."""

import os
from dataclasses import replace
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from ..errors import TuningError
from ..runtime.library import Library
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, sample_inputs
from ..targets.machine import Destination
from .build import apply_schedules, compile_module
from .export import check_exportable, write_library
from .model import Network


def export_network(
    network: Network,
    database: ms.Database | None,
    destination: Destination,
    path: str | os.PathLike[str],
    *,
    inputs: Arrays | None = None,
) -> None:
    """Write the library to ``path`` if it agrees with the reference, on ``inputs`` if given."""
    check_exportable(path)
    example, target = network.example, destination.target
    if inputs:
        arrays = sample_inputs(network.inputs, 0, {**example.arrays, **inputs})
        example = replace(example, arrays=arrays, expected=network.reference(arrays))

    def verify(library: Library) -> None:
        if problem := example.problem_with(library.run, network.tolerance):
            raise TuningError(f"{path} was not written, for the tuned model is wrong: {problem}")

    mod, _ = apply_schedules(network.mod, database, target)
    write_library(
        lambda: compile_module(mod, target),
        "model",
        [Signature(network.name, "main", network.inputs, network.outputs)],
        destination,
        Path(path),
        verify=verify,
    )
