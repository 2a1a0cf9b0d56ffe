"""Note a plan in its kernel, and write the loops that it stands for.

To stock TVM such a schedule is still the kernel as it was given: right, and slow.
"""

import json

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize, Schedule, Trace

from ...cpu.cpu import Cpu
from ..loop_nest import nodes_of, opaque_block
from .arrangement import arrangements_from
from .options import NestPlan, StageOptions, options_of
from .stages import Nest
from .writing import written

# Work directories store it, so another meaning of the numbers needs another name.
NEST_PLAN = "droplet.nest.1"


def with_a_block(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A trace can only speak of a block, and plain loops have none."""
    has_root = isinstance(func.body, SBlockRealize)
    if len(nodes_of(func.body, SBlock)) > has_root:
        return func
    inner = func.body.block if has_root else SBlock([], [], [], "root", func.body)
    tensors = filter(tirx.is_buffer_var, func.params)
    whole = [tirx.BufferRegion(x, [tvm.ir.Range(0, n) for n in x.shape]) for x in tensors]
    stored = {store.buffer for store in nodes_of(inner.body, tirx.BufferStore)}
    # A call or a view may write to any of them.
    passed = nodes_of(nodes_of(inner.body, tirx.Evaluate), tvm.ir.Var)
    is_plain = not (passed or inner.match_buffers or nodes_of(inner.body, tirx.DeclBuffer))
    writes = [x for x in whole if x.source in stored or not is_plain]
    own = {"alloc_buffers": inner.alloc_buffers, "match_buffers": inner.match_buffers}
    loops = SBlock([], whole, writes, "loops", inner.body, **own)
    body = opaque_block("root", SBlockRealize([], True, loops))
    return func.with_body(body).with_attr("s_tir", True)


def noted(mod: tvm.IRModule, plan: NestPlan, cpu: Cpu) -> Schedule:
    schedule = Schedule(mod, error_render_level="none")
    text = json.dumps([[cpu.bits, cpu.registers, cpu.cores], plan], separators=(",", ":"))
    schedule.annotate(schedule.get_sblock(_anchor(mod["main"])), NEST_PLAN, text)
    return schedule


def nest_plan_of(trace: Trace) -> NestPlan | None:
    for inst in trace.insts[1:2]:
        if inst.kind.name == "Annotate" and inst.attrs[0] == NEST_PLAN:
            return _read(inst.inputs[1])[1]
    return None


def with_planned_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """As it is, unless it has a note."""
    notes = (block.annotations.get(NEST_PLAN) for block in nodes_of(func.body, SBlock))
    if (text := next((x for x in notes if x is not None), None)) is None:
        return func
    cpu, plan = _read(text)
    nest = Nest.of(func.with_body(tvm_ffi.structural_map(func.body, (SBlock, _without_note))))
    options = options_of(nest, cpu)
    if len(plan) != len(options) or not all(map(StageOptions.fits, options, plan)):
        raise ValueError("its plan does not keep the order that the kernel's loops need")
    return tirx.PrimFunc(nest.func.params, written(nest, plan, cpu), func.ret_type, func.attrs)


def _read(text: object) -> tuple[Cpu, NestPlan]:
    cpu, stages = json.loads(str(text))
    return Cpu(*cpu), arrangements_from(stages)


def _anchor(func: tirx.PrimFunc) -> str:
    """A block with a name of its own. TVM would write a note on the root into the given module."""
    names = [str(block.name_hint) for block in nodes_of(func.body, SBlock)]
    return next((name for name in names if names.count(name) == 1), names[-1])


def _without_note(block: SBlock) -> SBlock:
    if NEST_PLAN not in block.annotations:
        return block
    annotations = {name: x for name, x in block.annotations.items() if name != NEST_PLAN}
    parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body, block.init
    return SBlock(*parts, block.alloc_buffers, block.match_buffers, annotations)
