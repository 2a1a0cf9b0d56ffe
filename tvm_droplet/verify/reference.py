"""A task's arguments, and what the unscheduled kernel makes of them."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm

from ..measure.timing import Timer
from .comparison import mismatch, rounding_tolerance
from .inputs import Supplied, is_float, make_arguments
from .parameters import longest_reduction, parameters_of, tensor_dtypes


@dataclass(frozen=True)
class Reference:
    arguments: list[np.ndarray]
    outputs: dict[int, np.ndarray]  # by position
    tolerance: float
    may_repack: bool
    secs: float

    @staticmethod
    def compute(
        mod: tvm.IRModule, target: str, supplied: Supplied, *, zeroed_outputs: bool = False
    ) -> Reference:
        (func,) = mod.functions.values()
        parameters = parameters_of(func)
        written = [i for i, parameter in enumerate(parameters) if parameter.is_output]
        module = tvm.tirx.build(mod, tvm.target.Target(target))
        for positive in (False, True):  # a root or a logarithm needs positive inputs
            arguments = make_arguments(parameters, supplied, positive=positive)
            for position in written if zeroed_outputs else ():
                arguments[position] = np.zeros_like(arguments[position])
            timer = Timer(module, [tvm.runtime.tensor(array) for array in arguments], tvm.cpu())
            first_secs = timer.call()
            outputs = {position: timer.arguments[position].numpy() for position in written}
            if not any(is_float(str(o.dtype)) and np.isnan(o).any() for o in outputs.values()):
                break
        tolerance = rounding_tolerance(tensor_dtypes(func), longest_reduction(func))
        may_repack = "layout_free" in mod.script()
        return Reference(arguments, outputs, tolerance, may_repack, timer.look(first_secs))

    @staticmethod
    def load(path: Path) -> Reference:
        with path.open("rb") as file:
            return pickle.load(file)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(self, file, pickle.HIGHEST_PROTOCOL)

    def judge(self, outputs: dict[int, np.ndarray]) -> str | None:
        """What is wrong with a schedule's outputs, if anything."""
        faults = (mismatch(outputs[i], self.outputs[i], self.tolerance) for i in self.outputs)
        return next(filter(None, faults), None)
