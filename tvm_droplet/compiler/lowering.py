"""Run the graph passes, and check their result before any time goes into tuning."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import InputError, cause
from ..experience.experience import Experience
from ..frontend.model import Imported, outputs_of
from ..graph.choices import Choices, Decision
from ..graph.origins import ancestry_of
from ..graph.relax_graph import constant_positions, kernels
from ..graph.repeats import has_open_loops
from ..layers.winograd import DIRECT
from ..program.models import has_native_runtime, in_memory
from ..runtime.metadata import Signature
from ..runtime.on_tvm import model_of
from ..runtime.tensors import specs_of
from ..targets.target import device_kind, runnable_here, threads_of
from ..verify.agreement import model_tolerance
from ..verify.on_trial import OnTrial
from ..verify.reference import Kind, Reference
from .build import compile_module
from .passes import Form, forms_for, prepared
from .variants import Lowered, Lowerings, schedule

logger = logging.getLogger(__name__)


class Unsound(Exception):
    """The model does not compile, or not to the results of `reference`."""

    def __init__(self, reason: str, reference: Reference) -> None:
        super().__init__(reason)
        self.reference = reference


def lower(model: Imported, target: Target, experience: Experience | None = None) -> Lowered:
    """The model as fused kernels, in the fastest form whose untuned build is right."""
    if model.ranges and not has_native_runtime(target):
        raise InputError("a model takes ranges of sizes only for Linux on x86-64 or AArch64 CPUs")
    if has_open_loops(model.mod) and not has_native_runtime(target):
        raise InputError(
            "a Loop whose number of steps depends on data needs Linux on an x86-64 or AArch64 CPU"
        )
    try:
        return _fastest_sound_form(model, target, experience)
    except Unsound as failure:
        raise InputError(_refusal(model, failure, target)) from failure


def check(model: Lowered, database: ms.Database | None, target: Target) -> list[str]:
    """Build a lowered model, and raise `Unsound` if it fails a reference.

    Returns the probes that had to be dropped.
    """
    with _blaming(model.reference):
        trial = _on_trial(model, database, target)
    dropped = []
    for reference in trial.rounds(model.references()):
        with _blaming(reference):
            verdict = trial.judge(reference, trial.library.run)
        if verdict.fault:
            raise Unsound(verdict.fault, reference)
        if verdict.dropped:
            dropped.append(verdict.dropped)
    return dropped


def _refusal(model: Imported, failure: Unsound, target: Target) -> str:
    """What to tell the user, with the nodes at fault where those can be found."""
    reference = failure.reference
    # The failure names a quantised layer, or the sizes, already.
    if not reference.tolerance.steps and reference.kind is not Kind.OTHER_SIZES:
        faults = list(filter(None, _verdicts(model, reference, target)))
        return "; ".join(faults) or f"the model is not supported: {failure}"
    if all(array.size for array in reference.inputs.values()):
        return f"the model is not supported: {failure}"
    advice = "if it takes a mean of an empty input, start that range at 1"
    return f"the model is not supported: {failure}; {advice}"


def signature_of(model: Lowered) -> Signature:
    """Its library's inputs and outputs, with formulas for the sizes that vary."""
    outputs = specs_of(model.reference.output_names, model.reference.outputs)
    inputs = model.inputs
    if model.ranges is not None:
        pairs = zip(outputs, outputs_of(model.mod, model.dimensions), strict=True)
        outputs = tuple(replace(spec, shape=own.shape) for spec, own in pairs)
        inputs = model.ranges.inputs
    return Signature(
        model.name, "main", inputs, outputs, (), model.dimensions, model.accuracy, model.carried
    )


@contextlib.contextmanager
def _blaming(reference: Reference) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = f"with {reference.case}, " if reference.kind is Kind.OTHER_SIZES else ""
        raise Unsound(f"{where}it does not compile and run: {cause(error)}", reference) from error


def _verdicts(model: Imported, reference: Reference, target: Target) -> Iterator[str]:
    """For each part of the model its fault, or "" if it has none."""
    for part in model.nodes(reference):
        try:
            _fastest_sound_form(part, target)
            yield ""
        except Unsound as fault:
            inner = list(_verdicts(part, part.reference, target))
            yield from inner or [f"{part.name} is not supported: {fault}"]


def _on_trial(model: Lowered, database: ms.Database | None, target: Target) -> OnTrial:
    (mod, program), signature = schedule(model, database, target), signature_of(model)
    if program:
        # So that the check can tell if they are not the reference's.
        signature = replace(signature, outputs=tuple(outputs_of(model.mod, model.dimensions)))
        return OnTrial.native(signature, in_memory(program, signature, target))
    device = tvm.device(device_kind(target))
    return OnTrial(model_of(compile_module(mod, target), signature, device, threads_of(target)))


class _Checked(NamedTuple):
    model: Lowered
    dropped: list[str]


def _fastest_sound_form(
    model: Imported, target: Target, experience: Experience | None = None
) -> Lowered:
    forms, setback = forms_for(model.mod, target), None
    for form in forms:
        try:
            checked = _checked(model, target, form, experience)
            break
        except Unsound as failure:
            if form is forms[-1]:
                raise
            setback = f"the model keeps {form.fallback}, {failure}"
    # Winograd's rounding errors are the larger ones, so the direct form may lose fewer probes.
    if checked.dropped and form.winograd and _has_other_algorithms(checked.model):
        with contextlib.suppress(Unsound):
            direct = _checked(model, target, form._replace(winograd=False), experience)
            if len(direct.dropped) < len(checked.dropped):
                setback = f"the model keeps {form.fallback}, the check would leave out "
                checked, setback = direct, setback + checked.dropped[0]
    if setback:
        logger.warning("%s", setback)
    return checked.model


def _has_other_algorithms(model: Lowered) -> bool:
    return any(
        key.decision is Decision.ALGORITHM and site.value != DIRECT
        for key, site in model.sites.items()
    )


def _tensors_passed(mod: tvm.IRModule) -> Iterator[tvm.tirx.Var]:
    """To kernels, but for weights: those are only as narrow as holds them exactly."""
    constants = constant_positions(mod)
    for name, func in kernels(mod).items():
        weights = constants.get(name.name_hint, ())
        for position, parameter in enumerate(func.params):
            if tvm.tirx.is_buffer_var(parameter) and position not in weights:
                yield parameter


def _checked(
    model: Imported, target: Target, form: Form, experience: Experience | None
) -> _Checked:
    """The model lowered in one form. It raises `Unsound` if that form fails any check."""
    reference = model.reference
    with _blaming(reference):
        graph = prepared(model.mod, form, is_quantised=reference.tolerance.is_quantised)
        lowerings = Lowerings(graph, target, form, model.dimensions)
        mod = lowerings(choices := Choices())
    passed = list(_tensors_passed(mod))
    tolerance = model_tolerance(str(tensor.dtype) for tensor in (*passed, *reference.outputs))
    lowered = Lowered(
        model.name,
        mod,
        model.inputs,
        model.run,
        replace(reference, tolerance=max(reference.tolerance, tolerance)),
        model.probes,
        ranges=model.ranges,
        unchecked=model.unchecked,
        open_peer=model.open_peer,
        carrying=model.carrying if has_native_runtime(target) else None,
        noise=model.noise,
        lowerings=lowerings,
        sites=choices.sites,
        ancestry=ancestry_of(model.mod),
        experience=experience,
    )
    if model.by_layer:
        _checked(model.by_layer, target, form, experience)
    dropped = check(lowered, None, runnable_here(target))
    if model.switchable:
        branches = _checked(model.switchable, target, form, experience)
        lowered, dropped = replace(lowered, switchable=branches.model), dropped + branches.dropped
    return _Checked(lowered, dropped)
