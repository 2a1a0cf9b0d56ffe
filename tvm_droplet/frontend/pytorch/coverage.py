"""Show that a program is right at all sizes in the ranges, or refuse it.

The exporter follows the one way that its example takes through Python's code. It notes guards that
say for which sizes that way is taken, and ONNX has no place for them.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from ...errors import InputError
from ...runtime.dimensions import Formula, Sizes, evaluate
from ...shapes.settling import Shapes, Typical, as_given, settle, shape_from
from .comparison import conditions_for_sameness
from .conditions import LEAST_GENERAL_SIZE, Condition, ProgramSizes, size_name
from .exporting import Exporter, InputShapes, copied
from .grid import Box, Grid, middle
from .steps import step

_MOST_EXPORTS = 24  # for one box; an image's height and width may each need a few
_CLEARLY_DIFFERENT = 1e-2  # finer differences are left to the check of the library


class Coverage:
    def __init__(
        self,
        name: str,
        sizes: ProgramSizes,
        shapes: Shapes,
        arrays: Mapping[str, Sequence[int]],
        typical: Typical | None,
        labels: Mapping[str, str],
    ) -> None:
        """`labels` are the user's names for the exporter's symbols.

        Sizes that share a name, or that the exporter found equal, become one dimension. The library
        refuses a call in which they differ.
        """
        declared = {
            key: [n if isinstance(n, int) else labels.get(str(n), str(n)) for n in shape]
            for key, shape in sizes.shapes.items()
        }
        self._name, self._sizes = name, sizes
        self._require_equal_ranges(declared, shapes)
        settled = settle(declared, shapes, arrays, typical)
        self._shapes, self._grid = settled.shapes, Grid(settled.shapes)
        self._box = {dimension.name: dimension.sizes for dimension in settled.dimensions}
        self._to_check: list[Sizes] = []

    def require_of_program(self) -> None:
        """There is no code to ask what happens outside its conditions."""
        failing = self._grid.failing(self._sizes.conditions(), self._box)
        if failing:
            self._refuse(failing[0], self._box, [failing])
        self._to_check += (_example_in(box) for box in self._boxes() if not _is_general(box))

    def require_of_module(self, exporter: Exporter) -> None:
        for box in self._boxes():
            example = _example_in(box)
            if _is_general(box):
                self._cover(box, self._sizes, exporter)
                continue
            self._require_same_results(example, exporter)
            self._to_check.append(example)
            own = None
            if any(len(sizes) > 1 for sizes in box.values()):
                with contextlib.suppress(InputError):  # then the library's check decides
                    own = exporter.export(self._shapes_at(example))
            if own:
                self._cover(box, own, exporter)

    def divides_negative_sizes(self) -> bool:
        return bool(self._grid.failing(self._sizes.positive_quotients(), self._box))

    def shapes_to_check(self) -> list[InputShapes]:
        """Those that the exporter did not have in mind. Ask once the program is translated."""
        failures = (self._grid.outside([[x]], self._box) for x in self._sizes.later_conditions())
        return [self._shapes_at(sizes) for sizes in [*self._to_check, *filter(None, failures)]]

    def _boxes(self) -> Iterator[Box]:
        """The ranges in parts: each dimension is 0, or 1, or has all its larger sizes."""
        parts = []
        for sizes in self._box.values():
            small = [range(n, n + 1) for n in range(LEAST_GENERAL_SIZE) if n in sizes]
            parts.append([part for part in (sizes[len(small) :], *small) if part])
        return (dict(zip(self._box, box, strict=True)) for box in itertools.product(*parts))

    def _cover(self, box: Box, first: ProgramSizes, exporter: Exporter) -> None:
        """Most guards are PyTorch's own, as on whether a layer's output has only one row.

        So the module is exported again where one fails. The same graph then holds there too.
        """
        regions = [self._grid.failing(first.conditions(), box)]
        while (sizes := self._grid.outside(regions, box)) is not None:
            point = _box_of(sizes)
            broken = self._grid.failing(regions[0], point)[0]
            try:
                other = exporter.export(self._shapes_at(sizes))
            except InputError:
                self._refuse(broken, point, regions[:1])
            sameness = conditions_for_sameness(first, other)
            if sameness is None or self._grid.failing(sameness, point):
                self._refuse(broken, point, [regions[0], other.conditions()])
            if len(regions) == _MOST_EXPORTS:
                self._refuse(broken, point, regions[:1])
            regions.append(self._grid.failing([*other.conditions(), *sameness], box))
            self._to_check.append(sizes)

    def _require_same_results(self, sizes: Sizes, exporter: Exporter) -> None:
        """Its graph for a size of 0 or 1 may well be another, such as one that needs no mask."""
        try:
            inputs = exporter.drawn(self._shapes_at(sizes))
            right = exporter.run(inputs)
            with step("run its program"), torch.no_grad():
                ours = self._sizes.program.module(check_guards=False)(**copied(inputs))
        except InputError:
            return  # the library's check names what cannot run
        if not _are_close(ours, right):
            small = [name for name, n in sizes.items() if n < LEAST_GENERAL_SIZE]
            names = [self._grid.name_of(name) for name in small]
            needs = [Condition(f"{x} >= 2", ("GtE", x, LEAST_GENERAL_SIZE)) for x in names]
            self._refuse(needs[0], _box_of(sizes), [[*self._sizes.conditions(), *needs]])

    def _require_equal_ranges(
        self, declared: Mapping[str, Sequence[Formula]], shapes: Shapes
    ) -> None:
        seen: dict[Formula, tuple[str, int | range]] = {}
        for key in (key for key in declared if key in shapes):
            pairs = zip(declared[key], shape_from(key, shapes[key]), strict=False)
            for axis, (label, given) in enumerate(pairs):
                first, its_sizes = seen.setdefault(label, (size_name(key, axis), given))
                if isinstance(label, str) and its_sizes != given:
                    raise InputError(
                        f"the export of {self._name} holds only where {first} == "
                        f"{size_name(key, axis)}, which are given as {as_given(its_sizes)} and "
                        f"{as_given(given)}: give both the same range"
                    )

    def _refuse(
        self, broken: Condition, box: Box, regions: Sequence[Sequence[Condition]]
    ) -> NoReturn:
        """Ranges within any one of `regions` would do."""
        sizes = self._grid.outside([[broken]], box) or {}
        where = ", ".join(f"{self._grid.name_of(name)} = {n}" for name, n in sizes.items())
        message = f"the export of {self._name} holds only where {broken.text}, and not at {where}"
        failing = (self._grid.failing(region, self._box) for region in regions)
        boxes = filter(None, (self._grid.inside(region, self._box) for region in failing))
        widest = max(boxes, key=lambda box: math.prod(map(len, box.values())), default={})
        changes = [
            f"{as_given(sizes if len(sizes) > 1 else sizes[0])} for {self._grid.name_of(name)}"
            for name, sizes in widest.items()
            if sizes != self._box[name]
        ]
        raise InputError(f"{message}; {' and '.join(changes)} would do" if changes else message)

    def _shapes_at(self, sizes: Sizes) -> InputShapes:
        shapes = self._shapes.items()
        return {name: tuple(evaluate(size, sizes) for size in shape) for name, shape in shapes}


def _is_general(box: Box) -> bool:
    return all(sizes[0] >= LEAST_GENERAL_SIZE for sizes in box.values())


def _example_in(box: Box) -> Sizes:
    return {name: middle(sizes)[0] for name, sizes in box.items()}


def _box_of(sizes: Sizes) -> Box:
    return {name: range(n, n + 1) for name, n in sizes.items()}


def _are_close(ours: Any, right: Any) -> bool:
    ours, right = ([x for x in pytree.tree_leaves(y) if torch.is_tensor(x)] for y in (ours, right))
    if [x.shape for x in ours] != [x.shape for x in right]:
        return False
    for a, b in zip(ours, right, strict=True):
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        if (a - b).norm() > _CLEARLY_DIFFERENT * (b.norm() + _CLEARLY_DIFFERENT):
            return False
    return True
