"""Linear forms over integers, and whether inequalities among them can all hold."""

import math
from collections.abc import Hashable, Iterable, Mapping

#: A coefficient for each unknown, none of them 0. The key `ONE` has the constant.
Linear = Mapping[Hashable, int]
ONE = "one"
_MOST_INEQUALITIES = 300  # elimination can square their number


def combined(*parts: tuple[int, Linear]) -> Linear:
    """The sum of forms, each times a factor."""
    total: dict[Hashable, int] = {}
    for factor, form in parts:
        for unknown, coefficient in form.items():
            total[unknown] = total.get(unknown, 0) + factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if coefficient}


def difference(first: Linear, second: Linear, plus: int = 0) -> Linear:
    return combined((1, first), (-1, second), (plus, {ONE: 1}))


def unknowns(form: Linear) -> list[Hashable]:
    return [unknown for unknown in form if unknown != ONE]


def may_hold(zeros: Iterable[Linear], at_least_zero: Iterable[Linear]) -> bool:
    """False only if no integers satisfy them all (Fourier and Motzkin's elimination)."""
    equations, forms = list(zeros), list(at_least_zero)
    while equations:
        equation = equations.pop()
        divisor = math.gcd(*(equation[x] for x in unknowns(equation)))
        if equation.get(ONE, 0) % divisor if divisor else equation:
            return False
        if unit := next((x for x in unknowns(equation) if abs(equation[x]) == 1), None):
            equations, forms = (
                [combined((1, x), (-x.get(unit, 0) * equation[unit], equation)) for x in side]
                for side in (equations, forms)
            )
        else:
            forms += [equation, combined((-1, equation))]
    while True:
        forms = _tightest(forms)
        if any(form.get(ONE, 0) < 0 for form in forms if not unknowns(form)):
            return False
        left = dict.fromkeys(unknown for form in forms for unknown in unknowns(form))
        if not left or len(forms) > _MOST_INEQUALITIES:
            return True
        forms = _without(min(left, key=lambda unknown: _pairs(unknown, forms)), forms)


def _pairs(unknown: Hashable, forms: list[Linear]) -> int:
    signs = [form[unknown] > 0 for form in forms if unknown in form]
    return sum(signs) * (len(signs) - sum(signs))


def _without(unknown: Hashable, forms: list[Linear]) -> list[Linear]:
    lower = [form for form in forms if form.get(unknown, 0) > 0]
    upper = [form for form in forms if form.get(unknown, 0) < 0]
    pairs = [combined((-b[unknown], a), (a[unknown], b)) for a in lower for b in upper]
    return [form for form in forms if unknown not in form] + pairs


def _tightest(forms: list[Linear]) -> list[Linear]:
    """In lowest terms, with the constant rounded down, and one form for each direction."""
    constants: dict[frozenset[tuple[Hashable, int]], int] = {}
    for form in forms:
        divisor = math.gcd(*(form[x] for x in unknowns(form))) or 1
        terms = frozenset((x, form[x] // divisor) for x in unknowns(form))
        constant = form.get(ONE, 0) // divisor
        constants[terms] = min(constant, constants.get(terms, constant))
    return [combined((1, dict(terms)), (n, {ONE: 1})) for terms, n in constants.items()]
