"""The layout in which a candidate expects its weights.

MetaSchedule times a candidate without the block that repacks its weights. To compare its output
with the unscheduled kernel's, the runner has to repack them itself, so the builder leaves that
block beside the artifact, as a kernel of its own.
"""

import pickle
from pathlib import Path

import numpy as np
import tvm
from tvm import tirx
from tvm.s_tir import SBlockRealize

from ..loops.loop_nest import nodes_of

FILE_NAME = "repacking.pickle"


def save(mod: tvm.IRModule, folder: Path) -> None:
    (func,) = mod.functions.values()
    repackers = {}
    for loop in nodes_of(func.body, tirx.For):  # the inner ones first, so the outermost stays
        inner = loop
        while isinstance(inner, tirx.For):
            inner = inner.body
        block = inner.block if isinstance(inner, SBlockRealize) else None
        if block and "meta_schedule.layout_rewrite_preproc" in block.annotations:
            weights, packed = block.reads[0].source, block.writes[0].source
            for position, parameter in enumerate(func.params):
                if parameter.same_as(weights):
                    repackers[position] = tirx.PrimFunc([weights, packed], loop, None, func.attrs)
    (folder / FILE_NAME).write_bytes(pickle.dumps(repackers))


def load(artifact: str) -> dict[int, tirx.PrimFunc] | None:
    """By the weights' position. `None` for another builder's artifact, whose layout is unknown."""
    path = Path(artifact).with_name(FILE_NAME)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def apply(repacker: tirx.PrimFunc, weights: np.ndarray) -> np.ndarray:
    packed = tvm.runtime.tensor(np.zeros(list(map(int, repacker.params[1].shape)), weights.dtype))
    tirx.build(repacker, "llvm")(tvm.runtime.tensor(weights), packed)
    return packed.numpy()
