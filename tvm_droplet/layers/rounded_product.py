"""The inner loops of a product whose weights are rounded, and mostly its inputs too."""

import math
from collections.abc import Callable

from tvm import relax, tirx

from ..cpu import microkernels
from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..loops.code import Code, Tensor
from ..loops.formulas import Formulas
from ..loops.rounding import Rounded, round_runs
from ..loops.tiles import Ahead, multiply, spaced, unrolled
from ..shapes.sizes import Extent
from .context import Context
from .layer import Layer
from .rounded_weights import FIRST_SUM, LOST, MICROKERNEL, RESTORED, STEP, Runs

#: From a tile's row and a term of the sum, to the inputs that the microkernel takes at once.
Inputs = Callable[[int, tirx.Expr], tirx.Expr]


class RoundedProduct:
    """`planes` products, each with `depth` terms in its sums."""

    def __init__(self, formulas: Formulas, planes: int, depth: int) -> None:
        block = formulas.roles[RESTORED].block
        self.microkernel = microkernels.named(str(block.annotations[MICROKERNEL]))
        tensors = [read.source for read in block.reads]
        self.packed = next(x for x in tensors if "int" in str(x.dtype))
        floats = {len(x.shape): x for x in tensors if "float" in str(x.dtype)}
        self._table, self._balance = floats[4], floats.get(1)
        self._planes, self._depth = planes, depth
        self.runs = Runs.of(depth, self.microkernel)
        #: Of the loops of the sum, in the microkernel's steps.
        self.steps = [self.runs.number, self.runs.length // self.microkernel.group]
        self._lanes = self.microkernel.lanes_of(self.packed)
        self._vectors = math.ceil(self.runs.length / self._lanes)  # of a run
        self._length = self.runs.number * self._vectors * self._lanes  # of a row

    def new_operand(self, code: Code, rows: Extent) -> Rounded:
        shape = rows, spaced(self._planes * self._length)
        integers = code.scratch(shape, self.microkernel.left)
        return Rounded.around(code, integers, rows * self._planes * self.runs.number)

    def new_floats(self, code: Code, rows: int) -> Tensor:
        """Scratch for inputs that wait to be rounded, by row and term. `keep` fills it."""
        floats = code.scratch((rows, self._planes * self._length))
        first = self._depth // code.lanes
        if spare := self._length // code.lanes - first:
            with code.loops((rows, self._planes, spare)) as (row, plane, vector):
                at = row, code.vector(plane * self._length + (first + vector) * code.lanes)
                code.store(floats, at, code.spread(tirx.const(0, "float32")))
        return floats

    def keep(
        self, code: Code, floats: Tensor, at: tuple[tirx.Expr, int, tirx.Expr], value: tirx.Expr
    ) -> None:
        """One input, `at` a row, a plane and a term."""
        row, plane, term = at
        value = value if self._balance is None else value * self._balance[term]
        code.store(floats, (row, plane * self._length + term), value)

    def round(self, code: Code, floats: Tensor, operand: Rounded, place: tirx.Expr) -> None:
        """All rows of the floats, to the operand's from a `place` on."""
        length, each = self._vectors * code.lanes, self._planes * self.runs.number

        def load(run: tirx.Expr, term: tirx.Expr) -> tirx.Expr:
            return floats[run // each, code.vector(run % each * length + term)]

        round_runs(
            *(code, load, int(floats.shape[0]) * each, self._vectors, operand, place * each),
            lambda run, term: (place + run // each, run % each * length + term),
            keeps_signs=self._planes == 1,  # a transform has mixed them already
        )

    def multiply(
        self,
        code: Code,
        tile: Tile,
        unroll: int,
        operand: Rounded | Inputs,
        corner: tuple[tirx.Expr, tirx.Expr, tirx.Expr],
        ahead: Ahead | None,
    ) -> Tensor:
        """A tile of sums, as floats. Its `corner` is a plane, a row of the operand and a strip."""
        (plane, first, strip), (runs, steps) = corner, self.steps
        group, zeros = self.microkernel.group, code.spread(tirx.const(0, "float32"))
        totals = code.scratch((tile.rows, tile.vectors * code.lanes))
        rows, vectors = range(tile.rows), range(tile.vectors)
        places = {(i, j): (i, code.vector(j * code.lanes)) for i in rows for j in vectors}
        for at in places.values() if runs > 1 else ():
            code.store(totals, at, zeros)
        with code.loop(runs) as run:

            def left(row: int, at: list[tirx.Expr]) -> tirx.Expr:
                term = (run * steps + at[0]) * group
                if not isinstance(operand, Rounded):
                    return operand(row, term)
                return operand.integers[
                    first + row, code.vector(plane * self._length + term, group)
                ]

            def right(vector: int, at: list[tirx.Expr]) -> tirx.Expr:
                lanes = code.vector(0, code.lanes * group)
                return self.packed[plane, strip + vector, run * steps + at[0], lanes]

            if ahead:
                done = run * unrolled([steps], unroll)[0][0] * ahead.step
                ahead = ahead._replace(start=ahead.start + done)
            sums = multiply(code, self.microkernel, tile, [steps], unroll, left, right, ahead)
            for (i, j), at in places.items():
                value = sums[at].astype(str(zeros.ty))
                if isinstance(operand, Rounded):
                    step, zero = operand.scale(((first + i) * self._planes + plane) * runs + run)
                    if zero is not None:
                        value -= code.spread(zero) * self._entry(
                            code, plane, strip + j, FIRST_SUM + run
                        )
                    value *= code.spread(step)
                code.store(totals, at, value + totals[at] if runs > 1 else value)
        for (_, j), at in places.items():
            value = totals[at] * self._entry(code, plane, strip + j, STEP)
            if self._balance is not None:
                value += self._entry(code, plane, strip + j, LOST)
            code.store(totals, at, value)
        return totals

    def _entry(self, code: Code, plane: tirx.Expr, strip: tirx.Expr, row: tirx.Expr) -> tirx.Expr:
        return self._table[plane, strip, row, code.vector(0)]


class WithRoundedWeights(Layer):
    """Put before a `Blocked` kind of layer, it gives that a `RoundedProduct`."""

    is_rounded = True
    planes: int
    depth: int

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        """The float layer finds it: see `Floats.rounded`."""
        return None

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and RESTORED in formulas.roles

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._product = product = RoundedProduct(formulas, self.planes, self.depth)
        self.microkernel, self.weights = product.microkernel, product.packed
        self.packed_steps = product.steps
