"""Settle the inputs' open dimensions from what the user says: sizes, ranges, and sums of others."""

import functools
import logging
import math
import numbers
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..errors import InputError, suggest
from ..runtime.dimensions import OPERATORS, Dimension, Formula, as_text
from ..runtime.tensors import format_shape, require_known_names

logger = logging.getLogger(__name__)

#: By an input's name, its shape; by a dimension's name, its size. A size is a number, a `range`,
#: or text such as "1..512", "32..640:32" or "past+sequence".
Shapes = Mapping[str, object]
Typical = Mapping[str, int | Sequence[int]]
#: Each input's shape as its file has it, with a name for each open size. `None` if it has none.
Declared = Mapping[str, Sequence[Formula] | None]
_Given = TypeVar("_Given", bound=int | range)
RANGE = re.compile(r" *(\d{1,10}) *\.\. *(\d{1,10}) *(?:: *(\d{1,10}) *)?", re.ASCII)
_EXAMPLE_SIZE, _HEAD, _MOST_LISTED = 128, 64, 6  # in the advice of an error
_LARGEST = 2**31


class Settled(NamedTuple):
    shapes: dict[str, tuple[Formula, ...]]
    dimensions: tuple[Dimension, ...]
    meanings: dict[str, Formula]  # of the file's names


def unnamed(input_name: str, axis: int) -> str:
    return f"{input_name}[{axis}]"


def settle(
    declared: Declared,
    shapes: Shapes,
    arrays: Mapping[str, Sequence[int]],
    typical: Typical | None = None,
    *,
    has_batch: bool = True,
) -> Settled:
    """From `shapes`, then from the shapes of the user's `arrays`, then with a batch size of 1."""
    labels = [*dict.fromkeys(x for s in declared.values() for n in s or () for x in _terms(n))]
    by_input = {x: shape_from(x, value) for x, value in shapes.items() if x in declared}
    arrays = {name: tuple(shape) for name, shape in arrays.items()}
    require_known_names(arrays, list(declared))
    known: dict[str, Formula | range] = {}
    for name in (name for name in shapes if name not in declared):
        _require_label(name, list(declared), labels)
        known[name] = _meaning(name, shapes[name], labels)
    declared = {
        x: _filled(x, shape, by_input.get(x, arrays.get(x))) for x, shape in declared.items()
    }
    for name, shape in by_input.items():
        for label, size in _by_label(name, shape, declared[name]):
            _agree(known, label, size)
    sums = {x: total for x in labels if x not in known and (total := _sum(x, labels, x))}
    for label, total in sums.items():
        if any(isinstance(known.get(term), range) for term in _terms(total)):
            known[label] = total
    seen: dict[str, int] = {}
    for name, own in arrays.items():
        for label, size in _by_label(name, own, declared[name]):
            if isinstance(known.get(label, 0), int) and name not in by_input:
                _agree(known, label, size)
            seen.setdefault(label, size)
    known = {x: total for x, total in sums.items() if set(_terms(total)) <= set(known)} | known
    ranges = {label: sizes for label, sizes in known.items() if isinstance(sizes, range)}
    meanings = {label: _resolved(label, known, ()) for label in known}
    fixed = {label: meaning for label, meaning in meanings.items() if meaning != label}
    settled = {}
    for name, in_file in declared.items():
        sizes = list(in_file or ())
        if has_batch and sizes and isinstance(sizes[0], str) and sizes[0] not in meanings:
            logger.info("input %r has a dynamic batch size, which becomes 1", name)
            sizes[0] = 1
        settled[name] = tuple(_resolved(size, fixed, ()) for size in sizes)
    _require_all_known(settled, set(ranges), has_batch)
    for name in typical or ():
        if name not in ranges:
            hint = suggest(str(name), ranges)
            raise InputError(f"{name!r} has typical sizes, but is no dimension with a range{hint}")
    order = dict.fromkeys(x for shape in settled.values() for x in shape if x in ranges)
    if hidden := [label for label in ranges if label not in order]:
        raise InputError(f"no input shows the size of dimension {hidden[0]!r}, which has a range")
    dimensions = (_dimension(x, ranges[x], (typical or {}).get(x, ()), seen.get(x)) for x in order)
    return Settled(settled, tuple(dimensions), meanings)


def has_ranges(shapes: Shapes) -> bool:
    sizes = (x for value in shapes.values() for x in _items(value))
    return any(isinstance(x, range) or (isinstance(x, str) and ".." in x) for x in sizes)


def spread(sizes: range, share: float) -> int:
    """The size at that share of the way, on a logarithmic scale. It is never 0."""
    low, high = max(sizes[0], sizes.step), sizes[-1]
    return int(min(round(low * (high / low) ** share / sizes.step) * sizes.step, high))


def size_from(value: object, subject: str) -> int | range:
    """A range of one size is that size."""
    if isinstance(value, str) and (found := RANGE.fullmatch(value)):
        if not (step := int(found[3] or 1)) or int(found[2]) % step:
            raise InputError(f"the range {value} of {subject} must end on a multiple of its step")
        value = range(int(found[1]), int(found[2]) + 1, step)
    elif isinstance(value, str) and re.fullmatch(r" *\d{1,10} *", value, re.ASCII):
        value = int(value)
    if not isinstance(value, range):
        if isinstance(value, numbers.Real) and math.isfinite(value) and value == int(value):  # type: ignore[call-overload]
            return int(value)  # type: ignore[call-overload]
        raise InputError(
            f"{value!r} is no size of {subject}: give a number, or a range like 1..512"
        )
    if max(value.start, value.stop) > _LARGEST:
        raise InputError(f"the range of {subject} must end below {_LARGEST}")
    if not value or value.start < 0 or value.step < 1:
        raise InputError(f"the range of {subject} must go up from 0 or more, and not be empty")
    if value.start % value.step:
        raise InputError(f"the range of {subject} must start on a multiple of its step")
    return range(value[0], value[-1] + 1, value.step) if len(value) > 1 else value[0]


def _items(value: object) -> list[object]:
    if isinstance(value, Iterable) and not isinstance(value, str | range):
        return list(value)
    return [value]


def shape_from(name: str, value: object) -> list[int | range]:
    sizes = value.split("x") if isinstance(value, str) else _items(value)
    return [size_from(size, f"input {name!r}") for size in sizes]


def _require_label(name: str, inputs: list[str], labels: list[str]) -> None:
    if name in labels:
        return
    try:
        require_known_names([name], inputs)
    except InputError as error:
        if not labels:
            raise
        named = f"; their dimensions are {', '.join(map(repr, labels))}{suggest(str(name), labels)}"
        raise InputError(f"{error}{named}") from None


def _meaning(label: str, value: object, labels: list[str]) -> Formula | range:
    if len(items := _items(value)) != 1:
        raise InputError(f"{label!r} is one dimension, and takes one size or range")
    if isinstance(value := items[0], str) and not re.fullmatch(r"[\d.: ]*", value):
        if (total := _sum(value, labels, label)) is None:
            raise InputError(
                f"{value!r}, for dimension {label!r}, is neither a size, nor a range like 1..512, "
                f"nor a sum of its other dimensions ({', '.join(x for x in labels if x != label)})"
            )
        return total
    if isinstance(size := size_from(value, f"dimension {label!r}"), int) and size < 0:
        raise InputError(f"dimension {label!r} cannot have the size {size}")
    return size


def _sum(text: str, labels: list[str], own: str) -> Formula | None:
    """Of numbers, and of multiples of dimensions other than its `own`, as in "2*frames + -1".

    Exporters give names such as "past + 1".
    """
    terms = [_term(x.strip()) for x in text.split("+")]
    names = {name for term in terms for name in _terms(term)}
    if not names or not names <= set(labels) - {own}:
        return None
    return functools.reduce(lambda a, b: ("+", a, b), terms)


def _term(text: str) -> Formula:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    multiple = re.fullmatch(r"(\d+) *\* *(.+)", text)
    return ("*", multiple[2], int(multiple[1])) if multiple else text


def _terms(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return [term for part in formula[1:] for term in _terms(part)]
    return [formula] if isinstance(formula, str) else []


def _filled(
    name: str, shape: Sequence[Formula] | None, given: Sequence[int | range] | None
) -> Sequence[Formula]:
    if shape is None and given is None:
        raise InputError(f"input {name!r} has no shape; give it with --shape {name}=1x3x...")
    return [unnamed(name, axis) for axis in range(len(given or ()))] if shape is None else shape


def _by_label(
    name: str, shape: Sequence[_Given], in_file: Sequence[Formula]
) -> list[tuple[str, _Given]]:
    if len(shape) != len(in_file) or any(
        size != wanted if isinstance(wanted, int) else isinstance(size, int) and size < 0
        for size, wanted in zip(shape, in_file, strict=True)
    ):
        raise InputError(
            f"the shape {format_shape(list(map(as_given, shape)))} for input {name!r} contradicts "
            f"the file, which says [{', '.join(map(as_text, in_file))}]"
        )
    return [(x, size) for x, size in zip(in_file, shape, strict=True) if isinstance(x, str)]


def _agree(known: dict[str, Formula | range], label: str, size: Formula | range) -> None:
    if known.setdefault(label, size) != size:
        both = f"{as_given(known[label])} and {as_given(size)}"
        raise InputError(f"dimension {label!r} is given as both {both}")


def as_given(size: Formula | range) -> str:
    if not isinstance(size, range):
        return as_text(size)
    ends = f"{size[0]}..{size[-1]}"
    return f"{ends}:{size.step}" if size.step > 1 else ends


def _resolved(
    formula: Formula, known: Mapping[str, Formula | range], path: tuple[str, ...]
) -> Formula:
    """In terms of the dimensions with ranges, and of any that are still open."""
    if isinstance(formula, tuple):
        a, b = (_resolved(part, known, path) for part in formula[1:])
        if isinstance(a, int) and isinstance(b, int):
            return OPERATORS[formula[0]](a, b)
        return formula[0], a, b
    if not isinstance(formula, str) or formula not in known:
        return formula
    if isinstance(meaning := known[formula], range):
        return formula
    if formula in path:
        raise InputError(f"dimension {formula!r} is given in terms of itself")
    return _resolved(meaning, known, (*path, formula))


def _require_all_known(
    shapes: Mapping[str, Sequence[Formula]], ranged: set[str], has_batch: bool
) -> None:
    def is_open(size: Formula) -> bool:
        return not ranged.issuperset(_terms(size))

    sizes = [size for shape in shapes.values() for size in shape]
    if not (labels := {term for size in sizes for term in _terms(size)} - ranged):
        return
    # Caches of keys and of values come in pairs, which end in the size of a head: a fixed one.
    caches = Counter(shape[-1] for shape in shapes.values() if len(shape) == 4 and shape[1] != 3)
    heads = {size for size, count in caches.items() if count % 2 == 0}
    flags = [
        f"{name}={format_shape([_EXAMPLE_SIZE if is_open(size) else size for size in shape])}"
        for name, shape in shapes.items()
        if any(map(is_open, shape))
    ]
    if ranged or not has_batch:
        flags = [f"{x}={_HEAD if x in heads else f'1..{_EXAMPLE_SIZE}'}" for x in sorted(labels)]
    elif len(flags) > len(labels) + 1:  # a decoder has two inputs for each of its layers
        flags = [f"{x}={_HEAD if x in heads else _EXAMPLE_SIZE}" for x in sorted(labels)]
    shown = [f"--shape {shlex.quote(flag)}" for flag in flags]
    raise InputError(
        f"the {'model' if has_batch else 'function'} has dynamic dimensions "
        f"({', '.join(_briefly(sorted(labels)))}); "
        f"give their sizes or ranges, for example {' '.join(_briefly(shown))}"
    )


def _briefly(items: list[str]) -> list[str]:
    return items if len(items) <= _MOST_LISTED else [*items[:_MOST_LISTED], "..."]


def _dimension(name: str, sizes: range, typical: object, seen: int | None) -> Dimension:
    """`seen` is its size in the user's arrays."""
    common = [size_from(size, f"dimension {name!r}") for size in _items(typical)]
    if any(isinstance(size, range) or size == 0 for size in common):
        raise InputError(f"the typical sizes of {name!r} must be numbers above 0")
    ordered = tuple(sorted({size for size in common if isinstance(size, int)}))
    middle = ordered[(len(ordered) - 1) // 2] if ordered else spread(sizes, 0.5)
    dimension = Dimension(name, sizes[0], sizes[-1], sizes.step, seen or middle, ordered)
    for size in ordered:
        dimension.require(size, "among its typical sizes")
    if seen is not None:
        dimension.require(seen, "in the given inputs")
    return dimension
