"""Where tensors lie: inside the concatenation or padding that needs them, and in which layout."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..graph.choices import Choices, Decision, SiteKey
from ..layers.assembly import Assembly, assembly_of
from ..layers.settings import noted_in
from ..loops.tensor_layouts import reads_by_element
from ..shapes.sizes import varies
from .kernels import Kernel, Place
from .steps import Buffer, Step, Value

CHANNELS_LAST, BLOCKS = "channels last", "blocks of channels"


def placed(steps: Sequence[Step], choices: Choices) -> list[Step]:
    """The same work, with fewer copies."""
    views = _Views(steps)
    kept = [new for step in reversed(steps) for new in views.without_copies(step)][::-1]
    views.choose_layouts(kept, choices)
    return list(map(views.applied, kept))


def with_lasting_borders(steps: Sequence[Step]) -> list[Step]:
    """Give padded tensors memory of their own, so that only an arena's first call fills borders."""
    first = {v.buffer: at for at, step in reversed(list(enumerate(steps))) for v in step.values}
    last = {v.buffer: at for at, step in enumerate(steps) for v in step.values}
    fills = [s for s in steps if s.kernel and len(s.values) == 1 and assembly_of(s.kernel.func)]
    opening, shared = list[Step](), dict[Buffer, Buffer]()
    for step in sorted(fills, key=lambda step: first[step.values[0].buffer]):
        buffer = step.values[0].buffer
        twins = (other.values[0].buffer for other in opening if other.kernel == step.kernel)
        shared[buffer] = next((twin for twin in twins if last[twin] < first[buffer]), buffer)
        last[shared[buffer]], shared[buffer].is_lasting = last[buffer], True
        opening += [step._replace(origin="")] * (shared[buffer] is buffer)
    if not fills:
        return list(steps)
    rest = [
        step._replace(
            values=[v._replace(buffer=shared.get(v.buffer, v.buffer)) for v in step.values]
        )
        for step in steps
        if not any(step is fill for fill in fills)
    ]
    mark = Value(Buffer(1, is_lasting=True), (), "uint8")
    return [Step("once", [mark]), *opening, Step("end"), *rest]


class _Views:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._uses: defaultdict[Buffer, list[tuple[Step, Value]]] = defaultdict(list)
        for step in steps:
            for value in step.values:
                self._uses[value.buffer].append((step, value))
        self._inside: dict[Buffer, tuple[Value, tuple[int, ...]]] = {}
        self._blocks: dict[Buffer, int] = {}
        self._is_flexible = functools.cache(_is_flexible)
        self._lanes = functools.cache(_lanes)

    def without_copies(self, step: Step) -> list[Step]:
        """The later steps come first, so that a concatenation has its place before its parts."""
        if step.kernel is None or (assembly := assembly_of(step.kernel.func)) is None:
            return [step]
        *parts, whole = step.values
        self._find_among_parts(whole, parts, assembly)
        (root, corner), copied = self._where(whole), []
        for number, (value, part) in enumerate(zip(parts, assembly.parts, strict=True)):
            wanted = root, tuple(map(operator.add, corner, part.start))
            if not self._may_move(value) or self._inside.setdefault(value.buffer, wanted) != wanted:
                copied.append(number)
        jobs = [(assembly._replace(fill=None), copied)] * bool(copied)
        jobs += [(assembly, [])] * (assembly.fill is not None)
        return [
            step._replace(
                kernel=Kernel.of(step.kernel.name, job.kernel(numbers)),
                values=[*(parts[number] for number in numbers), whole],
            )
            for job, numbers in jobs
        ]

    def choose_layouts(self, steps: Sequence[Step], choices: Choices) -> None:
        users: defaultdict[Value, list[tuple[Step, Value]]] = defaultdict(list)
        for step in steps:
            for value in step.values:
                users[self._where(value)[0]].append((step, value))
        for root, uses in users.items():
            shape, kernels = root.shape, [step.kernel for step, _ in uses]
            if (
                len(shape) != 4
                or 1 in shape[1:3]
                or varies(shape[3:])
                or root.dtype != "float32"
                or not self._may_move(root)
            ):
                continue
            # Only the vectors of a template are sure to lie within one block.
            lanes, *others = {self._lanes(kernel) for kernel in kernels}
            if lanes and not others and shape[3] > lanes and shape[3] % lanes == 0:
                for step, _ in uses:
                    site = SiteKey.of(Decision.LAYOUT, shape)
                    if choices.choose(site, [CHANNELS_LAST, BLOCKS], step.origin) == BLOCKS:
                        self._blocks[root.buffer] = lanes

    def applied(self, step: Step) -> Step:
        values, places = [], []
        for value in step.values:
            root, start = self._where(value)
            place = Place(root.shape, start, self._blocks.get(root.buffer, 0))
            is_moved = root.buffer is not value.buffer or place.block
            values.append(root._replace(shape=place.shape) if is_moved else value)
            places.append(place if is_moved else None)
        if step.kernel is None or not any(places):
            return step
        return step._replace(values=values, kernel=replace(step.kernel, places=tuple(places)))

    def _find_among_parts(self, whole: Value, parts: list[Value], assembly: Assembly) -> None:
        """A later concatenation may have all the same parts side by side, as in DenseNet."""
        corners = {
            (root, tuple(map(operator.sub, start, part.start)))
            for (root, start), part in zip(map(self._where, parts), assembly.parts, strict=True)
        }
        is_placed = all(value.buffer in self._inside for value in parts)
        if is_placed and len(corners) == 1 and assembly.fill is None and self._may_move(whole):
            self._inside.setdefault(whole.buffer, corners.pop())

    def _where(self, value: Value) -> tuple[Value, tuple[int, ...]]:
        return self._inside.get(value.buffer, (value, (0,) * len(value.shape)))

    def _may_move(self, value: Value) -> bool:
        buffer = value.buffer
        return (
            buffer.weight is None
            and buffer.argument is None
            and all(
                step.kernel and use.shape == value.shape and self._is_flexible(step.kernel)
                for step, use in self._uses[buffer]
            )
        )


def _is_flexible(kernel: Kernel) -> bool:
    return reads_by_element(kernel.func)


def _lanes(kernel: Kernel) -> int:
    if assembly := assembly_of(kernel.func):
        return assembly.lanes
    noted = noted_in(kernel.func)
    return noted[0].lanes() if noted else 0
