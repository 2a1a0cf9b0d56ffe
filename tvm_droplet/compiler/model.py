"""A model that is ready for tuning, and known to compile to the right results."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import tvm
from tvm import relax
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import InputError
from ..runtime.library import model_function
from ..runtime.tensors import Arrays, TensorSpec
from ..schedules.loop_nest import has_contraction
from ..targets.target import reference_target
from .build import compile_module
from .failures import cause
from .lowering import (
    Example,
    Reference,
    Unsound,
    draw_example,
    lower,
    place_of,
)
from .relax_graph import call_order, signature_of

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True, eq=False)
class Network:
    """A model after the front passes, with what it takes to check a build of it."""

    name: str
    mod: tvm.IRModule = field(repr=False)
    reference: Reference = field(repr=False)
    #: What the untuned model was checked on.
    example: Example = field(repr=False)
    tolerance: float

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.example.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.example.outputs

    def tasks(self, target: Target) -> list[ms.ExtractedTask]:
        """The kernels worth tuning, in the order in which the model first calls them.

        On a CPU these are the convolutions and matmuls, if there are any. MetaSchedule tiles no
        other kernel, and so would leave pooling and row sums scalar, unlike the default schedule.
        """
        position = {name: index for index, name in enumerate(call_order(self.mod))}
        tasks = sorted(
            (
                task
                for task in ms.relax_integration.extract_tasks(self.mod, target)
                if not task.mod["main"].attrs.get("tirx.is_scheduled")
            ),
            key=lambda task: position[task.task_name],
        )
        if target.kind.name != "llvm":
            return tasks
        return [task for task in tasks if has_contraction(task.mod["main"])] or tasks


def from_onnx(
    source: "str | os.PathLike[str] | ModelProto",
    *,
    target: Target,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Arrays | None = None,
    seed: int = 0,
) -> Network:
    """Import an ONNX model, and refuse it unless it compiles to what ONNX Runtime computes."""
    # onnx and onnxruntime load only for those who use them.
    from ..frontend.onnx.read import lower_onnx

    lowered, reference = lower_onnx(source, target, shapes or {}, inputs or {}, seed)
    name = Path(source).stem if isinstance(source, str | os.PathLike) else source.graph.name
    return Network(name or "model", lowered.mod, reference, lowered.example, lowered.tolerance)


def from_relax(
    mod: tvm.IRModule, *, target: Target, inputs: Arrays | None = None, seed: int = 0
) -> Network:
    """Prepare a Relax module's ``main``. Its plain, unfused build is the reference."""
    signature = signature_of(mod)
    host = reference_target(target)
    try:
        plain = compile_module(relax.transform.DecomposeOpsForInference()(mod), host)
    except Exception as error:
        raise InputError(f"the Relax module does not compile: {cause(error)}") from error
    reference = model_function(plain, signature, place_of(host)).run
    example = draw_example(signature.inputs, reference, inputs or {}, seed)
    try:
        lowered = lower(mod, example, target, least_tolerance=0.0)
    except Unsound as failure:
        raise InputError(f"the Relax module is not supported: {failure}") from failure
    return Network("main", lowered.mod, reference, example, lowered.tolerance)
