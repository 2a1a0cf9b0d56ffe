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
from .channels import Channels

RESTORED = "restored"  # the role of the block that makes floats of them again
MICROKERNEL = "droplet.microkernel"  # an annotation of a block, with the name of one
#: Terms that are summed in integers before they are scaled. Longer runs have coarser steps.
_LONGEST_RUN = 256
_WIDEST_VECTOR = 16
_MOST_BYTE, _BYTES_IN_A_LANE = 127, 4
#: The rows of a layer's table: see `round_weights`.
STEP, LOST, FIRST_SUM = range(3)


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
    weights: np.ndarray, microkernel: Microkernel, lanes: int, channels: Channels | None = None
) -> list[np.ndarray]:
    """From the axes (plane, term, column) to the arguments of `restored`.

    These are the packed integers, a table, and with `channels` the balance. For each column, the
    table has its step. For inputs in bytes it goes on with what the column's rounding is expected
    to take off its result, and with the sum of each run, for the sake of their zeros.
    """
    planes, depth, columns = weights.shape
    runs = Runs.of(depth, microkernel)
    floats = np.zeros((planes, runs.depth, columns), "float32")
    balance = channels.balance(weights[0]) if channels else None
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
    table = [steps := peaks / most]
    if microkernel.group == _BYTES_IN_A_LANE:
        lost = np.zeros_like(steps)
        if channels and balance is not None:
            means = np.resize(channels.means, depth)
            kept = np.einsum("t,ptc->pc", means * balance, floats[:, :depth])[:, None] * steps
            lost = np.einsum("t,ptc->pc", means, weights)[:, None] - kept
        table += [lost, by_run.sum(axis=2)]
    arrays = [microkernel.pack(floats, lanes, 1), in_strips(np.hstack(table), lanes, 1)]
    return arrays if balance is None else [*arrays, balance]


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
        value = integer.astype("float32") * table(plane, strip, STEP, lane)
        return value if balance is None else value * balance(term)

    notes: Mapping[str, str] = {MICROKERNEL: microkernel.name}
    return te.compute([*outer, strips, *extents, lanes], weight, **role(RESTORED, notes))
