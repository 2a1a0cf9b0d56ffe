"""From a plan to a trace, and back."""

import json
from collections.abc import Sequence

import tvm
from tvm.s_tir import Schedule, Trace
from tvm.s_tir.meta_schedule.postproc import Postproc, RewriteLayout, RewriteReductionBlock

from ...cpu.cpu import Cpu
from ...loops.plans.apply import apply_plan, quick_schedule
from ...loops.plans.layouts import repack_weights
from ...loops.plans.plan import Plan, plan_from
from ...loops.plans.stages import Stage
from ..core.sketch import REFUSALS

# A trace begins by setting this annotation and taking it off again, which changes no module.
# Work directories store it, so another meaning of the numbers needs another name.
_KEY = "droplet.plan.1"


def plan_of(trace: Trace) -> Plan | None:
    for inst in trace.insts[1:2]:
        if inst.kind.name == "Annotate" and inst.attrs[0] == _KEY:
            return plan_from(json.loads(str(inst.inputs[1])))
    return None


class PlanSketch:
    def __init__(self, mod: tvm.IRModule, stages: Sequence[Stage], cpu: Cpu) -> None:
        self._mod, self._stages, self._cpu = mod, stages, cpu

    def read(self, trace: Trace) -> Plan:
        return plan_of(trace) or ()

    def named(self, plan: Plan) -> Schedule:
        """With no step but the note of which plan it is."""
        schedule = quick_schedule(self._mod)
        # Not the root: after that, TVM would write later steps into the module that it was given.
        block = schedule.get_sblock(self._stages[0].nest.name)
        schedule.annotate(block, _KEY, json.dumps(plan, separators=(",", ":")))
        schedule.unannotate(block, _KEY)
        return schedule

    def replay(self, plan: Plan, postprocs: Sequence[Postproc], seed: int) -> Schedule | None:
        """The postprocessed schedule, if it is valid."""
        try:
            # Stock evolution postprocesses the best records again, and stops if one is rejected,
            # as a tile that does not divide would be. So it is to drop all of a plan's steps.
            (schedule := self.named(plan)).enter_postproc()
            apply_plan(schedule, self._stages, plan, self._cpu)
            for postproc in postprocs:
                if isinstance(postproc, RewriteLayout):
                    repack_weights(schedule, self._stages, plan)
                elif not (isinstance(postproc, RewriteReductionBlock) or postproc.apply(schedule)):
                    return None
            return schedule
        except REFUSALS:
            return None

    def valid_locations(self, plan: Plan) -> dict[int, tuple[int, ...]]:
        return {}
