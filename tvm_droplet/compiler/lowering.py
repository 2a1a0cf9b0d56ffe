"""Run the graph passes, and check their result before any time goes into tuning."""

import logging
from dataclasses import replace

import tvm
from tvm.target import Target

from ..errors import InputError, cause
from ..frontend.model import Model
from ..runtime.library import ModelFunction
from ..runtime.metadata import Signature
from ..targets.target import device_kind, host_target, runs_here, threads_of
from ..verify.agreement import model_tolerance
from .build import apply_schedules, compile_module
from .passes import Form, forms_for, graph_passes
from .relax_graph import kernels

logger = logging.getLogger(__name__)


class _Unsound(Exception):
    """The model does not compile, or not to the right results."""


def lower(model: Model, target: Target) -> Model:
    """The model as fused kernels, in the fastest form whose untuned build is right."""
    try:
        return _fastest_sound_form(model, target)
    except _Unsound as failure:
        for node in model.nodes():
            try:
                _fastest_sound_form(node, target)
            except _Unsound as fault:
                raise InputError(f"{node.name} is not supported: {fault}") from failure
        raise InputError(f"the model is not supported: {failure}") from failure


def _fastest_sound_form(model: Model, target: Target) -> Model:
    forms, setback = forms_for(model.mod, target), None
    for form in forms:
        try:
            lowered = _checked(model, target, form)
            break
        except _Unsound as failure:
            if form is forms[-1]:
                raise
            setback = f"the model keeps {form.fallback}, {failure}"
    if setback:
        logger.warning("%s", setback)
    return lowered


def _checked(model: Model, target: Target, form: Form) -> Model:
    host, reference = target if runs_here(target) else host_target(), model.reference
    try:
        mod = graph_passes(model.mod, target, form)
        built = compile_module(apply_schedules(mod, None, host)[0], host)
        signature, device = Signature("main", "main", model.inputs), tvm.device(device_kind(host))
        outputs = ModelFunction(built, signature, device, threads_of(host)).run(reference.inputs)
    except Exception as error:
        raise _Unsound(f"it does not compile and run: {cause(error)}") from error
    passed = [p for func in kernels(mod).values() for p in func.params if tvm.tirx.is_buffer_var(p)]
    tolerance = model_tolerance(str(tensor.dtype) for tensor in (*passed, *reference.outputs))
    reference = replace(reference, tolerance=max(reference.tolerance, tolerance))
    if fault := reference.mismatch(outputs):
        raise _Unsound(fault)
    return Model(model.name, mod, model.inputs, model.run, reference)
