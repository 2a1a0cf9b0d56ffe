"""From a piece of a model to a verified library."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import onnx

from ..compiler.lowering import Unsound
from ..errors import InputError
from ..report.progress import Progress
from ..runtime.dimensions import Formula, evaluate
from ..targets.machine import resolve_machine
from ..tuner.api import tune
from ..tuner.export import export
from ..tuner.reading import read_workload
from ..tuner.remembering import Remembering
from ..tuner.workload import Workload
from ..verify.reference import Kind
from .graph import Graph, Piece
from .samples import Sample
from .spaces import Space


class Builder:
    def __init__(self, graph: Graph, folder: Path, threads: int) -> None:
        """The graph's large weights are in a file in the `folder`."""
        self._graph, self._folder, self._threads = graph, folder, threads
        self._machine, self._numbers = resolve_machine(None, threads, None, None), itertools.count()

    def saved(self, model: onnx.ModelProto) -> Path:
        path = self._new_path(".onnx")
        path.write_bytes(model.SerializeToString())
        return path

    def read(self, piece: Piece, space: Space, examples: Sequence[Sample]) -> Workload:
        """Import it, lower it and check it. The first example has the usual sizes.

        Raises `PlacedRefusal` for nodes that cannot be imported, and `InputError` for any other
        reason that it cannot be compiled.
        """
        fixed = {name: sizes[0] for name, sizes in space.ranges.items() if len(sizes) == 1}
        ranges = {name: sizes for name, sizes in space.ranges.items() if name not in fixed}
        shapes = {x: [_as_label(n, fixed) for n in shape] for x, shape in space.shapes.items()}
        path = self.saved(self._graph.model_of(piece, examples[0], shapes))
        target = self._machine.target
        memory = Remembering(target, Progress(enabled=False), is_here=True, has_trials=False)
        return read_workload(
            path,
            target,
            shapes=ranges,
            typical={name: size for name, size in space.usual.items() if size and name in ranges},
            inputs=[{name: example[name] for name in piece.inputs} for example in examples],
            recall=memory.so_far,
            blames=False,
        )

    def library_of(
        self, workload: Workload, secs: float | None, tolerance: float | None
    ) -> tuple[Path, list[str]]:
        """Tuned for so many seconds, if for any. With it goes what its check had to leave out."""
        path = self._new_path(".so")
        if secs is None:
            return path, export(workload, None, self._machine, path, {})
        result = tune(
            workload,
            work_dir=self._new_path(""),
            threads=self._threads,
            time_limit=secs,
            tolerance=tolerance,
            progress=False,
        )
        result.export(path)
        return path, result.unchecked

    def _new_path(self, suffix: str) -> Path:
        return self._folder / f"part{next(self._numbers)}{suffix}"


def is_wrong_at_the_usual_sizes(error: InputError) -> bool:
    """Then no other ranges would help."""
    failure = error.__cause__
    if not isinstance(failure, Unsound) or failure.__cause__:  # with a cause, it did not even run
        return False
    return failure.reference.kind is not Kind.OTHER_SIZES


def _as_label(size: Formula, fixed: dict[str, int]) -> int | str:
    """A number, or text that `shapes` would take, which a dimension's label may be too."""
    try:
        return int(evaluate(size, fixed))
    except KeyError:
        if not isinstance(size, tuple):
            return size
    symbol, a, b = size
    a, b = _as_label(a, fixed), _as_label(b, fixed)
    return f"{a}+{b}" if symbol == "+" else f"{b}*{a}"
