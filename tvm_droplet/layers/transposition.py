"""Element-wise work that reads across the rows of its input, as a change of layout does."""

import math
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock

from ..cpu.cpu import Cpu
from ..loops.code import Code, Kind, Tensor, index, shape_of
from ..loops.formulas import ROLE, Evaluation, Formulas, written
from ..loops.loop_nest import nests_of, nodes_of, tensor_dtypes, uses
from ..shapes.sizes import Extent, ceil_div, is_at_most, usual, varies
from .knob import Knob, Settings
from .layer import Layer

_NARROWEST = 4  # of a square's sides; below, moving single values is as fast
_LEAST_ELEMENTS = 1 << 12
_TYPES = {"float32", "int32"}
_MOVE_CYCLES = 4  # for a vector
_SQUARES_IN_A_RUN = [1, 2, 4, 16, 256]


class Transposition(Layer):
    """It computes a square along the input's rows, turns it in registers, and stores its rows.

    It matches no call: `marked` gives its role to a kernel whose operators have been fused.
    """

    role = "transposition"

    @staticmethod
    def suits(func: tirx.PrimFunc) -> bool:
        formulas = Formulas(func)
        return _is_elementwise(func, formulas) and _axis_across(formulas) is not None

    @classmethod
    def marked(cls, func: tirx.PrimFunc) -> tirx.PrimFunc:
        formulas = Formulas(func)
        last = formulas.nests[formulas.output].block

        def with_role(block: SBlock) -> SBlock:
            if not block.same_as(last):
                return block
            parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body
            return SBlock(*parts, annotations={**block.annotations, ROLE: cls.role})

        return func.with_body(tvm_ffi.structural_map(func.body, (SBlock, with_role)))

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._shape = shape_of(formulas.output)
        # An instance at a small size may show no such axis. Its loops are right along any.
        self._across = _axis_across(formulas) or 0

    @property
    def measure(self) -> Extent:
        return math.prod(self._shape)

    def make_knobs(self) -> list[Knob]:
        return [Knob("squares in a run", _SQUARES_IN_A_RUN, 4)]

    def write(self, code: Code, settings: Settings) -> None:
        extents = self._shape[self._across], self._shape[-1]
        sides = [self._side(extent) for extent in extents]
        if all(map(is_at_most, sides, extents)):
            self._write_squares(code, sides, settings["squares in a run"])
            return
        fits = tirx.all(*(index(n) >= side for n, side in zip(extents, sides, strict=True)))
        with code.when(fits):
            self._write_squares(code, sides, settings["squares in a run"])
        with code.when(tirx.Not(fits)), code.loops(self._shape) as at:
            code.store(self.formulas.output, at, self._value(at))

    def _side(self, extent: Extent) -> int:
        most = self.lanes if varies([extent]) else min(int(extent), self.lanes)
        return 1 << most.bit_length() - 1

    def _write_squares(self, code: Code, sides: Sequence[int], run: int) -> None:
        height, width = sides
        for at in self._corners(code, height, width, run):
            square = code.scratch((height * width,), str(self.formulas.output.dtype))
            for column in range(width):
                with code.loop(height, Kind.VECTORIZED) as row:
                    code.store(square, [column * height + row], self._value(at(row, column)))
            _turn(code, square, width, height)
            for row in range(height):
                with code.loop(width, Kind.VECTORIZED) as column:
                    code.store(self.formulas.output, at(row, column), square[row * width + column])

    def _corners(self, code: Code, height: int, width: int, run: int) -> Iterator["_Square"]:
        """A run of squares goes along the input's rows, so that it uses all of their lines."""
        across, shape = self._across, self._shape
        rows, columns = ceil_div(shape[across], height), ceil_div(shape[-1], width)
        run = run if varies([rows]) else min(run, int(rows))
        outer = [*shape[:across], ceil_div(rows, run), *shape[across + 1 : -1], columns]
        is_large = varies(shape) or self.cpu.is_worth_threads(usual(self.measure), _MOVE_CYCLES)
        with code.jobs(*outer) if is_large else code.loops(outer) as corner, code.loop(run) as step:
            row = corner[across] * run + step
            with code.when(rows % run == 0 or row < index(rows)):
                # The last square overlaps the one before, and stores the same values again.
                corner[across] = _start(row, height, shape[across])
                corner[-1] = _start(corner[-1], width, shape[-1])
                yield _Square(corner, across)

    def _value(self, at: Sequence[tirx.Expr]) -> tirx.Expr:
        return Evaluation(self.formulas).value(self.formulas.output, at)


class _Square:
    """Call it with a row and a column, for the indices of that element of the result."""

    def __init__(self, corner: Sequence[tirx.Expr], across: int) -> None:
        self._corner, self._across = corner, across

    def __call__(self, row: tirx.Expr | int, column: tirx.Expr | int) -> list[tirx.Expr]:
        at = list(self._corner)
        at[self._across], at[-1] = at[self._across] + row, at[-1] + column
        return at


def _start(number: tirx.Expr, side: int, extent: Extent) -> tirx.Expr:
    return number * side if extent % side == 0 else tirx.min(number * side, index(extent - side))


def _turn(code: Code, square: Tensor, count: int, length: int) -> None:
    """Transpose so many vectors. Each round zips the first half of them with the second."""
    zips = [
        [start + lane // 2 + lane % 2 * length for lane in range(length)]
        for start in (0, length // 2)
    ]
    places = [code.vector(number * length, length) for number in range(count)]
    if min(count, length) == 1:
        return
    vectors = [code.let(square[at]) for at in places]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [code.let(tirx.Shuffle(list(pair), lanes)) for pair in pairs for lanes in zips]
    for at, vector in zip(places, vectors, strict=True):
        code.store(square, [at], vector)


def _is_elementwise(func: tirx.PrimFunc, formulas: Formulas) -> bool:
    nests = list(formulas.nests.values())
    outputs = [nest for nest in nests if any(map(written(nest).same_as, func.params))]
    if len(outputs) != 1 or formulas.output not in formulas.nests or formulas.roles:
        return False
    is_plain = not any(nest.reduced for nest in nests)
    is_whole = len(nests) == sum(bool(nest.block.iter_vars) for nest in nests_of(func))
    is_large = usual(math.prod(shape_of(formulas.output))) >= _LEAST_ELEMENTS
    return is_plain and is_whole and is_large and tensor_dtypes(func) <= _TYPES


def _axis_across(formulas: Formulas) -> int | None:
    """The result's axis along which all inputs lie that do not lie along its last."""
    shape, analyzer = shape_of(formulas.output), tvm.sym.Analyzer()
    at = [tvm.ir.Var("i", "int64") for _ in shape]
    for step, extent in zip(at, shape, strict=True):
        analyzer.bind(step, tvm.ir.Range(index(0), index(extent)))
    value = Evaluation(formulas).value(formulas.output, at)
    places = [analyzer.simplify(_place(x)) for x in nodes_of(value, tvm.ir.TensorLoad)]
    if not at or usual(shape[-1]) < _NARROWEST or nodes_of(places, tvm.ir.TensorLoad):
        return None
    for axis, step in enumerate(at[:-1]):
        moving = [place for place in places if uses(place, step)]
        if moving and usual(shape[axis]) >= _NARROWEST and all(_is_next(x, step) for x in moving):
            return axis if any(uses(place, at[-1]) for place in moving) else None
    return None


def _place(load: tvm.ir.TensorLoad) -> tirx.Expr:
    place = index(0)
    for step, extent in zip(load.indices, load.source.shape, strict=True):
        place = place * extent + step
    return place


def _is_next(place: tirx.Expr, step: tirx.Var) -> bool:
    """Whether a step leads to the next element."""
    terms = tvm.sym.detect_linear_equation(place, [step])
    return bool(terms) and isinstance(terms[0], tirx.IntImm) and terms[0].value == 1
