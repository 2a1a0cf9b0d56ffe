"""Design spaces for a kernel that works in place: MetaSchedule's, less their unsound steps.

The core only leaves such spaces out. On a GPU that leaves none, since all of them cache the output.
"""

import contextlib
from collections.abc import Hashable, Sequence

import tvm
from tvm.s_tir import SBlock, Schedule, Trace
from tvm.s_tir.schedule import Instruction

from ..loops.loop_nest import LoopNest, nodes_of
from .core.hazards import Hazards
from .core.sketch import REFUSALS
from .named_sketch import signature_of

_SHARING_OUT = "meta_schedule.parallel", "meta_schedule.vectorize"


def sound_spaces(mod: tvm.IRModule, design_spaces: Sequence[Schedule]) -> list[Schedule]:
    hazards, sound = Hazards(mod), dict[Hashable, Schedule]()
    if not hazards.anywhere:
        return list(design_spaces)
    for design_space in design_spaces:
        trace = design_space.trace
        unwanted = hazards.unsound_steps(trace)
        if _has_a_sum_without_a_start(mod):  # TVM refuses these for it, and so the whole schedule
            unwanted += filter(_shares_out, trace.insts)
        schedule = Schedule(mod, seed=1, error_render_level="none")
        with contextlib.suppress(*REFUSALS):  # a later step may need one that is gone
            _without(trace, unwanted).apply_to_schedule(schedule, remove_postproc=False)
            sound.setdefault(signature_of(schedule.trace.simplified(False)), schedule)
    return list(sound.values())


def _has_a_sum_without_a_start(mod: tvm.IRModule) -> bool:
    return any(LoopNest(block).reduced and block.init is None for block in nodes_of(mod, SBlock))


def _shares_out(inst: Instruction) -> bool:
    return inst.kind.name == "Annotate" and inst.attrs[0] in _SHARING_OUT


def _without(trace: Trace, unwanted: Sequence[Instruction]) -> Trace:
    """Nor with the steps that use what those gave."""
    kept, gone = [], set[object]()
    for inst in trace.insts:
        if inst in unwanted or gone.intersection(inst.inputs):
            gone.update(inst.outputs)
        else:
            kept.append(inst)
    return Trace(kept, {inst: trace.decisions[inst] for inst in kept if inst in trace.decisions})
