"""The calls that a plan is made on, with their values as far as the model has been cut."""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial

from ..errors import InputError
from ..session.plan import Request, Seen
from ..session.stages import Declined, ForeignStage, shapes_of
from . import timing
from .graph import Graph, Piece
from .samples import Sample, variations
from .spaces import Axis, Space, space_of


class Calls:
    def __init__(self, graph: Graph, request: Request, whole: ForeignStage) -> None:
        """`whole` is the model in ONNX Runtime."""
        self._graph, self._earlier, self.whole = graph, request.seen, whole
        #: The call that has asked for the plan, and the user's other examples.
        self.own: Sample = dict(request.feeds)
        self._others = [dict(feeds) for feeds in request.settings.examples if self._runs(feeds)]
        self.whole_secs = timing.secs_of(partial(whole, self.own))
        self._has_advanced = False

    @property
    def examples(self) -> list[Sample]:
        return [self.own, *self._others]

    @property
    def seen(self) -> list[Seen]:
        return [*self._earlier, *map(shapes_of, self._others), shapes_of(self.own)]

    @cached_property
    def made_up(self) -> list[Sample]:
        """They cost several runs, and a model that is all one part needs none."""
        return variations(self.own, self.space_of_inputs(), self._runs)

    def space_of_inputs(self) -> Space:
        return self.space_of([x for x in self._graph.inputs if x in shapes_of(self.own)])

    def space_of(self, names: Sequence[str]) -> Space:
        """What the calls so far say about these values."""
        *earlier, own = self.seen
        made_up = list(map(shapes_of, self.made_up)) if self._has_advanced else []
        return space_of([*earlier, {x: own[x] for x in names}], made_up, self._labels(names))

    def after(self, piece: Piece, run: ForeignStage) -> Sample:
        try:
            return dict(zip(piece.outputs, run(self.own), strict=True))
        except Declined as error:
            raise InputError(f"ONNX Runtime cannot run it apart: {error}") from None

    def advance(self, piece: Piece, run: ForeignStage) -> None:
        made_up, self._has_advanced = self.made_up, True
        self.own |= self.after(piece, run)
        for samples in self._others, made_up:
            for sample in samples:
                with contextlib.suppress(Declined):
                    sample.update(zip(piece.outputs, run(sample), strict=True))
            samples[:] = [x for x in samples if x.keys() >= set(piece.outputs)]

    def _labels(self, names: Sequence[str]) -> dict[Axis, str]:
        """Of the axes that the model leaves open. One without a name has an empty one."""
        labels = {}
        for name in (name for name in names if name in self._graph.inputs):
            declared = self._graph.inputs[name].type.tensor_type.shape.dim
            for axis in range(self.own[name].ndim):
                size = declared[axis] if axis < len(declared) else None
                if size is None or not size.HasField("dim_value") or size.dim_value < 0:
                    labels[name, axis] = size.dim_param if size else ""
        return labels

    def _runs(self, sample: Sample) -> bool:
        with contextlib.suppress(Declined):
            self.whole(sample)
            return True
        return False
