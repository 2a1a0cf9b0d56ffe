"""A model that is ready for tuning, and known to compile to the right results."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tvm
from tvm import relax
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tvm_droplet.errors import InputError
from tvm_droplet.model import cpu
from tvm_droplet.model.agreement import QUANTISED_TOLERANCE, disagreement, tolerance_for
from tvm_droplet.model.blocks import has_contraction
from tvm_droplet.model.build import apply_schedules, compile_module
from tvm_droplet.model.failures import cause
from tvm_droplet.model.metadata import Signature
from tvm_droplet.model.passes import front_passes, kernels
from tvm_droplet.model.relax_graph import call_order, signature_of, uses_operator
from tvm_droplet.model.runtime import model_function
from tvm_droplet.model.tensors import Arrays, TensorSpec, sample_inputs
from tvm_droplet.target import host_target

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger(__name__)

Reference = Callable[[Arrays], list[np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A model after the front passes, with what it takes to check a build of it."""

    name: str
    mod: tvm.IRModule = dataclasses.field(repr=False)
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: Computes the right outputs for any inputs.
    reference: Reference = dataclasses.field(repr=False)
    #: The inputs on which the untuned model was checked, and their right outputs.
    sample: Arrays = dataclasses.field(repr=False)
    expected: Sequence[np.ndarray] = dataclasses.field(repr=False)
    tolerance: float

    @property
    def signature(self) -> Signature:
        return Signature(self.name, "main", self.inputs, self.outputs)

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
            key=lambda task: (position.get(task.task_name, len(position)), task.task_name),
        )
        if target.kind.name != "llvm":
            return tasks
        return [task for task in tasks if has_contraction(task.mod["main"])] or tasks


def from_onnx(
    source: "str | os.PathLike[str] | ModelProto",
    *,
    target: Target,
    shapes: "dict[str, Sequence[int]] | None" = None,
    inputs: Arrays | None = None,
    seed: int = 0,
    name: str | None = None,
) -> Network:
    """Import an ONNX model, and refuse it unless it compiles to what ONNX Runtime computes."""
    # onnx and onnxruntime load only for those who use them.
    from tvm_droplet.model import onnx_blame, onnx_inputs
    from tvm_droplet.model.onnx_file import read_onnx
    from tvm_droplet.model.onnx_import import import_model
    from tvm_droplet.model.onnx_normalise import normalise
    from tvm_droplet.model.onnx_runtime import reference_outputs

    if isinstance(source, str | os.PathLike):
        model, name = read_onnx(Path(source)), name or Path(source).stem
        reference = partial(reference_outputs, Path(source).absolute())
    else:
        model, name = source, name or source.graph.name or "model"
        reference = partial(reference_outputs, source)
    specs = onnx_inputs.input_specs(model.graph, shapes or {}, inputs or {})
    output_names = [value.name for value in model.graph.output]
    for value in model.graph.output:
        onnx_inputs.dtype_of(value)
    quantised = any("Quant" in node.op_type for node in model.graph.node)
    model = normalise(model, specs)
    mod = import_model(model)
    sample, expected = _sample(specs, reference, inputs, seed)
    outputs = _specs_of(output_names, expected)
    least = QUANTISED_TOLERANCE if quantised else 0.0
    try:
        return _lowered(
            Network(name, mod, specs, outputs, reference, sample, expected, least), target
        )
    except _Unsound as failure:

        def check(alone: "ModelProto", fed: Arrays, right: list[np.ndarray]) -> str | None:
            results = _specs_of([value.name for value in alone.graph.output], right)
            fed_specs = _specs_of(list(fed), list(fed.values()))
            try:
                part = import_model(alone)
                _lowered(
                    Network("", part, fed_specs, results, reference, fed, right, least), target
                )
            except (_Unsound, InputError) as error:
                return str(error)
            return None

        culprit = onnx_blame.first_faulty_node(model, sample, check)
        raise InputError(culprit or f"{name} is not supported: {failure}") from failure


def from_relax(
    mod: tvm.IRModule, *, target: Target, inputs: Arrays | None = None, seed: int = 0
) -> Network:
    """Prepare a Relax module's ``main``. Its plain, unfused build is the reference."""
    signature = signature_of(mod)
    host = _checking_target(target)
    try:
        plain = compile_module(relax.transform.DecomposeOpsForInference()(mod), host)
    except Exception as error:
        raise InputError(f"the Relax module does not compile: {cause(error)}") from error
    reference = model_function(plain, signature, cpu.thread_count(host)).run
    sample, expected = _sample(signature.inputs, reference, inputs, seed)
    outputs = _specs_of([f"output{index}" for index in range(len(expected))], expected)
    network = Network("main", mod, signature.inputs, outputs, reference, sample, expected, 0.0)
    try:
        return _lowered(network, target)
    except _Unsound as failure:
        raise InputError(f"the Relax module is not supported: {failure}") from failure


class _Unsound(Exception):
    """The model does not compile, or not to the right results."""


def _lowered(imported: Network, target: Target) -> Network:
    """Run the front passes, in the first layout whose untuned build gives the right results."""
    if uses_operator(imported.mod, "relax.nn.conv2d"):
        try:
            return _checked(imported, target, channels_last=True)
        except _Unsound as failure:
            network = _checked(imported, target, channels_last=False)
            logger.warning(
                "the model keeps its own, slower layout; with channels last, %s", failure
            )
            return network
    return _checked(imported, target, channels_last=False)


def _checked(imported: Network, target: Target, *, channels_last: bool) -> Network:
    host = _checking_target(target)
    try:
        mod = front_passes(imported.mod, channels_last=channels_last)
        built = compile_module(apply_schedules(mod, None, host)[0], host)
        run = model_function(built, imported.signature, cpu.thread_count(host)).run
        actual = run(imported.sample)
    except Exception as error:
        raise _Unsound(f"it does not compile and run: {cause(error)}") from error
    tolerance = max(imported.tolerance, tolerance_for(_dtypes(mod, imported.outputs)))
    names = [spec.name for spec in imported.outputs]
    if problem := disagreement(names, actual, imported.expected, tolerance):
        raise _Unsound(problem)
    return dataclasses.replace(imported, mod=mod, tolerance=tolerance)


def _checking_target(target: Target) -> Target:
    return target if cpu.runs_here(target) else host_target()


def _sample(
    specs: Sequence[TensorSpec], reference: Reference, given: Arrays | None, seed: int
) -> tuple[Arrays, list[np.ndarray]]:
    sample = sample_inputs(specs, seed, given)
    expected = reference(sample)
    if len(given or {}) < len(specs) and not all(np.isfinite(a).all() for a in expected):
        # Roots and logarithms of negative numbers would leave little to compare.
        sample = sample_inputs(specs, seed, given, positive=True)
        expected = reference(sample)
    return sample, expected


def _specs_of(names: Sequence[str], arrays: Sequence[np.ndarray]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(n, a.shape, a.dtype.name) for n, a in zip(names, arrays, strict=True))


def _dtypes(mod: tvm.IRModule, outputs: Sequence[TensorSpec]) -> Iterator[str]:
    yield from (spec.dtype for spec in outputs)
    for func in kernels(mod).values():
        yield from (str(param.dtype) for param in func.params if tvm.tirx.is_buffer_var(param))
