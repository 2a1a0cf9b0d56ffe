"""Find the outputs that cannot tell whether a batch was padded.

A classifier of sentences has such outputs. A model's hidden states are none: those of the padded
positions are part of the result, whether or not anyone reads them.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..session.padding import is_mask
from ..session.plan import Padding
from ..session.stages import Declined
from .agreement import error_between
from .graph import is_numeric
from .samples import Sample, resized
from .spaces import Space

_ROUNDING = 2e-5  # far below what one padded position does to an output that sees it
_ROWS, _APART = 3, 100 * _ROUNDING


def padding_of(
    run: Callable[[Sample], list], outputs: Sequence[str], call: Sample, space: Space
) -> Padding | None:
    """`run` is the whole model in ONNX Runtime, and `space` has the compiled sizes."""
    if call.keys() != space.shapes.keys() or not all(map(is_numeric, call.values())):
        return None
    for mask in (name for name, array in call.items() if is_mask(array)):
        batch, length = space.shapes[mask]
        along = [x for x, shape in space.shapes.items() if shape[:2] == (batch, length)]
        has_rows = all(shape[:1] == (batch,) for shape in space.shapes.values())
        if not (
            has_rows and isinstance(batch, str) and isinstance(length, str) and batch != length
        ):
            continue
        others = [name for name in along if name != mask]
        blind, widths = set(outputs), space.ranges[length]
        # At the longest too, for some models scale their positions by the length of the batch.
        for width in sorted({space.usual[length], widths[-1]}):
            padded = resized(call, space.at(space.usual | {batch: _ROWS, length: width}))
            same = []
            with contextlib.suppress(Declined):
                same = _same_without_padding(run, _varied(run, padded, others), mask, along)
            blind &= {name for name, is_same in zip(outputs, same, strict=False) if is_same}
            if not blind:
                break
        if blind and len(widths) > 1:
            return Padding(mask, along, [name for name in outputs if name in blind])
    return None


def _varied(run: Callable[[Sample], list], call: Sample, names: Sequence[str]) -> Sample:
    """With drawn values, where the model takes those. The user's may be a warm-up's zeros."""
    rng = np.random.default_rng(0)
    for name in names:
        old = call[name]
        if old.dtype.kind == "f":
            drawn = rng.standard_normal(old.shape)
        else:
            drawn = rng.integers(min(int(old.min()), 0), max(int(old.max()), 1) + 1, old.shape)
        with contextlib.suppress(Declined):
            run(changed := call | {name: drawn.astype(old.dtype)})
            call = changed
    return call


def _same_without_padding(
    run: Callable[[Sample], list], padded: Sample, mask: str, along: Sequence[str]
) -> list[bool]:
    """For each output, whether each row gives the same alone, and cut off at its end."""
    width = padded[mask].shape[1]
    lengths = np.array([1, max(width // 3, 1), max(width - 1, 1)])
    padded = padded | {mask: (np.arange(width) < lengths[:, None]).astype(padded[mask].dtype)}
    expected = run(padded)
    same = list(map(_tells_rows_apart, expected))
    for row, length in enumerate(lengths):
        alone = {name: array[row : row + 1] for name, array in padded.items()}
        results = run(alone | {name: alone[name][:, :length] for name in along})
        for at in (at for at, is_same in enumerate(same) if is_same):
            error = error_between([results[at]], [expected[at][row : row + 1]])
            same[at] = error <= _ROUNDING
    return same


def _tells_rows_apart(output: Any) -> bool:
    """One that does not would agree whatever it reads. Integers hide a small difference too."""
    if not (is_numeric(output) and output.dtype.kind == "f" and output.shape[:1] == (_ROWS,)):
        return False
    return bool(np.isfinite(output).all()) and error_between([output[0]], [output[-1]]) > _APART
