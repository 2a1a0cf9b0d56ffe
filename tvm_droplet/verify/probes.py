"""Inputs on which a model that is nearly right goes wrong.

Ordinary values hide cancellation, overflow, the rule for ties, and what a mask does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..runtime.tensors import Arrays, TensorSpec
from .inputs import draw_inputs, is_float, numpy_dtype

_MASKED_SHARE = 0.2


@dataclass(frozen=True)
class Probe:
    name: str
    #: From values of the normal distribution, and whether their type is narrower than float32.
    floats: Callable[[np.ndarray, bool, np.random.Generator], np.ndarray]
    #: The bounds of the integers that are not known to index a table, within their type.
    integers: tuple[int, int] | None = None
    is_mask: bool = False


def _masked(values: np.ndarray, mask: float, rng: np.random.Generator, rows: bool) -> np.ndarray:
    table = values.reshape(-1, values.shape[-1] if values.size and values.ndim else 1)
    hidden = rng.random(table.shape, np.float32) < _MASKED_SHARE
    if rows:
        hidden[rng.random(len(table)) < _MASKED_SHARE] = hidden[-1:] = True
    else:
        hidden[:, 0] = False
    return np.where(hidden, np.float32(mask), table).reshape(values.shape)


ZEROS_AND_TIES = Probe("zeros and ties", lambda x, *_: np.rint(x) + 0.0, (-2, 2))
PROBES = (
    Probe("large values", lambda x, narrow, _: x * (8 if narrow else 100), (-256, 256)),
    Probe("values far from zero", lambda x, narrow, _: x + (16 if narrow else 1000), (1, 8)),
    ZEROS_AND_TIES,
    Probe("masked values", lambda x, _, rng: _masked(x, -np.inf, rng, False), is_mask=True),
    Probe("masked rows", lambda x, _, rng: _masked(x, -np.inf, rng, True), is_mask=True),
    Probe("rows masked by -10,000", lambda x, _, rng: _masked(x, -1e4, rng, True), is_mask=True),
)


def inputs_for(probe: Probe, specs: Sequence[TensorSpec], seed: int) -> Iterator[Arrays]:
    """The hardest first. A model may refuse the integers, which then become those of a mask."""
    rng = np.random.default_rng([seed, PROBES.index(probe)])
    arrays = draw_inputs(specs, {}, seed=int(rng.integers(1 << 31)))
    for spec in specs:
        if is_float(spec.dtype):
            is_narrow = numpy_dtype(spec.dtype).itemsize < 4
            values = probe.floats(arrays[spec.name].astype(np.float32, copy=False), is_narrow, rng)
            arrays[spec.name] = np.asarray(values, numpy_dtype(spec.dtype))
    if probe.integers and (whole := [spec for spec in specs if "int" in spec.dtype]):
        yield arrays | {spec.name: _integers(spec, *probe.integers, rng) for spec in whole}
    yield arrays


def _integers(spec: TensorSpec, least: int, most: int, rng: np.random.Generator) -> np.ndarray:
    if valid := spec.valid_indices:
        least, most = valid[0], valid[-1]
    limits = ml_dtypes.iinfo(numpy_dtype(spec.dtype))
    least, most = max(least, int(limits.min)), min(most, int(limits.max))
    values = np.asarray(rng.integers(least, most, spec.shape, endpoint=True))
    values.flat[:1], values.flat[-1:] = least, most
    return values.astype(numpy_dtype(spec.dtype))
