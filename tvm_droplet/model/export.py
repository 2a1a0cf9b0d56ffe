"""From a network and its tuning records to a verified library."""

import os
from dataclasses import replace
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from ..destination import Destination
from ..errors import TuningError
from .build import apply_schedules, compile_module
from .metadata import Signature
from .network import Network
from .runtime import Library
from .tensors import Arrays, sample_inputs
from .writing import check_exportable, write_library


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
