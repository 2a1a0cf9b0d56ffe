"""Go through a model from its inputs, and take the largest parts that compile and pay.

Each round takes all that depends on no foreign node, and tries to import it. A node that fails
becomes foreign, and the rest is tried again. ONNX Runtime then gets the foreign nodes, and the
light ones after them up to the next layers with weights, where the next round starts.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..errors import InputError
from ..frontend.onnx.graphs import describe
from ..frontend.onnx.operators import COMPARING, RANKING, ROUNDING
from ..frontend.onnx.refusal import PlacedRefusal
from ..report import units
from ..session.onnx_runtime import open_stage
from ..session.plan import Seen, Settings
from ..session.stages import CompiledStage, Declined, ForeignStage
from ..tuner.workload import Workload
from . import timing
from .building import Builder, is_wrong_at_the_usual_sizes
from .calls import Calls
from .graph import Graph, Piece, is_numeric
from .samples import resized
from .spaces import Space, widened

#: Of the time that ONNX Runtime takes for the whole model, and at least: what a part must take.
_LEAST_SHARE, _LEAST_SECS = 0.03, 3e-5
_LONGEST_CALL_SECS = 0.6  # at the end of a range, where a library is checked several times
_MOST_FAILURES = 4  # of parts that import, and then fail their check; each costs a compilation
_BY_DATA = "Compress", "NonMaxSuppression", "NonZero", "Unique"


@dataclass
class Part:
    piece: Piece
    #: Why it runs where it does, beside its foreign nodes.
    reason: str = ""
    library: Path | None = None
    space: Space | None = None
    #: Whether it was left to ONNX Runtime only for its speed, which is another at other sizes.
    may_pay: bool = False


class Cutter:
    def __init__(
        self,
        graph: Graph,
        builder: Builder,
        calls: Calls,
        settings: Settings,
        tell: Callable[[str], None],
    ) -> None:
        self._graph, self._builder, self._calls = graph, builder, calls
        self._settings, self._tell = settings, tell
        self._done: set[int] = set()
        self._failures = 0

    def parts(self) -> Iterator[Part]:
        graph = self._graph
        working = graph.working_nodes()
        self._leave(graph.random_nodes(), "draws random numbers")
        self._leave(graph.with_operators(_BY_DATA) & working, "has a shape that depends on data")
        while self._pending():
            if part := self._next_part():
                yield self._past(part)
            pending = self._pending()
            layers = (graph.weighted_layers() & pending) - graph.foreign.keys()
            if light := pending - graph.after(layers):
                yield self._past(Part(self._piece(light)))

    def _pending(self) -> set[int]:
        return self._graph.working_nodes() - self._done

    def _piece(self, own: Collection[int]) -> Piece:
        return self._graph.piece(own, self._pending().difference(own))

    def _past(self, part: Part) -> Part:
        self._done |= part.piece.own
        if self._pending():
            self._calls.advance(part.piece, self._in_onnx_runtime(part.piece))
        return part

    def _leave(self, nodes: Collection[int], reason: str) -> None:
        for at in nodes:
            node = self._graph.nodes[at]
            self._graph.foreign.setdefault(at, f"{describe(node.name, node.op_type)} {reason}")

    def _sound_nodes(self, most: int | None, also_foreign: Collection[int] = ()) -> set[int]:
        """Those that can come next, up to the node with the number `most`."""
        graph, pending = self._graph, self._pending()
        foreign = {*graph.foreign, *also_foreign} - self._done
        sound = {at for at in pending - graph.after(foreign) if most is None or at <= most}
        if sound == pending and not self._done:
            return sound
        return sound & graph.before(sound & graph.after(sound & graph.layers))

    def _next_part(self) -> Part | None:
        """Each failure makes more nodes foreign, or else halves the part."""
        graph, most = self._graph, None
        while own := self._sound_nodes(most):
            piece, known = self._piece(own), len(graph.foreign)
            if self._settings.is_for_pytorch and own != graph.working_nodes():
                return Part(self._piece(self._pending()))
            try:
                if part := self._attempt(piece):
                    return part
            except InputError as error:
                self._failures += 1
                layers = sorted(own & graph.layers)
                if self._failures > _MOST_FAILURES or self._settings.is_for_pytorch:
                    return Part(piece, str(error))
                # These turn a last bit into a step, so that no check of what follows can pass.
                steps = own & graph.with_operators(COMPARING | ROUNDING | RANKING)
                self._leave(steps & graph.after(layers), "turns rounding errors into steps")
                if len(graph.foreign) == known and len(layers) < 2:
                    return Part(piece, str(error))
                if len(graph.foreign) == known:
                    most = layers[len(layers) // 2] - 1
        return None

    def _attempt(self, piece: Piece) -> Part | None:
        """`None` if it has found more foreign nodes."""
        call, settings = self._calls.own, self._settings
        if self._leave_other_values(piece.inputs, call, piece):
            return None
        is_whole = piece.own == self._graph.working_nodes() and piece.outputs == self._graph.outputs
        theirs = self._calls.whole if is_whole else self._in_onnx_runtime(piece)
        if self._leave_other_values(piece.outputs, self._calls.after(piece, theirs), piece):
            return None
        secs = timing.secs_of(partial(theirs, call))
        least = max(_LEAST_SHARE * self._calls.whole_secs, _LEAST_SECS)
        if secs < least and not settings.is_for_pytorch:
            return Part(piece, f"{units.latency(secs)} is too little to gain from", may_pay=True)
        self._tell(f"compiling {len(piece.own)} nodes ({self._graph.operators_of(piece.own)})")
        if (found := self._read(piece, self._widest_space(piece, theirs, secs))) is None:
            return None
        space, workload = found
        share = 1.0 if is_whole else min(secs / self._calls.whole_secs, 1.0)
        for_tuning = settings.time_limit and settings.time_limit * share
        self._tell(f"{'tuning' if for_tuning else 'checking'} {len(piece.own)} nodes")
        library, unchecked = self._builder.library_of(workload, for_tuning, settings.tolerance)
        if settings.is_for_pytorch:
            return Part(piece, "", library, space)
        ours = CompiledStage(library, settings.threads, rests=not is_whole)
        timed = timing.compared(partial(ours, call), partial(theirs, call), secs)
        if not timed.is_won:
            return Part(piece, f"compiled, {timed}", may_pay=True)
        gaps = "".join(f"; its check left out {gap}" for gap in unchecked[:1])
        return Part(piece, f"{timed}{gaps}", library, space)

    def _leave_other_values(self, names: Sequence[str], values: dict, piece: Piece) -> bool:
        """Texts, sequences and maps stay with ONNX Runtime. Says whether there were any."""
        graph, others = self._graph, {x for x in names if not is_numeric(values[x])}
        touching = [at for at in piece.nodes if not others.isdisjoint(graph.names_at(at))]
        self._leave(touching, "works on something other than a tensor of numbers")
        return bool(touching)

    def _widest_space(self, piece: Piece, theirs: ForeignStage, secs: float) -> Space:
        def runs(shapes: Seen) -> bool:
            with contextlib.suppress(Declined, MemoryError):
                theirs(resized(self._calls.own, shapes))
                return True
            return False

        space = self._calls.space_of(piece.inputs)
        sizes = self._settings.sizes
        given = {(x, at): n for x in piece.inputs for at, n in enumerate(sizes.get(x, ())) if n}
        return widened(space, _LONGEST_CALL_SECS / secs, runs, given)

    def _read(self, piece: Piece, widest: Space) -> tuple[Space, Workload] | None:
        """In the widest space that will do. If none does, the faults of the best become foreign."""
        spaces = [widest, widest.narrowed()]
        if piece.own == self._graph.working_nodes():  # many programs only ever use one size
            spaces.append(spaces[-1].as_seen())
        refusals, failure = [], None
        for space in (x for at, x in enumerate(spaces) if x not in spaces[:at]):
            try:
                return space, self._builder.read(piece, space, self._calls.examples)
            except PlacedRefusal as refusal:
                refusals.append(self._faults_in(refusal, piece))
                if not any(fault.is_of_ranges for fault in refusal.places):
                    break
            except InputError as error:
                failure = error
                if is_wrong_at_the_usual_sizes(error):
                    break
        if failure or not all(refusals):
            raise failure or InputError("it cannot be imported, and no node is to blame")
        faults = max(refusals, key=lambda x: len(self._sound_nodes(None, x) & self._graph.layers))
        for at, reason in faults.items():
            self._leave([at], reason)
        return None

    def _faults_in(self, refusal: PlacedRefusal, piece: Piece) -> dict[int, str]:
        """After a fault the shapes are guesses, and only an unknown operator is surely another."""
        graph, faults = self._graph, dict[int, str]()
        for fault, values in refusal.places.items():
            for at in (graph.makers[x] for x in values[:1] if graph.makers.get(x) in piece.nodes):
                if not fault.reason or at not in graph.after(faults):
                    faults[at] = fault.reason or "is not supported"
        return faults

    def _in_onnx_runtime(self, piece: Piece) -> ForeignStage:
        path = self._builder.saved(self._graph.model_of(piece, self._calls.own))
        return ForeignStage(open_stage(str(path), self._settings.threads))
