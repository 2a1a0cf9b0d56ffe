"""The core's space, with a model of the hardware for each sketch, and with plans and templates."""

from collections.abc import Hashable, Iterator, Sequence

from tvm.s_tir import Schedule, Trace
from tvm.s_tir.meta_schedule import TuneContext

from ..cpu.cpu import Cpu
from ..layers.catalogue import layer_of
from ..layers.layer import DEFAULT_SCHEDULE
from ..loops.loop_nest import can_partition
from ..loops.nests.notes import nest_plan_of
from ..loops.nests.stages import Nest
from ..loops.plans.stages import stages_of
from .code_size import unrolled_size
from .core import space as core
from .core.axes import Values
from .core.space import Point
from .named_sketch import signature_of
from .nests import NestSketch, NestSubspace
from .plans.sketch import PlanSketch, plan_of
from .plans.subspace import PlanSubspace
from .starts.cpu import CpuSubspace
from .starts.gpu import GpuSubspace
from .starts.thread_tile import gpu_of
from .subspace import Subspace
from .templates import TemplateSketch, TemplateSubspace, settings_of
from .tiled_sketch import TiledSketch


class Space(core.Space):
    def __init__(
        self, context: TuneContext, design_spaces: Sequence[Schedule], *, finishing: bool = False
    ) -> None:
        """With `finishing`, the builder takes the steps of `compiler.finishing`."""
        self._finishing = finishing
        self._cpu, self._gpu = Cpu.of(context.target), gpu_of(context.target)
        self._subspaces: list[Subspace] = []  # by sketch
        self._locations: dict[Point, dict[int, tuple[int, ...]]] = {}
        #: The one sketch that is not MetaSchedule's: all settings of a layer, or else all plans.
        self.own_sketch: int | None = None
        self._is_a_nest = any(nest_plan_of(schedule.trace) for schedule in design_spaces)
        super().__init__(context, design_spaces)
        # A stored trace may add a sketch later, but only these are drawn from.
        self.design_sketches = range(len(self._sketches))
        # A design space of the user's own is not to be left.
        traces = (schedule.trace.simplified(remove_postproc=True) for schedule in design_spaces)
        self._may_open_own = self.own_sketch is not None or any(map(_is_of_stock_rules, traces))

    def subspace(self, sketch: int) -> Subspace:
        return self._subspaces[sketch]

    def neighbours(self, point: Point, stride: int) -> Iterator[Point]:
        sketch, values = point
        subspace = self.subspace(sketch)
        yield from (Point(sketch, moved) for moved in self._moves(point, stride))
        if stride == 1:
            yield from (Point(other, values) for other in subspace.sketches if other != sketch)
            yield from (Point(sketch, moved) for moved in subspace.paired_moves(values))

    def own_subspace(self) -> Subspace | None:
        """That of `own_sketch`, if the search may go there."""
        sketch = self._open_own_sketch() if self._may_open_own else None
        return None if sketch is None else self._subspaces[sketch]

    def own_points_like(self, point: Point) -> list[Point]:
        """The steps from a point of MetaSchedule's to the coordinates that it lacks."""
        if (own := self.own_subspace()) is None or point.sketch == self.own_sketch:
            return []
        sketch = self._sketches[point.sketch]
        if not (isinstance(sketch, TiledSketch) and isinstance(own, PlanSubspace)):
            return [Point(own.sketches[0], own.example)]
        similar = [own.with_tile(tile) for tile in sketch.register_tiles(point.values)]
        return [Point(own.sketches[0], plan) for plan in [*similar[:1], *own.favourites]]

    def are_alike(self, first: Point, second: Point) -> bool:
        """Whether they have the same coordinates."""
        return self.subspace(first.sketch) is self.subspace(second.sketch)

    def settled(self, point: Point) -> Point:
        return Point(point.sketch, self.subspace(point.sketch).settled(point.values))

    def avoidable_code(self, point: Point, schedule: Schedule) -> int:
        """The unrolled size of a CPU's schedule, if it has a twin that unrolls less."""
        if self._cpu is None or not self.subspace(point.sketch).could_unroll_less(point.values):
            return 0
        return unrolled_size(schedule.mod, self._cpu.lanes())

    def efficiency(self, point: Point) -> float:
        return self.subspace(point.sketch).efficiency(point.values)

    def basin(self, point: Point) -> Hashable:
        return point.sketch, self.subspace(point.sketch).basin(point.values)

    def describe(self, old: Point, new: Point) -> str:
        if not self.are_alike(old, new):
            return f"design space: {old.sketch} to a plan"
        changes = self.subspace(old.sketch).describe(old.values, new.values)
        if old.sketch != new.sketch:
            changes.insert(0, f"design space: {old.sketch} to {new.sketch}")
        return ", ".join(changes)

    def kind_of(self, old: Point, new: Point) -> str:
        """A move, in words that mean the same in a similar kernel."""
        if not self.are_alike(old, new):
            return "to a plan"
        kinds = self.subspace(old.sketch).kinds(old.values, new.values)
        return ", ".join([f"to design space {new.sketch}"] * (old.sketch != new.sketch) + kinds)

    def describe_start(self, point: Point) -> str:
        subspace = self.subspace(point.sketch)
        is_default = isinstance(subspace, TemplateSubspace) and point.values == subspace.example
        return DEFAULT_SCHEDULE if is_default else ""

    def combined(self, base: Point, first: Point, second: Point) -> Point:
        """`second`, with the move from `base` to `first` too."""
        values = self.subspace(base.sketch).combined(base.values, first.values, second.values)
        return Point(second.sketch if first.sketch == base.sketch else first.sketch, values)

    def _moves(self, point: Point, stride: int) -> Iterator[Values]:
        if point not in self._locations:
            self._locations[point] = self._sketches[point.sketch].valid_locations(point.values)
        return self.subspace(point.sketch).moves(point.values, stride, self._locations[point])

    def _open_own_sketch(self) -> int | None:
        if self.own_sketch is not None or self._cpu is None:
            return self.own_sketch
        if self._finishing and (template := layer_of(self._mod["main"], self._cpu)):
            self._sketches.append(TemplateSketch(self._mod, template))
            self._subspaces.append(TemplateSubspace(template))
        elif self._is_a_nest:
            self._sketches.append(NestSketch(self._mod, self._cpu))
            self._subspaces.append(NestSubspace(Nest.of(self._mod["main"]), self._cpu))
        elif stages := stages_of(self._mod):
            is_free = can_partition(self._mod["main"], narrowing=self._finishing)
            self._sketches.append(PlanSketch(self._mod, stages, self._cpu))
            self._subspaces.append(PlanSubspace(stages, self._cpu, is_free))
        else:
            return None
        self.own_sketch = len(self._sketches) - 1
        self._subspaces[-1].sketches.append(self.own_sketch)
        return self.own_sketch

    def _sketch_of(self, trace: Trace) -> int:
        is_own = nest_plan_of(trace) if self._is_a_nest else plan_of(trace) or settings_of(trace)
        if is_own and (own := self._open_own_sketch()) is not None:
            return own
        if (signature := signature_of(trace)) not in self._by_signature:
            self._sketches.append(self._new_sketch(trace))
            self._by_signature[signature] = len(self._sketches) - 1
        return self._by_signature[signature]

    def _new_sketch(self, trace: Trace) -> TiledSketch:
        sketch = TiledSketch(self._mod, trace, on_cpu=self._cpu is not None)
        subspace = Subspace(sketch.axes, sketch.example)
        if self._cpu:
            subspace = CpuSubspace(sketch, self._cpu)
        elif self._gpu:
            subspace = GpuSubspace(sketch, self._gpu)
        for other in self._subspaces:
            is_tiled = not isinstance(other, PlanSubspace | TemplateSubspace | NestSubspace)
            if is_tiled and (other.axes, other.extents) == (subspace.axes, subspace.extents):
                subspace = other
        subspace.sketches.append(len(self._sketches))
        self._subspaces.append(subspace)
        return sketch


def _is_of_stock_rules(trace: Trace) -> bool:
    """Whether it leaves it to MetaSchedule to choose the parallel loops and the vectors."""
    notes = {str(inst.attrs[0]) for inst in trace.insts if inst.kind.name == "Annotate"}
    return {"meta_schedule.parallel", "meta_schedule.vectorize"} <= notes
