"""Bring a kernel, as people write one, into an equal form that MetaSchedule can hold."""

import contextlib

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize

from ..loops.from_zero import counting_up
from ..loops.loop_nest import is_scheduled, nodes_of, uses
from ..loops.nests.notes import with_a_block
from ..loops.nests.stages import Nest
from ..loops.nests.statements import Unanalysable

_ON_A_CPU = tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED


def tunable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Any other kernel is left as it is, for its structure is the key of its records."""
    func = _with_plain_externs(_with_tensors_for_scalars(counting_up(func)))
    return func if is_scheduled(func) else with_a_block(func)


def _with_tensors_for_scalars(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """One without axes for each number that the kernel takes, unless that is a size."""
    sizes = [list(x.shape) for x in func.params if tirx.is_buffer_var(x)]
    numbers = [x for x in func.params if isinstance(x.ty, tvm.ir.PrimType) and not uses(sizes, x)]
    tensors = {x: tirx.decl_buffer((), str(x.ty), str(x.name)) for x in numbers}
    if not tensors:
        return func

    def loaded(var: tvm.ir.Var) -> tirx.Expr:
        return tensors[var][()] if var in tensors else var

    body = tvm_ffi.structural_map(func.body, (tvm.ir.Var, loaded))
    return tirx.PrimFunc([tensors.get(x, x) for x in func.params], body, func.ret_type, func.attrs)


def _with_plain_externs(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TOPI writes some operators, such as scans, as blocks with their own parallel loop."""

    def serial(loop: tirx.For) -> tirx.For:
        kind = tirx.ForKind.SERIAL if loop.kind in _ON_A_CPU else loop.kind
        return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, loop.thread_binding)

    def plain(block: SBlock) -> SBlock:
        is_extern = not block.iter_vars and not nodes_of(block.body, SBlock)
        if not is_extern or block.name_hint == "root":
            return block
        return tvm_ffi.structural_map(block, (tirx.For, serial))

    if not is_scheduled(func) or not isinstance(func.body, SBlockRealize):
        return func
    with contextlib.suppress(Unanalysable):
        if not is_scheduled(
            new := func.with_body(tvm_ffi.structural_map(func.body, (SBlock, plain)))
        ):
            return new if Nest.of(new).stages else func
    return func
