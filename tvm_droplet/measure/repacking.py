"""The layout in which a candidate expects its weights.

MetaSchedule times a candidate without the block that repacks its weights. To compare its output
with the unscheduled kernel's, the runner has to repack them itself, so the builder leaves the
index expressions of that block beside the artifact.
"""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import SBlock

from ..verify.parameters import nodes_of

FILE_NAME = "repacking.pickle"
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
}


@dataclass(frozen=True)
class Repacking:
    position: int
    block: SBlock

    def apply(self, weights: np.ndarray) -> np.ndarray:
        variables = [axis.var for axis in self.block.iter_vars]
        extents = [int(axis.dom.extent) for axis in self.block.iter_vars]
        grid = dict(zip(variables, np.indices(extents, sparse=True), strict=True))
        store = self.block.body
        packed = np.zeros([int(extent) for extent in store.buffer.shape], weights.dtype)
        source = tuple(_evaluate(index, grid) for index in store.value.indices)
        destination = [_evaluate(index, grid) for index in store.indices]
        packed[tuple(np.broadcast_to(index, extents) for index in destination)] = weights[source]
        return packed


def save(mod: tvm.IRModule, folder: Path) -> None:
    (func,) = mod.functions.values()
    repackings = [
        Repacking(position, block)
        for block in nodes_of(func.body, SBlock)
        if "meta_schedule.layout_rewrite_preproc" in block.annotations
        for position, parameter in enumerate(func.params)
        if parameter.same_as(block.reads[0].source)
    ]
    (folder / FILE_NAME).write_bytes(pickle.dumps(repackings))


def load(artifact: str) -> list[Repacking] | None:
    """`None` for another builder's artifact, whose layout is unknown."""
    path = Path(artifact).with_name(FILE_NAME)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _evaluate(expression: Any, grid: dict[Any, np.ndarray]) -> Any:
    kind = type(expression).__name__
    if kind == "Var":
        return grid[expression]
    if kind == "IntImm":
        return int(expression)
    if kind == "Cast":
        return _evaluate(expression.value, grid)
    return _OPERATORS[kind](_evaluate(expression.a, grid), _evaluate(expression.b, grid))
