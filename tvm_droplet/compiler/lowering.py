"""Run the front passes, and prove them on an example before any time goes into tuning."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tvm
from tvm.target import Target

from ..errors import InputError
from ..runtime import threads as cpu
from ..runtime.library import Place, model_function
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, TensorSpec, sample_inputs, specs_of
from ..targets.target import device_kind, host_target, runs_here
from ..verify.agreement import disagreement, tolerance_for
from .build import apply_schedules, compile_module
from .failures import cause
from .passes import front_passes, kernels
from .relax_graph import uses_operator

logger = logging.getLogger(__name__)

#: Computes a model's right outputs for any inputs.
Reference = Callable[[Arrays], list[np.ndarray]]


class _Form(NamedTuple):
    channels_last: bool
    winograd: bool
    loss: str = ""  # what a model keeps if this form fails


# Winograd's spreads a rounding error over a whole tile, which a model may not bear.
_WINOGRAD = _Form(True, True, "its slower convolutions; with Winograd's")
_CHANNELS_LAST = _Form(True, False, "its own, slower layout; with channels last")
_OWN_LAYOUT = _Form(False, False)


class Unsound(Exception):
    """The model does not compile, or not to the right results."""


@dataclass(frozen=True, eq=False)
class Example:
    """Inputs of a model, and its right outputs for them."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arrays: Arrays
    expected: Sequence[np.ndarray]

    def problem_with(self, run: Reference, tolerance: float) -> str | None:
        names = [spec.name for spec in self.outputs]
        return disagreement(names, run(self.arrays), self.expected, tolerance)


@dataclass(frozen=True, eq=False)
class Lowered:
    """A module of fused kernels, and the check that its untuned build has passed."""

    mod: tvm.IRModule
    example: Example
    tolerance: float


def draw_example(
    specs: Sequence[TensorSpec],
    reference: Reference,
    given: Arrays,
    seed: int,
    output_names: Sequence[str] | None = None,
) -> Example:
    """Complete the ``given`` inputs with seeded ones, and compute the right outputs."""
    arrays, expected = sample_inputs(specs, seed, given), None
    with contextlib.suppress(InputError):
        expected = reference(arrays)
    if expected is None or not all(np.isfinite(array).all() for array in expected):
        # Divisions by zero, and roots of negative numbers, would leave little to compare.
        arrays = sample_inputs(specs, seed, given, positive=True)
        expected = reference(arrays)
    names = output_names or [f"output{index}" for index in range(len(expected))]
    return Example(tuple(specs), specs_of(names, expected), arrays, expected)


def lower(mod: tvm.IRModule, example: Example, target: Target, least_tolerance: float) -> Lowered:
    """Lower in the fastest form whose untuned build gives the right results."""
    host, setback = checking_target(target), None
    for form in _forms(mod, target):
        try:
            lowered = _lower(mod, example, host, least_tolerance, form)
            break
        except Unsound as failure:
            if form is _OWN_LAYOUT:
                raise
            setback = f"the model keeps {form.loss}, {failure}"
    if setback:
        logger.warning("%s", setback)
    return lowered


def _forms(mod: tvm.IRModule, target: Target) -> list[_Form]:
    if not uses_operator(mod, "relax.nn.conv2d"):
        return [_OWN_LAYOUT]
    if target.kind.name != "llvm":
        return [_CHANNELS_LAST, _OWN_LAYOUT]
    return [_WINOGRAD, _CHANNELS_LAST, _OWN_LAYOUT]


def checking_target(target: Target) -> Target:
    return target if runs_here(target) else host_target()


def place_of(target: Target) -> Place:
    return Place(tvm.device(device_kind(target)), cpu.thread_count(target))


def _lower(
    mod: tvm.IRModule, example: Example, host: Target, least_tolerance: float, form: _Form
) -> Lowered:
    signature = Signature("main", "main", example.inputs, example.outputs)
    try:
        mod = front_passes(mod, channels_last=form.channels_last, winograd=form.winograd)
        built = compile_module(apply_schedules(mod, None, host)[0], host)
        tolerance = max(least_tolerance, tolerance_for(_dtypes(mod, example.outputs)))
        untuned = model_function(built, signature, place_of(host))
        problem = example.problem_with(untuned.run, tolerance)
    except Exception as error:
        raise Unsound(f"it does not compile and run: {cause(error)}") from error
    if problem:
        raise Unsound(problem)
    return Lowered(mod, example, tolerance)


def _dtypes(mod: tvm.IRModule, outputs: Sequence[TensorSpec]) -> Iterator[str]:
    yield from (spec.dtype for spec in outputs)
    for func in kernels(mod).values():
        yield from (str(param.dtype) for param in func.params if tvm.tirx.is_buffer_var(param))
