"""Run the graph passes, and check their result before any time goes into tuning."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import InputError, cause
from ..frontend.model import Model
from ..frontend.origins import ancestry_of
from ..frontend.ranges import formula_of
from ..runtime.library import Library
from ..runtime.metadata import Signature
from ..runtime.on_tvm import model_of
from ..runtime.tensors import TensorSpec, specs_of
from ..schedules.sizes import size_of
from ..targets.target import device_kind, host_target, runs_here, threads_of
from ..verify.agreement import model_tolerance
from ..verify.probes import PROBES
from ..verify.reference import Reference
from .build import compile_module
from .choices import Choices
from .native.models import has_native_runtime, in_memory, tensors_in
from .passes import Form, forms_for, prepared
from .relax_graph import kernels
from .variants import Lowerings, schedule

logger = logging.getLogger(__name__)

# Its transforms lose this much precision. That shows where large sums meet a function like tanh.
_WINOGRAD_ERROR = 30


class Unsound(Exception):
    """The model does not compile, or not to the results of `reference`."""

    def __init__(self, reason: str, reference: Reference) -> None:
        super().__init__(reason)
        self.reference = reference


def lower(model: Model, target: Target) -> Model:
    """The model as fused kernels, in the fastest form whose untuned build is right."""
    if model.ranges and not has_native_runtime(target):
        raise InputError("a model takes ranges of sizes only for Linux on x86-64 or AArch64 CPUs")
    try:
        return _fastest_sound_form(model, target)
    except Unsound as failure:
        # It names the layer or the sizes, and rounding is no excuse.
        if failure.reference.tolerance.steps or not failure.reference.is_excusable:
            is_empty = not all(array.size for array in failure.reference.inputs.values())
            advice = "; if it takes a mean of an empty input, start that range at 1"
            raise InputError(
                f"the model is not supported: {failure}{advice * is_empty}"
            ) from failure
        case, verdicts = failure.reference.case, list(_verdicts(model, failure.reference, target))
        if faults := list(filter(None, verdicts)):
            raise InputError("; ".join(faults)) from failure
        if not verdicts or case == model.reference.case:
            raise InputError(f"the model is not supported: {failure}") from failure
        # A comparison or a rounding step can turn the last bit of a sum into any difference.
        reason = "every node alone is right, so the model magnifies rounding or makes a NaN there"
        logger.warning("%s; %s", failure, reason)
    return lower(replace(model, excused=model.excused | {case}), target)


def check(model: Model, database: ms.Database | None, target: Target) -> None:
    """Build a lowered model, and raise `Unsound` unless it passes all its references."""
    with _blaming(model.reference):
        function = _runnable(model, database, target)
    for reference in model.references():
        with _blaming(reference):
            fault = reference.mismatch(function.run(reference.inputs))
        if fault:
            raise Unsound(fault, reference)


def signature_of(model: Model) -> Signature:
    outputs = specs_of(model.reference.output_names, model.reference.outputs)
    if model.ranges is None:
        return Signature(model.name, "main", model.inputs, outputs)
    pairs = zip(outputs, _outputs_of(model), strict=True)
    outputs = tuple(replace(spec, shape=own.shape) for spec, own in pairs)
    return Signature(model.name, "main", model.ranges.inputs, outputs, (), model.dimensions)


def _outputs_of(model: Model) -> Iterator[TensorSpec]:
    """As the graph has them."""
    for number, kind in enumerate(tensors_in(model.mod["main"].body.body.ty)):
        shape = tuple(formula_of(size_of(size), model.dimensions) for size in kind.shape)
        yield TensorSpec(str(number), shape, str(kind.dtype))


@contextlib.contextmanager
def _blaming(reference: Reference) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = f"with {reference.case}, " * (not reference.is_excusable)
        raise Unsound(f"{where}it does not compile and run: {cause(error)}", reference) from error


def _verdicts(model: Model, reference: Reference, target: Target) -> Iterator[str]:
    """For each part of the model its fault, or "" if it has none."""
    for part in model.nodes(reference):
        try:
            _fastest_sound_form(part, target)
            yield ""
        except Unsound as fault:
            inner = list(_verdicts(part, part.reference, target))
            yield from inner or [f"{part.name} is not supported: {fault}"]


def _runnable(model: Model, database: ms.Database | None, target: Target) -> Library:
    (mod, program, _), signature = schedule(model, database, target), signature_of(model)
    if program:
        # So that the check can tell if they are not the reference's.
        signature = replace(signature, outputs=tuple(_outputs_of(model)))
        return Library([signature], {signature.name: in_memory(program, signature, target)})
    device = tvm.device(device_kind(target))
    return model_of(compile_module(mod, target), signature, device, threads_of(target))


def _fastest_sound_form(model: Model, target: Target) -> Model:
    forms, setback = forms_for(model.mod, target), None
    for form in forms:
        try:
            lowered = _checked(model, target, form)
            break
        except Unsound as failure:
            # No layout is wrong on some values alone.
            is_by_values = failure.reference.case in (probe.name for probe in PROBES)
            if form is forms[-1] or (is_by_values and not form.templates):
                raise
            setback = f"the model keeps {form.fallback}, {failure}"
    if setback:
        logger.warning("%s", setback)
    return lowered


def _checked(model: Model, target: Target, form: Form) -> Model:
    reference = model.reference
    with _blaming(reference):
        graph = prepared(model.mod, form, is_quantised=reference.tolerance.is_quantised)
        lowerings = Lowerings(graph, target, form, model.dimensions)
        mod = lowerings(choices := Choices())
    passed = [p for func in kernels(mod).values() for p in func.params if tvm.tirx.is_buffer_var(p)]
    tolerance = model_tolerance(str(tensor.dtype) for tensor in (*passed, *reference.outputs))
    reference = replace(reference, tolerance=max(reference.tolerance, tolerance))
    lowered = replace(model, mod=mod, reference=reference, nodes=lambda _: (), by_layer=None)
    lowered = replace(
        lowered, lowerings=lowerings, sites=choices.sites, ancestry=ancestry_of(model.mod)
    )
    if any(re.search("(?<!integer_)winograd", name.name_hint) for name in kernels(mod)):
        lowered = replace(lowered, probes=partial(_loosened, model.probes))
    if model.by_layer:
        _checked(model.by_layer, target, form)
    check(lowered, None, target if runs_here(target) else host_target())
    return replace(
        lowered, switchable=model.switchable and _checked(model.switchable, target, form)
    )


def _loosened(
    probes: Callable[[Reference], Iterable[Reference]], ordinary: Reference
) -> Iterable[Reference]:
    relative = max(
        ordinary.tolerance.relative, _WINOGRAD_ERROR * model_tolerance(["float32"]).relative
    )
    return probes(replace(ordinary, tolerance=ordinary.tolerance._replace(relative=relative)))
