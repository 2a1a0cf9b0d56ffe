"""A layer's weights as small integers, with a scale for each column."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from ..cpu.microkernels import Microkernel
from ..cpu.packing import in_strips
from ..loops.formulas import role
from ..loops.rounding import MOST_NORM, MOST_WORD

RESTORED = "restored"  # the role of the block that makes floats of them again
MICROKERNEL = "droplet.microkernel"  # an annotation of a block, with the name of one
#: Terms that are summed in integers before they are scaled. Longer runs have coarser steps.
_LONGEST_RUN = 256
_WIDEST_VECTOR = 16
_MOST_BYTE = 127


class Runs(NamedTuple):
    """The equal parts of a sum, each of which has its own scale of the input. Zeros pad it."""

    number: int
    length: int

    @staticmethod
    def of(depth: int, microkernel: Microkernel) -> "Runs":
        number = 1 if microkernel.left == "float32" else math.ceil(depth / _LONGEST_RUN)
        unit = microkernel.group if number == 1 else _WIDEST_VECTOR
        return Runs(number, math.ceil(depth / number / unit) * unit)

    @property
    def depth(self) -> int:
        return self.number * self.length


def round_weights(
    weights: np.ndarray, microkernel: Microkernel, lanes: int, balance: np.ndarray | None = None
) -> list[np.ndarray]:
    """From the axes (plane, term, column) to the arguments of `restored`.

    These are the packed integers, a table, and any `balance`. For each column, the table has its
    step, and after that the sum of each run, if the inputs are bytes and so have a zero.
    """
    planes, depth, columns = weights.shape
    runs = Runs.of(depth, microkernel)
    floats = np.zeros((planes, runs.depth, columns), "float32")
    floats[:, :depth] = weights if balance is None else weights / balance[:, None]
    peaks = np.maximum(floats.max(axis=1), -floats.min(axis=1))
    peaks = np.maximum(peaks, np.float32(2.0**-100))[:, None]
    floats /= peaks  # first, so that no square overflows
    by_run = floats.reshape(planes, *runs, columns)
    most = np.full_like(peaks, _MOST_BYTE if microkernel.right == "int8" else MOST_WORD)
    if microkernel.left == "int16":
        squares = np.einsum("prtc,prtc->prc", by_run, by_run).max(axis=1, keepdims=True)
        most = np.minimum(most, MOST_NORM / np.sqrt(np.maximum(squares, 1)))
    np.rint(np.multiply(floats, most, out=floats), out=floats)
    table = [peaks / most, *([by_run.sum(axis=2)] if "8" in microkernel.left else [])]
    arrays = [microkernel.pack(floats, lanes, 1), in_strips(np.hstack(table), lanes, 1)]
    return arrays if balance is None else [*arrays, balance]


def balance_of(loudness: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each term, a factor for its input, by whose inverse its weights grow.

    One loud channel would make the step of its whole run coarse, so it hands half of its excess to
    its weights (Xiao et al., SmoothQuant, 2023). The same goes the other way. Nothing is magnified
    for being quiet, since it need not be so on other inputs. The `weights` have the axes
    (..., channel, column).
    """

    def excess(peaks: np.ndarray) -> np.ndarray:
        heard = peaks[np.isfinite(peaks) & (peaks > 0)]
        usual = np.median(heard) if heard.size else 1.0
        return np.asarray(np.clip(np.nan_to_num(peaks / usual, posinf=1), 1, 1e6))

    peaks = np.abs(weights).reshape(-1, *weights.shape[-2:]).max(axis=0)
    by_column = peaks / np.maximum(peaks.max(axis=0), np.finfo("float32").tiny)
    factors = np.sqrt(excess(np.linalg.norm(by_column, axis=1)) / excess(loudness))
    return np.tile(factors, math.prod(weights.shape[:-2])).astype("float32")


def restored(
    microkernel: Microkernel,
    extents: Sequence[int],
    packed: te.Tensor,
    table: te.Tensor,
    balance: te.Tensor | None = None,
) -> te.Tensor:
    """The weights as floats again, laid out as a float layer has them, so that its formula serves.

    `extents` are those of the sum's loops. The formula leaves out the rounding of the input.
    """
    planes, strips, _, lanes = map(int, table.shape)
    group, outer = microkernel.group, [planes] if planes > 1 else []

    def weight(*at: tirx.Var) -> tirx.Expr:
        plane, (strip, term, *steps, lane) = at[0] if outer else 0, at[len(outer) :]
        for step, extent in zip(steps, extents[1:], strict=True):
            term = term * extent + step
        integer = packed(plane, strip, term // group, lane * group + term % group)
        value = integer.astype("float32") * table(plane, strip, 0, lane)
        return value if balance is None else value * balance(term)

    notes: Mapping[str, str] = {MICROKERNEL: microkernel.name}
    return te.compute([*outer, strips, *extents, lanes], weight, **role(RESTORED, notes))
