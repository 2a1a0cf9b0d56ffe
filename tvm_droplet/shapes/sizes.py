"""Sizes that differ from call to call, as values that compute like whole numbers.

TVM's legalisation and fusion give each kernel fresh copies of the variables. Those keep their
names, but neither their identity nor their spans, and a variable has no attributes. So its name has
to say which dimension it is, its range, and its usual value. Only `Variable` writes and reads such
a name, and `escaped` keeps a user's names apart from them.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

import tvm
import tvm_ffi
from tvm import tirx

from ..runtime.dimensions import OPERATORS, Formula, as_text, evaluate
from .tables import Domain, is_never_negative

_NAME = re.compile(r"size(\d+)_from(\d+)_near(\d+)_to(\d+)")
_SYMBOLS = {
    **{tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Min: "min", tirx.Max: "max"},
    **{tirx.FloorDiv: "//", tirx.FloorMod: "%", tirx.Div: "//", tirx.Mod: "%"},
}
IN_TIR = {**OPERATORS, "min": tirx.min, "max": tirx.max}


class Varies(Exception):
    """Something needs a number, or an answer, that is the same for all sizes."""

    def __init__(self) -> None:
        super().__init__(
            "it needs a fixed size where one has a range, or else a step or a narrower one"
        )


class Variable(NamedTuple):
    """The model's dimension with this `number`, and the values that it takes."""

    number: int
    least: int
    usual: int
    most: int

    @property
    def name(self) -> str:
        return "size{}_from{}_near{}_to{}".format(*self)

    @staticmethod
    def named(name: str) -> "Variable | None":
        return Variable(*map(int, found.groups())) if (found := _NAME.fullmatch(name)) else None

    @property
    def var(self) -> tvm.ir.Var:
        return _var(self.name)


def escaped(name: str) -> str:
    """For a variable of the user's: a name that is no `Variable`'s, and no other's escaped name."""
    return f"{name}_" if Variable.named(name.rstrip("_")) else name


class Size:
    """A formula of the dimensions. Arithmetic gives an `int` where the dimensions cancel out.

    Two are equal if they always are. Other comparisons raise `Varies` unless the ranges settle
    them, and so does any use as a plain number.
    """

    __array_ufunc__ = None  # or NumPy's numbers would make arrays of it

    def __init__(self, expression: tvm.ir.Expr) -> None:
        self.expression, self.formula = expression, as_formula(expression)
        self.variables = sorted(_variables_in(expression).values())
        self.usual = int(evaluate(self.formula, {v.name: v.usual for v in self.variables}))

    def __add__(self, other: "Extent") -> "Extent":
        return _combined("+", self, other)

    def __radd__(self, other: "Extent") -> "Extent":
        return _combined("+", other, self)

    def __sub__(self, other: "Extent") -> "Extent":
        return _combined("-", self, other)

    def __rsub__(self, other: "Extent") -> "Extent":
        return _combined("-", other, self)

    def __mul__(self, other: "Extent") -> "Extent":
        return _combined("*", self, other)

    def __rmul__(self, other: "Extent") -> "Extent":
        return _combined("*", other, self)

    def __floordiv__(self, other: "Extent") -> "Extent":
        return _combined("//", self, other)

    def __rfloordiv__(self, other: "Extent") -> "Extent":
        return _combined("//", other, self)

    def __mod__(self, other: "Extent") -> "Extent":
        return _combined("%", self, other)

    def __rmod__(self, other: "Extent") -> "Extent":
        return _combined("%", other, self)

    def __neg__(self) -> "Extent":
        return 0 - self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size) or self.usual != other.usual:
            return False
        return self.formula == other.formula or (
            is_at_most(self, other) and is_at_most(other, self)
        )

    def __hash__(self) -> int:
        return hash(self.usual)

    def __le__(self, other: "Extent") -> bool:
        if is_at_most(self, other):
            return True
        if is_at_most(other + 1, self):
            return False
        raise Varies

    def __lt__(self, other: "Extent") -> bool:
        return self <= other - 1

    def __gt__(self, other: "Extent") -> bool:
        return not self <= other

    def __ge__(self, other: "Extent") -> bool:
        return not self < other

    def __index__(self) -> int:
        raise Varies

    def __truediv__(self, _: object) -> NoReturn:
        raise Varies

    __rtruediv__ = __truediv__

    def __tvm_ffi_object__(self) -> tvm.ir.Expr:
        return self.expression

    def __repr__(self) -> str:
        return _NAME.sub(r"n\1", as_text(self.formula, is_part=True)).replace(" ", "")


#: The length of an axis, or any other whole number that may follow from the dimensions.
Extent: TypeAlias = int | Size
#: The same, or TVM's form of it.
ExtentOrExpr: TypeAlias = Extent | tirx.Expr
_Number = TypeVar("_Number", int, Extent)


def _combined(symbol: str, a: ExtentOrExpr, b: ExtentOrExpr) -> Extent:
    """With one of TVM's expressions, such as a loop's variable, the result is one of those too."""
    result = IN_TIR[symbol](expression_of(a), expression_of(b))
    return result if isinstance(a, tvm.ir.Expr) or isinstance(b, tvm.ir.Expr) else size_of(result)


def size_of(value: ExtentOrExpr) -> Extent:
    """Of an extent in TVM's form."""
    if not isinstance(value, tvm.ir.Expr) or isinstance(value, tirx.IntImm):
        return value if isinstance(value, Size) else int(value)
    if not all(Variable.named(var.name) for var in _vars_in(value)):
        raise Varies
    return from_formula(as_formula(value))


@functools.lru_cache(1 << 14)
def from_formula(formula: Formula) -> Extent:
    """Of a formula over the variables' names."""
    simple = tvm.sym.Analyzer().simplify(expression_of(evaluate(formula, _Vars(), IN_TIR)), 3)
    return int(simple) if isinstance(simple, tirx.IntImm) else Size(simple)


def expression_of(value: ExtentOrExpr) -> tvm.ir.Expr:
    if isinstance(value, Size):
        return value.expression
    return value if isinstance(value, tvm.ir.Expr) else tirx.const(int(value), "int64")


def expressions_of(extents: Iterable[Extent]) -> list[int | tirx.Expr]:
    """For the parts of TVM that are written in Python, and test for their own types."""
    return [x.expression if isinstance(x, Size) else x for x in extents]


def is_ranged(extent: ExtentOrExpr) -> bool:
    """Whether it is a formula of the dimensions."""
    if isinstance(extent, int | tirx.IntImm):
        return False
    try:
        size_of(extent)
    except Varies:
        return False
    return True


def usual(extent: ExtentOrExpr) -> int:
    """For estimates. An extent that depends on anything but the dimensions counts as 1."""
    size = size_of(extent) if is_ranged(extent) or not varies([extent]) else 1
    return size.usual if isinstance(size, Size) else int(size)


def value_at(extent: Extent, values: Mapping[str, int]) -> int:
    """`values` go by the variables' names."""
    return int(evaluate(extent.formula, values) if isinstance(extent, Size) else extent)


def varies(extents: Iterable[object]) -> bool:
    return not all(isinstance(x, int | tirx.IntImm) for x in extents)


def is_at_most(a: Extent, b: Extent) -> bool:
    """Whether that is sure for all sizes."""
    if not varies([a, b]):
        return bool(a <= b)
    gap = expression_of(b) - expression_of(a)
    analyzer = _knowing_ranges(gap)
    if analyzer.can_prove(analyzer.simplify(gap, 3) >= 0):
        return True
    return is_ranged(gap) and is_never_negative(as_formula(gap), domain_of(gap))


def domain_of(extent: ExtentOrExpr) -> Domain:
    variables = sorted(_variables_in(expression_of(extent)).values())
    return tuple((x.name, range(x.least, x.most + 1)) for x in variables)


def straightened(extent: Extent) -> Extent:
    """As a sum of multiples of the variables, if it always equals one, as ``t * t // t`` does."""
    if not isinstance(extent, Size):
        return extent
    top = {x.name: x.most for x in extent.variables}
    line: Extent = value_at(extent, top)
    for x in extent.variables:
        slope = value_at(extent, top) - value_at(extent, top | {x.name: max(x.most - 1, 1)})
        line += slope * (size_of(x.var) - x.most)
    return line if is_at_most(line, extent) and is_at_most(extent, line) else extent


def lower_bound(extent: Extent) -> int:
    expression = expression_of(extent)
    return max(int(_knowing_ranges(expression).const_int_bound(expression).min_value), 0)


def upper_bound(extent: Extent) -> int:
    expression = expression_of(extent)
    return int(_knowing_ranges(expression).const_int_bound(expression).max_value)


def smaller(a: Extent, b: Extent) -> Extent:
    if is_at_most(a, b) or is_at_most(b, a):
        return a if is_at_most(a, b) else b
    return size_of(tirx.min(expression_of(a), expression_of(b)))


def larger(a: Extent, b: Extent) -> Extent:
    if is_at_most(a, b) or is_at_most(b, a):
        return b if is_at_most(a, b) else a
    return size_of(tirx.max(expression_of(a), expression_of(b)))


def ceil_div(a: _Number, b: _Number) -> _Number:
    return (a + b - 1) // b


def vars_of(func: tirx.PrimFunc) -> list[tvm.ir.Var]:
    """Those that stand for dimensions."""
    shapes = [list(x.shape) if tirx.is_buffer_var(x) else [x] for x in func.params]
    found = _vars_in(shapes) + list(tirx.analysis.undefined_vars(func.body, func.params))
    named = (var for var in dict.fromkeys(found) if Variable.named(var.name))
    return sorted(named, key=lambda var: var.name)


def substituted_in(func: tirx.PrimFunc, values: Mapping[tvm.ir.Var, ExtentOrExpr]) -> tirx.PrimFunc:
    """Those of the variables that are parameters are so no longer."""
    if not values:
        return func
    parameters = [*values, *(x for x in func.params if x not in values)]
    taking = tirx.PrimFunc(parameters, func.body, func.ret_type, func.attrs)
    return taking.specialize(
        {var: expression_of(x).astype(str(var.ty)) for var, x in values.items()}
    )


def taking_sizes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """With its variables as its first parameters. TVM refuses one that no shape shows."""
    return tirx.PrimFunc([*vars_of(func), *func.params], func.body, func.ret_type, func.attrs)


def at_usual_sizes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return substituted_in(func, {var: usual(var) for var in vars_of(func)})


def _knowing_ranges(expression: tvm.ir.Expr) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for var, known in _variables_in(expression).items():
        analyzer.bind(var, tvm.ir.Range(*map(expression_of, (known.least, known.most + 1))))
    return analyzer


def _variables_in(expression: tvm.ir.Expr) -> dict[tvm.ir.Var, Variable]:
    return {var: known for var in _vars_in(expression) if (known := Variable.named(var.name))}


def as_formula(expression: tirx.Expr) -> Formula:
    if isinstance(expression, tirx.Cast):
        return as_formula(expression.value)
    if isinstance(expression, tirx.IntImm | tvm.ir.Var):
        return str(expression.name) if isinstance(expression, tvm.ir.Var) else int(expression)
    if type(expression) not in _SYMBOLS:
        raise Varies
    return _SYMBOLS[type(expression)], as_formula(expression.a), as_formula(expression.b)


def _vars_in(root: object) -> list[tvm.ir.Var]:
    found: list[tvm.ir.Var] = []
    tvm_ffi.structural_walk(root, (tvm.ir.Var, found.append))
    return list(dict.fromkeys(found))


@functools.cache
def _var(name: str) -> tvm.ir.Var:
    return tvm.ir.Var(name, "int64")


class _Vars(dict[str, tvm.ir.Var]):
    def __missing__(self, name: str) -> tvm.ir.Var:
        return _var(name)
