"""The steps that TVM accepts, although they change the result of a kernel that works in place."""

import math
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import IRModule, TensorLoad
from tvm.s_tir import SBlockRealize
from tvm.s_tir.schedule import Instruction, Trace

# These write a whole region anew, and so lose the values that it had.
_OVERWRITING = {"CacheWrite", "ReIndex", "RFactor", "ReverseComputeAt", "ReverseComputeInline"}


class Hazards:
    """The steps that TVM accepts for a block, although they change its result."""

    def __init__(self, mod: IRModule) -> None:
        self._extents = {x.loop_var: getattr(x.extent, "value", 1) for x in _find(mod, tirx.For)}
        self.by_block = {x.block.name_hint: self._of(x) for x in _find(mod, SBlockRealize)}
        self.anywhere = set().union(*self.by_block.values())

    def unsound_steps(self, trace: Trace) -> list[Instruction]:
        steps, known = [], dict[Any, Any]()  # a block that is not known by its name may be any
        for inst in trace.insts if self.anywhere else ():
            kind = inst.kind.name
            if kind in self.anywhere and kind in known.get(inst.inputs[0], self.anywhere):
                steps.append(inst)
            elif kind in ("GetSBlock", "CacheWrite"):  # a block that a step made is harmless
                known[inst.outputs[0]] = self.by_block.get(inst.attrs[0], ())
        return steps

    def _of(self, realize: SBlockRealize) -> set[str]:
        block, axes = realize.block, zip(realize.block.iter_vars, realize.iter_values, strict=True)
        spatial = [self._extents.get(at, 1) for axis, at in axes if axis.iter_type == axis.DataPar]
        outputs = {region.source for region in block.writes}
        places = {str(load) for load in _find(block, TensorLoad) if load.source in outputs}
        if len(places) > len(outputs) and len(spatial) < len(block.iter_vars):
            return _OVERWRITING | {"GetLoops"}  # its sums read each other, so their order is fixed
        rereads = any(load.source in outputs for load in _find(block.init or block, TensorLoad))
        skips = _find(block, tirx.IfThenElse) or not isinstance(realize.predicate, tirx.IntImm)
        sizes = [math.prod(getattr(n, "value", 1) for n in tensor.shape) for tensor in outputs]
        is_partial = any(skips or size != math.prod(spatial) for size in sizes)
        return _OVERWRITING if rereads or is_partial else set()


def _find(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
