"""What a block's loops do: the one analysis under the schedules, the search and the check."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize, Schedule
from tvm.s_tir.schedule import SBlockRV

from ..shapes.sizes import Extent, is_ranged, size_of, usual

STRUCTURE = "meta_schedule.tiling_structure"
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Loop:
    """How one axis of a block walks through the tensors that the block reads."""

    nest: "LoopNest"
    is_reduction: bool
    reads: frozenset[int]  # the positions of the operands that it indexes
    strided_reads: frozenset[int]  # those among them where its steps are not adjacent in memory
    crosses_rows: bool  # in any read; if not, it only skips elements
    group: int = 0  # the run of its steps that read the same element, as in a grouped convolution


class LoopNest:
    """One block. Its axes go by position. `repackable` operands can be given any layout."""

    def __init__(self, block: SBlock, repackable: Sequence[tirx.Var] = ()) -> None:
        self.block, self.name, self._repackable = block, str(block.name_hint), repackable
        self.structure = str(block.annotations.get(STRUCTURE, ""))  # of its tiles, as "SSRSRS"
        self.operands = len(block.reads)
        written = [tvm.DataType(str(region.source.dtype)).bits for region in block.writes]
        self.element_bits = int(written[0]) if written else 32
        axes = list(block.iter_vars)
        # Of an axis that varies, the usual one; but it is never taken for a single step.
        self.extents = [
            max(usual(x), 2) if is_ranged(x) else usual(x) for x in (a.dom.extent for a in axes)
        ]
        self.spatial = [i for i, axis in enumerate(axes) if axis.iter_type == axis.DataPar]
        self.reduced = [i for i, axis in enumerate(axes) if axis.iter_type == axis.CommReduce]
        self.iterations = math.prod(self.extents)
        self.outputs = math.prod(self.extents[i] for i in self.spatial)
        self.terms = math.prod(self.extents[i] for i in self.reduced)  # in each output

    @functools.cached_property
    def sizes(self) -> list[Extent]:
        """The true extents."""
        return [size_of(axis.dom.extent) for axis in self.block.iter_vars]

    @property
    def factors(self) -> list[tirx.Var]:
        """The two tensors of a sum of products, as in a convolution or a matmul; otherwise none."""
        if not self.reduced or not isinstance(self.block.body, tirx.BufferStore):
            return []
        total = self.block.body.value
        if not isinstance(total, tirx.Add) or not isinstance(product := _uncast(total.b), tirx.Mul):
            return []
        loads = [_uncast(product.a), _uncast(_from_upper_half(product.b))]
        is_plain = all(isinstance(load, tvm.ir.TensorLoad) for load in loads)
        return [load.source for load in loads] if is_plain else []

    @property
    def starts_from_its_output(self) -> bool:
        """Whether a sum's first value is read from its place, as in ``C = beta C + A B``."""
        loads = nodes_of(self.block.init, tvm.ir.TensorLoad) if self.block.init else []
        return any(load.source.same_as(w.source) for load in loads for w in self.block.writes)

    @property
    def branches(self) -> bool:
        calls = nodes_of(self.block.body, tvm.ir.Call)
        return any("if_then_else" in getattr(call.op, "name", "") for call in calls)

    @property
    def row_axis(self) -> int | None:
        """The innermost reduction, if it runs along adjacent memory and nothing else indexes it."""
        for position in self.long(self.reduced)[-1:]:
            loop, variable = self.loop(position), self.block.iter_vars[position].var
            indices = [i for n in range(self.operands) for load in self.indices(n) for i in load]
            if not loop.strided_reads and any(map(variable.same_as, indices)):
                return position
        return None

    def varies(self, position: int) -> bool:
        return is_ranged(self.block.iter_vars[position].dom.extent)

    def long(self, positions: Iterable[int]) -> list[int]:
        """Those of these axes that have more than one step."""
        return [position for position in positions if self.extents[position] > 1]

    def is_repackable(self, operand: int) -> bool:
        return any(map(self.block.reads[operand].source.same_as, self._repackable))

    def channels_of(self, position: int) -> int | None:
        """The short last axis that lies between this one's steps, as a pixel's colours do."""
        last = (self.long(self.spatial) or [position])[-1]
        if last == position or self.extents[last] > _MOST_CHANNELS:
            return None
        if not isinstance(self.block.body, tirx.BufferStore):
            return None
        step, channel = (self.block.iter_vars[i].var for i in (position, last))
        for access in [*self._loads, self.block.body]:
            tensor = access.buffer if isinstance(access, tirx.BufferStore) else access.source
            used = [i for i, index in enumerate(access.indices) if uses(index, step)]
            is_next = used == [len(tensor.shape) - 2] and access.indices[-1].same_as(channel)
            if used and not (is_next and int(tensor.shape[-1]) == self.extents[last]):
                return None
        return last

    def slides_over(self, operand: int) -> bool:
        """Whether a tile reads one patch of an operand, which moves forward as the tile does."""
        loads = self.indices(operand)
        parts = [part for load in loads for index in load for part in nodes_of(index, tvm.ir.Expr)]
        linear = tvm.ir.Var, tirx.IntImm, tirx.Add, tirx.Mul, tirx.FloorDiv
        axes = {tuple(frozenset(nodes_of(index, tvm.ir.Var)) for index in load) for load in loads}
        return len(axes) == 1 and all(
            isinstance(x, linear) or (isinstance(x, tirx.Sub) and isinstance(x.b, tirx.IntImm))
            for x in parts
        )

    def indices(self, operand: int) -> list[list[tirx.Expr]]:
        """Those of each load of an operand. Its region would blur several into one range."""
        access = self.block.reads[operand]
        loads = [list(load.indices) for load in self._loads if load.source.same_as(access.source)]
        return loads or [[span.min for span in access.region]]

    @functools.cached_property
    def _loads(self) -> list[tvm.ir.TensorLoad]:
        return nodes_of(self.block.body, tvm.ir.TensorLoad)

    def loop(self, position: int) -> Loop:
        axis = self.block.iter_vars[position]
        reads, strided, crosses_rows = set(), set(), False
        for operand, access in enumerate(self.block.reads):
            for indices in self.indices(operand):
                sized = zip(indices, access.source.shape, strict=True)
                steps = [(index, uses(index, axis.var), extent) for index, extent in sized]
                if not any(is_used for _, is_used, _ in steps):
                    continue
                reads.add(operand)
                if not self.is_repackable(operand):
                    *outer, last = [(i, used) for i, used, n in steps if used or not _is_one(n)]
                    crosses = any(is_used for _, is_used in outer)
                    crosses_rows |= crosses
                    if crosses or any(uses(term, axis.var) for term in nodes_of(last[0], tirx.Mul)):
                        strided.add(operand)
        is_reduction = axis.iter_type == axis.CommReduce
        quotients = nodes_of(self.block.body, tirx.FloorDiv)
        groups = [getattr(q.b, "value", 0) for q in quotients if q.a.same_as(axis.var)]
        group = math.gcd(*groups)
        return Loop(self, is_reduction, frozenset(reads), frozenset(strided), crosses_rows, group)


def nests_of(func: tirx.PrimFunc) -> list[LoopNest]:
    return [LoopNest(block) for block in nodes_of(func.body, SBlock)]


def untunable_loop(func: tirx.PrimFunc) -> str | None:
    """Describe a loop that is empty, or as long as an argument says."""
    loops = nodes_of(func.body, tirx.For)
    shapes = [n for p in func.params for n in (p.shape if tirx.is_buffer_var(p) else [p])]
    free = [variable for size in shapes for variable in nodes_of(size, tvm.ir.Var)]
    for loop in reversed(loops):
        if isinstance(loop.extent, tirx.IntImm) and loop.extent.value <= 0:
            return f"its loop '{loop.loop_var.name}' is empty"
        if any(uses(loop.extent, variable) for variable in free):
            return f"its loop '{loop.loop_var.name}' has the symbolic extent {loop.extent}"
    return None


def can_partition(func: tirx.PrimFunc, *, narrowing: bool) -> bool:
    """TVM forgets which 64-bit loops to partition, unless they are narrowed before it starts."""
    return not has_wide_loops(func) or (narrowing and fits_32_bits(func))


def has_wide_loops(func: tirx.PrimFunc) -> bool:
    return any(str(loop.loop_var.ty) == "int64" for loop in nodes_of(func.body, tirx.For))


def fits_32_bits(func: tirx.PrimFunc) -> bool:
    """Whether all its 64-bit integers are indices, and sure to be small."""
    tensors = [*func.params, *(store.buffer for store in nodes_of(func.body, tirx.BufferStore))]
    if not all(tirx.is_buffer_var(t) and "int64" not in str(t.dtype) for t in tensors):
        return False
    sizes = [math.prod(getattr(n, "value", math.inf) for n in t.shape) for t in tensors]
    for nest in nests_of(func):
        if not isinstance(nest.block.body, tirx.BufferStore):
            continue
        analyzer = tvm.sym.Analyzer()
        for axis in nest.block.iter_vars:
            analyzer.bind(axis.var, axis.dom)
        values = nodes_of(nest.block.body, tvm.ir.Expr)
        bounds = [analyzer.const_int_bound(x) for x in values if str(x.ty) in ("int64", "uint64")]
        sizes += [max(-bound.min_value, bound.max_value) for bound in bounds]
    return max(sizes, default=0) < 2**30  # with room for tiles that reach past the end


def is_scheduled(func: tirx.PrimFunc) -> bool:
    kinds = {loop.kind for loop in nodes_of(func.body, tirx.For)}
    return bool(func.attrs.get("tirx.is_scheduled") or kinds - {tirx.ForKind.SERIAL})


def leaf_blocks(schedule: Schedule) -> list[SBlockRV]:
    """The blocks under the root, producers first."""
    body = schedule.mod["main"].body
    if not isinstance(body, SBlockRealize):
        return []
    return list(schedule.get_child_blocks(schedule.get_sblock(body.block.name_hint)))


def opaque_block(name: str, body: tirx.Stmt) -> SBlockRealize:
    """A block without axes, as a kernel's root is."""
    return SBlockRealize([], True, SBlock([], [], [], name, body))


def is_plain_nest(schedule: Schedule, block: SBlockRV) -> bool:
    """Whether the block has one loop for each axis, all of known length."""
    loops = [schedule.get(loop).extent for loop in schedule.get_loops(block)]
    axes = [axis.dom.extent for axis in schedule.get(block).iter_vars]
    return len(loops) == len(axes) and all(
        isinstance(n, tirx.IntImm) or is_ranged(n) for n in loops + axes
    )


def repackable_tensors(block: SBlock, mod: tvm.IRModule) -> list[tirx.Var]:
    """The weights whose layout MetaSchedule may choose, to suit the tiles."""
    tensors = list(block.annotations.get("layout_free_placeholders", []))
    for func in mod.functions.values():
        tensors += [func.params[int(i)] for i in func.attrs.get("layout_free_buffers", [])]
    return tensors


def tensor_dtypes(func: tirx.PrimFunc) -> set[str]:
    """The types of the parameters and of every intermediate tensor."""
    stored = [store.buffer for store in nodes_of(func.body, tirx.BufferStore)]
    return {str(tensor.dtype) for tensor in [*func.params, *stored] if tirx.is_buffer_var(tensor)}


def uses(expression: tirx.Expr, variable: tirx.Var) -> bool:
    return any(map(variable.same_as, nodes_of(expression, tvm.ir.Var)))


def nodes_of(root: tvm.ir.Node, kind: type | tuple[type, ...]) -> list[tvm.ir.Node]:
    """Every node of that kind in `root`, itself included."""
    found: list[tvm.ir.Node] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def _is_one(extent: tirx.Expr) -> bool:
    return getattr(extent, "value", None) == 1


def _from_upper_half(value: tirx.Expr) -> tirx.Expr:
    """The bits that were shifted up to make a float, if it was made so."""
    is_bits = isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == "tirx.reinterpret"
    return value.args[0].a if is_bits and isinstance(value.args[0], tvm.ir.prim.LShift) else value


def _uncast(value: tirx.Expr) -> tirx.Expr:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value
