"""Measure the habits of a new CPU, by a short descent on a few typical layers."""

from dataclasses import replace

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op
from tvm.target import Target

from ..compiler.build import apply_schedules, as_workload
from ..compiler.passes import Form, as_kernels, prepared
from ..cpu.cpu import Cpu
from ..experience.experience import Experience
from ..experience.habits import alternatives, correct_habits
from ..experience.starts import likeness_of
from ..graph.choices import Choices
from ..graph.constants import constant
from ..graph.relax_graph import kernels
from ..layers.catalogue import layer_of
from ..measure.profiling import ModelClock
from ..program.models import in_memory, native_program
from ..runtime.metadata import Signature
from ..runtime.tensors import TensorSpec
from ..search.joint import JointDescent
from ..verify.agreement import Tolerance
from .in_place import InPlace, PlacedLayer, launches_of
from .workload import Task

#: Chains of matmuls that widen and narrow by turns: rows, two widths, and how many such pairs.
#: The first waits for its weights, which no core's cache holds, and the last for its inputs.
_CHAINS = (24, 512, 768, 12), (192, 384, 768, 3), (1536, 64, 192, 2)
_HEATS, _HEAT_SECS = 3, 0.7
_RIVALS, _MOST_NEW = 6, 32


def probe(experience: Experience, target: Target) -> None:
    """It adds the lessons of its layers, and corrects the habits by them."""
    layers, in_place = _layers(target, experience), InPlace(target, Tolerance(), seed=0)
    in_place.time_centres(layers)
    kinds = {kind for kind, _ in alternatives(experience.habits)}
    descent = JointDescent(layers, experience, kinds)
    for number in range(_HEATS):  # the later ones only time again what is still in doubt
        rivals = descent.ask(_RIVALS if number == 0 else _RIVALS // 2, _MOST_NEW * (number == 0))
        timed = in_place.time_rivals(layers, rivals, _HEAT_SECS)
        descent.tell({x: None if isinstance(own, str) else own.gains for x, own in timed.items()})
    correct_habits(experience)
    experience.is_probed = True


def _layers(target: Target, experience: Experience) -> list[PlacedLayer]:
    form, cpu = Form(templates=True), Cpu.of(target)
    mod, _ = as_kernels(prepared(_graph(), form), target, form, Choices(), {})
    habitual = Experience(experience.habits)
    program = native_program(apply_schedules(mod, None, target, habitual)[0], target, {})
    assert cpu is not None and program is not None
    specs = tuple(TensorSpec(str(n), chain[:2], "float32") for n, chain in enumerate(_CHAINS))
    engine = in_memory(program, Signature("probe", "main", specs, specs), target)
    clock = ModelClock(engine, [np.ones(spec.fixed_shape, "float32") for spec in specs])
    layers = []
    for name, func in kernels(mod).items():
        layer = layer_of(func, replace(cpu, habits=experience.habits))
        assert layer is not None
        launches = launches_of(name.name_hint, program.kernels, clock.first_secs)
        task = Task(name.name_hint, as_workload(func), len(launches))
        point = layer.knobs, likeness_of(func), tuple(layer.default.values())
        layers.append(
            PlacedLayer(*point, task=task, layer=layer, func=func, launches=launches, clock=clock)
        )
    return layers


def _graph() -> tvm.IRModule:
    builder, rng = relax.BlockBuilder(), np.random.default_rng(0)
    inputs = [relax.Var("x", relax.TensorType(chain[:2], "float32")) for chain in _CHAINS]
    with builder.function("main", inputs):
        with builder.dataflow():
            results = []
            for value, (_, narrow, wide, pairs) in zip(inputs, _CHAINS, strict=True):
                for shape in [(narrow, wide), (wide, narrow)] * pairs:
                    weights = (rng.random(shape, "float32") - 0.5) * (12 / shape[0]) ** 0.5
                    value = builder.emit(op.matmul(value, constant(weights)))
                results.append(value)
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get()
