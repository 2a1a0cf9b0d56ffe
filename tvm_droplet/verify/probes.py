"""Inputs on which a model that is nearly right goes wrong.

Ordinary values hide cancellation, overflow, the rule for ties, what a mask does, and whether one
value leaks into outputs that it has no part in.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..runtime.tensors import Arrays, TensorSpec
from .inputs import draw_inputs, is_float, numpy_dtype

_MASKED_SHARE = 0.2
_TINY = 1e-5


class Drawing(NamedTuple):
    rng: np.random.Generator
    is_narrow: bool  # the model computes in fewer than 32 bits, which soon overflow


#: From values of the normal distribution.
Floats = Callable[[np.ndarray, Drawing], np.ndarray]
#: For an input of integers or truth values. `None` keeps its ordinary ones.
Integers = Callable[[TensorSpec, Drawing], np.ndarray | None]


@dataclass(frozen=True)
class Probe:
    name: str
    floats: Floats | None = None
    integers: Integers | None = None
    #: It changes one of the ordinary values, and the outputs that do not read it must stay.
    is_local: bool = False
    #: How much smaller than ordinary outputs its own may be, and still count.
    scale: float = 1.0


def inputs_for(
    probe: Probe, specs: Sequence[TensorSpec], ordinary: Arrays, seed: int, *, is_narrow: bool
) -> Iterator[Arrays]:
    """The hardest first. A model may refuse the integers, which then become those of a mask."""
    drawing = Drawing(np.random.default_rng([seed, zlib.crc32(probe.name.encode())]), is_narrow)
    if probe.is_local:
        plain = {spec.name: ordinary[spec.name] for spec in specs}
    else:
        plain = draw_inputs(specs, {}, seed=int(drawing.rng.integers(1 << 31)))
    floats, integers = {}, {}
    for spec in specs:
        if is_float(spec.dtype):
            if probe.floats:
                values = probe.floats(plain[spec.name].astype(np.float64), drawing)
                floats[spec.name] = np.asarray(values, numpy_dtype(spec.dtype))
        elif spec.holds is not None:
            continue
        elif probe.integers and (whole := probe.integers(spec, drawing)) is not None:
            integers[spec.name] = np.asarray(whole, numpy_dtype(spec.dtype))
    if integers:
        yield plain | floats | integers
    if floats:
        yield plain | floats


def _large(values: np.ndarray, drawing: Drawing) -> np.ndarray:
    return values * (8 if drawing.is_narrow else 100)


def _far_from_zero(values: np.ndarray, drawing: Drawing) -> np.ndarray:
    return values + (16 if drawing.is_narrow else 1000)


def _multiples(values: np.ndarray, drawing: Drawing) -> np.ndarray:
    """Quotients of these are often whole, or halfway between two whole numbers."""
    steps = [0.5, 1, 3] if drawing.is_narrow else [0.5, 3, 10, 10]
    return np.rint(4 * values) * drawing.rng.choice(steps, values.shape) + 0.0


def _level_rows(values: np.ndarray, _: Drawing) -> np.ndarray:
    return np.broadcast_to(values[..., :1], values.shape).copy() if values.ndim else values


def _one_odd(values: np.ndarray, drawing: Drawing, *, is_first: bool, is_nan: bool) -> np.ndarray:
    if values.size:
        outlier = -30 if drawing.is_narrow else -99_999
        place = 0 if is_first else drawing.rng.integers(values.size)
        values.flat[place] = np.nan if is_nan else outlier
    return values


def _masked(values: np.ndarray, drawing: Drawing, *, mask: float, rows: bool) -> np.ndarray:
    table = values.reshape(-1, values.shape[-1] if values.size and values.ndim else 1)
    hidden = drawing.rng.random(table.shape, np.float32) < _MASKED_SHARE
    if rows:
        hidden[drawing.rng.random(len(table)) < _MASKED_SHARE] = hidden[-1:] = True
    else:
        hidden[:, 0] = False
    return np.where(hidden, mask, table).reshape(values.shape)


def _between(least: int, most: int, spec: TensorSpec, drawing: Drawing) -> np.ndarray | None:
    """With both ends. An index takes its whole range instead."""
    if "int" not in spec.dtype:
        return None
    if valid := spec.valid_indices:
        least, most = valid[0], valid[-1]
    limits = ml_dtypes.iinfo(numpy_dtype(spec.dtype))
    least, most = max(least, int(limits.min)), min(most, int(limits.max))
    values = np.asarray(drawing.rng.integers(least, most, spec.fixed_shape, endpoint=True))
    values.flat[:1], values.flat[-1:] = least, most
    return values


def _short(spec: TensorSpec, _: Drawing) -> np.ndarray | None:
    """A mask keeps the first eighth of each row, and a length is 1."""
    if spec.index_limit is not None or spec.dtype in ("int8", "uint8"):
        return None
    if len(spec.fixed_shape) < 2:
        return None if spec.dtype == "bool" else np.ones(spec.fixed_shape)
    return np.broadcast_to(
        np.arange(spec.fixed_shape[-1]) <= spec.fixed_shape[-1] // 8, spec.fixed_shape
    ).copy()


def _local(name: str, *, is_nan: bool) -> tuple[Probe, ...]:
    places = {f"{name} in the first place": True, f"{name} at a random place": False}
    return tuple(
        Probe(own, partial(_one_odd, is_first=is_first, is_nan=is_nan), is_local=True)
        for own, is_first in places.items()
    )


ZEROS_AND_TIES = Probe("zeros and ties", lambda x, _: np.rint(x) + 0.0, partial(_between, -2, 2))
MULTIPLES = Probe("exact multiples", _multiples)
EMPTY_BOXES = Probe("empty boxes", _level_rows)
NANS = _local("a NaN", is_nan=True)
MASKS = (
    Probe("masked values", partial(_masked, mask=-np.inf, rows=False)),
    Probe("masked rows", partial(_masked, mask=-np.inf, rows=True)),
    Probe("rows masked by -10,000", partial(_masked, mask=-1e4, rows=True)),
)
#: These suit every model.
GENERAL = (
    Probe("large values", _large, partial(_between, -256, 256)),
    Probe("values far from zero", _far_from_zero, partial(_between, 1, 8)),
    Probe("tiny values", lambda x, _: x * _TINY, scale=_TINY),
    ZEROS_AND_TIES,
    Probe("short lengths", integers=_short),
    *_local("an outlier", is_nan=False),
)
