"""A kernel as it was given: the reference for every schedule of it."""

import json
import time
from dataclasses import replace

import numpy as np
import tvm
from tvm.s_tir import Schedule

from ..layers.catalogue import layer_of
from ..layers.settings import note_settings, written_out
from ..loops.exact_floats import all_with_exact_floats
from ..loops.from_zero import all_from_zero
from ..loops.loop_nest import nests_of, nodes_of, tensor_dtypes
from ..loops.nests.statements import Unanalysable
from ..runtime.tensors import Arrays
from .agreement import Tolerance, epsilon_of, schedule_tolerance
from .former_values import former_values_matter
from .guards import guarded
from .inputs import Given, draw_inputs, is_float, kernel_integers
from .parameters import Parameter, fills, has_branches, is_started, parameters_of, rereads
from .reference import Reference, compute_reference


class UnscheduledKernel:
    def __init__(self, mod: tvm.IRModule, target: str = "llvm") -> None:
        (self.func,) = mod.functions.values()
        self.parameters = parameters_of(self.func)
        exact = all_with_exact_floats(all_from_zero(guarded(_with_roundings(mod))))
        self.module = tvm.tirx.build(exact, tvm.target.Target(target))
        self.secs = 0.0  # of its latest call
        self._mod, self._target = mod, target

    def reference(self, given: Given) -> Reference:
        """Its inputs have values for the outputs too, so that a missed write shows."""
        terms = max((nest.terms for nest in nests_of(self.func)), default=1)
        dtypes = tensor_dtypes(self.func)
        tolerance = schedule_tolerance(dtypes, terms)
        operators = {getattr(call.op, "name", "") for call in nodes_of(self.func.body, tvm.ir.Call)}
        if "tirx.nearbyint" in operators:  # a fused multiply-add may tip a value over a tie
            tolerance = tolerance._replace(steps=1)
        names = [parameter.name for parameter in self.parameters if parameter.is_output]
        given = {**self._sized_inputs(given), **given}
        reference = compute_reference(
            self.run, self.parameters, given, names, tolerance, kernel_integers
        )
        if not any(map(_is_narrow, dtypes)) or not (exact := self._run_wide(reference.inputs)):
            return reference
        # A few values are too small a sample of the kernel's error to judge by it alone.
        fewest = max(1, min(output.size for output in exact))
        floor = max(2 * epsilon_of(dtypes), tolerance.relative / 4 / fewest)
        return replace(reference, tolerance=Tolerance(floor), exact_outputs=exact)

    def updated_in_place(self, given: Given) -> list[str]:
        """The outputs whose former values go into the result, or stay in a part of it."""
        found, suspects = list[Parameter](), list[Parameter]()
        for parameter, tensor in zip(self.parameters, self.func.params, strict=True):
            if parameter.is_output and (rereads(self.func, tensor) or not fills(self.func, tensor)):
                (found if _may_matter(self.func, tensor) else suspects).append(parameter)
        first = self.reference(given) if suspects else None
        for suspect in suspects:  # a trial shows what a call or a sum leaves unwritten
            assert first is not None
            other = draw_inputs([suspect], {}, kernel_integers, seed=1)
            outputs = zip(self.run({**first.inputs, **other}), first.outputs, strict=True)
            if any(ours.tobytes() != theirs.tobytes() for ours, theirs in outputs):
                found.append(suspect)
        return [parameter.name for parameter in found]

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        tensors = {name: tvm.runtime.tensor(array) for name, array in arrays.items()}
        function, start = self.module[self.module.entry_name], time.perf_counter()
        function(*tensors.values())
        self.secs = time.perf_counter() - start
        return [tensors[p.name].numpy() for p in self.parameters if p.is_output]

    def _sized_inputs(self, given: Given) -> Arrays:
        """For those parameters of a layer that a model has much smaller values in."""
        layer, arrays = layer_of(self.func), {}
        sizes = layer.input_sizes if layer else {}
        for position, (tensor, spec) in enumerate(
            zip(self.func.params, self.parameters, strict=True)
        ):
            if tensor in sizes and position not in given:
                drawn = draw_inputs([spec], {}, seed=1)[spec.name]
                arrays[spec.name] = drawn / np.float32(sizes[tensor])
        return arrays

    def _run_wide(self, inputs: Arrays) -> list[np.ndarray] | None:
        """With float32 for every narrower type. One that handles their bits has no such form."""
        graph = json.loads(tvm.ir.save_json(self._mod))
        for node in graph["nodes"]:
            if node["type"] == "ir.PrimType" and _is_narrow(node["data"]["dtype"]):
                node["data"]["dtype"] = "float32"
        try:
            wide = UnscheduledKernel(tvm.ir.load_json(json.dumps(graph)), self._target)
            return wide.run({p.name: inputs[p.name].astype(p.dtype) for p in wide.parameters})
        except Exception:  # TVM raises many types
            return None


def _with_roundings(mod: tvm.IRModule) -> tvm.IRModule:
    """A rounded layer's formula leaves its roundings out. All of its settings make the same."""
    ((name, func),) = mod.functions_items()
    if (layer := layer_of(func)) is None or not layer.is_rounded:
        return mod
    noted = note_settings(Schedule(tvm.IRModule({"main": func})), layer, layer.default).mod
    return tvm.IRModule({name: written_out(noted["main"])})


def _is_narrow(dtype: str) -> bool:
    return is_float(dtype) and tvm.DataType(dtype).bits < 32


def _may_matter(func: tvm.tirx.PrimFunc, tensor: tvm.tirx.Var) -> bool:
    """Whether the former values of an output may matter on some data, if not on random ones."""
    is_plain = not rereads(func, tensor) and not has_branches(func)
    if is_plain and is_started(func, tensor):  # over an empty range, such a sum is 0
        return False
    try:
        return former_values_matter(func, tensor)
    except Unanalysable:
        return not is_plain
