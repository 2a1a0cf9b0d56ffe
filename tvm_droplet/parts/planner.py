"""Make the plan for a model and a call: cut it, and keep the result if it is right and faster."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from ..errors import InputError
from ..frontend.onnx.file import load_onnx
from ..frontend.onnx.operators import QUANTISING
from ..frontend.onnx.sessions import open_reference, open_session
from ..frontend.onnx.weights import embedded, folder_of, is_large, set_folder, written_out
from ..session.plan import Plan, Request, Stage
from ..session.stages import Declined, ForeignStage, Outside, Stages, count_of
from ..verify.agreement import QUANTISED, model_tolerance
from ..verify.allowed_error import USELESS
from . import timing
from .agreement import error_between, seeded
from .blindness import padding_of
from .building import Builder
from .calls import Calls
from .cutter import Cutter, Part
from .graph import Graph, Piece, is_numeric
from .samples import Sample, resized, smaller_shapes
from .spaces import Space

_GROWTH = 16  # of a call, for a part that did not pay to be tried again
_WORTH_WATCHING_SECS = 1e-4
_OWN_ERRORS = 2.5  # times ONNX Runtime's difference from itself, without its optimisations
_MOST_REASONS = 3  # in the report, for one stage


def make_plan(request: Request, folder: Path, tell: Callable[[str], None] = print) -> Plan:
    """Its files are in the `folder`. `tell` is told what is going on."""
    if tolerance := request.settings.tolerance:
        for allowed in tolerance, tolerance / 4:  # the parts' errors add up
            planner = _Planner(request, folder, tell)
            if planner.is_within(tolerance, parts := planner.cut(allowed)):
                return planner.plan_of(parts)
    planner = _Planner(request, folder, tell)
    return planner.plan_of(planner.agreeing(planner.cut(None)))


class _Planner:
    def __init__(self, request: Request, folder: Path, tell: Callable[[str], None]) -> None:
        self._request, self._folder, self._tell = request, folder, tell
        self._threads = request.settings.threads
        tell("reading")
        self._graph = Graph(_with_weights_in(folder, load_onnx(Path(request.model))))
        self._builder = Builder(self._graph, folder, self._threads)
        whole = ForeignStage(open_session(Path(request.model), self._threads))
        self._calls = Calls(self._graph, request, whole)

    def cut(self, tolerance: float | None) -> list[Part]:
        settings = replace(self._request.settings, tolerance=tolerance)
        try:
            return list(
                Cutter(self._graph, self._builder, self._calls, settings, self._tell).parts()
            )
        except InputError as error:
            return [Part(self._graph.piece(self._graph.working_nodes(), ()), str(error))]

    def is_within(self, tolerance: float, parts: Sequence[Part]) -> bool:
        if _is_simple(parts):
            return True
        pairs = ((self._in_parts(parts)(x), self._as_one()(x)) for x in self._real())
        return all(error_between(*pair) <= tolerance for pair in pairs)

    def agreeing(self, parts: list[Part]) -> list[Part]:
        """The parts, with the first ones given back to ONNX Runtime as far as the results need."""
        while not (_is_simple(parts) or self._agrees(parts)):
            first = next(part for part in parts if part.library)
            first.library = None
            first.reason = "the rest of the model magnifies this part's rounding errors"
        return parts

    def plan_of(self, parts: Sequence[Part]) -> Plan:
        graph, feeds = self._graph, self._request.feeds
        if not _is_simple(parts):
            self._tell("timing the whole")
            ours, theirs = (partial(run, feeds) for run in (self._in_parts(parts), self._as_one()))
            if not (timed := timing.compared(ours, theirs, self._calls.whole_secs)).is_won:
                whole = graph.piece(graph.working_nodes(), ())
                parts = [Part(whole, f"in parts, {timed}", may_pay=True)]
        plan = self._plan(parts, self._builder.saved)
        space = self._calls.space_of_inputs()
        may_pay = any(part.may_pay for part in parts) and bool(space.ranges)
        # Looking at each call's size would show on a model of microseconds.
        if may_pay and (plan.is_compiled or self._calls.whole_secs > _WORTH_WATCHING_SECS):
            plan.most_values = _GROWTH * max(count_of(feeds), 1)
        if not plan.is_compiled:
            plan.least_values = plan.most_values or 0
        elif not self._request.settings.is_for_pytorch:
            plan.least_values = self._least_that_pays(parts, space)
            first = next(part.space for part in parts if part.library)
            if first and not graph.random_nodes():
                plan.padding = padding_of(self._calls.whole, graph.outputs, feeds, first)
        return plan

    def _least_that_pays(self, parts: Sequence[Part], space: Space) -> int:
        """How many input values a call needs. ONNX Runtime is quicker to begin and end one."""
        feeds, least = self._request.feeds, 0
        if not (smaller := smaller_shapes(space)):
            return least
        ours, theirs = self._in_parts(parts), self._as_one()
        for shapes in smaller:
            if not ours(call := resized(feeds, shapes)):
                continue
            ours_call, their_call = partial(ours, call), partial(theirs, call)
            timed = timing.compared(ours_call, their_call, timing.secs_of(their_call))
            if timed.ours <= timed.theirs:
                return count_of(call) if least else 0
            least = count_of(feeds)
        return least

    def _real(self) -> list[Sample]:
        return [{x: call[x] for x in self._graph.inputs} for call in self._calls.examples]

    def _agrees(self, parts: Sequence[Part]) -> bool:
        """On any one call. On another, two scores may swap their places by chance."""
        self._tell("checking the whole")
        graph = self._graph
        made_up = [{x: call[x] for x in graph.inputs} for call in self._calls.made_up]
        for call in [self._real()[0], *made_up]:
            expected = self._as_one()(call)
            types = [x.dtype.name for x in (*self._calls.own.values(), *expected) if is_numeric(x)]
            allowed = QUANTISED if graph.with_operators(QUANTISING) else model_tolerance(types)
            error = error_between(self._in_parts(parts)(call), expected)
            if error <= allowed.relative:
                return True
            own = error_between(open_reference(self._seeded)(call), expected)
            if error < min(_OWN_ERRORS * own, USELESS):
                return True
        return False

    def _as_one(self) -> Callable[[Sample], list]:
        """A new session, which draws the same random numbers as those of the parts."""
        return ForeignStage(open_session(self._seeded, self._threads))

    @cached_property
    def _seeded(self) -> Path:
        return self._builder.saved(seeded(self._graph.model))

    def _in_parts(self, parts: Sequence[Part]) -> Callable[[Sample], list]:
        """It gives no outputs for a call that the parts do not take."""
        plan = self._plan(parts, lambda model: self._builder.saved(seeded(model)))
        stages = Stages(plan, self._folder, self._request.settings)
        for stage in (stage for stage in plan.stages if not stage.is_compiled):
            (self._folder / stage.file).unlink()  # it has a copy of its weights

        def run(call: Sample) -> list:
            try:
                return stages.run(None, call)
            except (Declined, Outside):
                return []

        return run

    def _joined(self, parts: Sequence[Part]) -> Iterator[tuple[Piece, list[Part]]]:
        """Neighbours that ONNX Runtime runs become one stage."""
        groups = [list(group) for _, group in itertools.groupby(parts, lambda x: x.library)]
        for at, group in enumerate(groups):
            later = [x for other in groups[at + 1 :] for part in other for x in part.piece.inputs]
            needed = {*later, *self._graph.outputs}
            pieces = [part.piece for part in group]
            yield pieces[0] if group[0].library else self._graph.joined(pieces, needed), group

    def _plan(self, parts: Sequence[Part], save: Callable[[onnx.ModelProto], Path]) -> Plan:
        graph, is_compiled, stages = self._graph, any(part.library for part in parts), []
        for piece, own in self._joined(parts):
            library, space = own[0].library, own[0].space
            stage = Stage(
                bool(library),
                len(piece.own),
                graph.operators_of(piece.own),
                _reasons_for(graph, piece, own),
                piece.inputs,
                piece.outputs,
            )
            if library:
                stage.file, stage.ranges = library.name, str(space)
            elif is_compiled:
                stage.file = save(embedded(graph.model_of(piece, self._calls.own))).name
            stages.append(stage)
        return Plan(stages, list(graph.inputs), graph.outputs, self._calls.seen)


def _is_simple(parts: Sequence[Part]) -> bool:
    """All of the model is in one place."""
    return len(parts) == 1 or not any(part.library for part in parts)


def _reasons_for(graph: Graph, piece: Piece, parts: Sequence[Part]) -> list[str]:
    """The first foreign node of each operator stands for the others."""
    foreign = sorted(piece.own & graph.foreign.keys(), reverse=True)
    firsts = sorted({graph.nodes[at].op_type: at for at in foreign}.values())
    reasons = [graph.foreign[at] for at in firsts[:_MOST_REASONS]]
    for part in sorted(parts, key=lambda x: -len(x.piece.own))[:_MOST_REASONS]:
        if part.reason:
            which = f"{len(part.piece.own)} of its nodes: " * (part.piece.own != piece.own)
            reasons.append(which + part.reason)
    return reasons or ["it has no layer to gain from"]


def _with_weights_in(folder: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """In one file, which all pieces share. The model is then cheap to copy."""
    large = list(filter(is_large, model.graph.initializer))
    if folder_of(model) == str(folder) and all(map(uses_external_data, large)):
        return model
    for tensor, stored in zip(
        large, written_out(large, folder_of(model), folder / "weights"), strict=True
    ):
        tensor.CopyFrom(stored)
    set_folder(model, folder)
    return onnx.ModelProto.FromString(model.SerializeToString())  # protobuf frees nothing in place
