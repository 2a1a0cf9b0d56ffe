"""Einsum, as matmuls of two operands at a time."""

import math
import string

from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, usual
from .node import Node, constant, constant_of, converts, shape_of

#: A tensor, and a letter for each of its axes.
_Term = tuple[relax.Expr, str]


@converts("Einsum")
def _einsum(node: Node) -> relax.Expr:
    labels, result = _letters(node)
    if any(len(set(own)) < len(own) for own in labels):  # a diagonal
        return node.stock(node.inputs, node.attributes)
    terms = list(zip(node.inputs, labels, strict=True))
    pairs = [pair for x, own in terms for pair in zip(own, shape_of(x), strict=True)]
    sizes = {letter: size for letter, size in pairs if size != 1}
    terms = [_without(node, term, set(term[1]) - _long(term)) for term in terms]
    while len(terms) > 1:
        first, *others = terms
        # The partner with which it makes the smallest tensor.
        second = min(
            others, key=lambda x: math.prod(usual(sizes[n]) for n in set(x[1]) ^ set(first[1]))
        )
        others = [term for term in others if term is not second]
        later = result + "".join(own for _, own in others)
        terms = [_contracted(node, first, second, later, sizes), *others]
    x, own = _summed(node, terms[0], result)
    x = _arranged(node, (x, own), [letter for letter in result if letter in own])
    return _reshaped(node, x, [sizes.get(letter, 1) for letter in result])


def _letters(node: Node) -> tuple[list[str], str]:
    """Of each operand, and of the result. The axes of an ellipsis get letters too."""
    equation = node.attributes["equation"].decode().replace(" ", "")
    operands, arrow, result = equation.partition("->")
    spare = "".join(x for x in string.ascii_letters + string.digits if x not in equation)
    labels, widest = [], 0
    for text, x in zip(operands.split(","), node.inputs, strict=True):
        count = x.ty.ndim - len(text.replace("...", ""))
        labels.append(text.replace("...", spare[:count][::-1]))
        widest = max(widest, count)
    if not arrow:
        result = "..." + "".join(
            sorted(x for x in operands if x.isalpha() and operands.count(x) == 1)
        )
    return labels, result.replace("...", spare[:widest][::-1])


def _contracted(node: Node, a: _Term, b: _Term, later: str, sizes: dict[str, Extent]) -> _Term:
    """Their product, summed over the axes that nothing `later` has."""
    if constant_of(a[0]) is not None:  # a layer has its weights on the right
        a, b = b, a
    a, b = _summed(node, a, later + b[1]), _summed(node, b, later + a[1])
    shared = [letter for letter in a[1] if letter in b[1]]
    batch, inner = [x for x in shared if x in later], [x for x in shared if x not in later]
    rows, columns = ([x for x in own if x not in shared] for _, own in (a, b))

    def matrices(term: _Term, first: list[str], second: list[str]) -> relax.Expr:
        sides = (math.prod(sizes[letter] for letter in side) for side in (first, second))
        shape = [*(sizes[letter] for letter in batch), *sides]
        return _reshaped(node, _arranged(node, term, [*batch, *first, *second]), shape)

    multiply = op.matmul if inner else op.multiply
    product = node.emit(multiply(matrices(a, rows, inner), matrices(b, inner, columns)))
    letters = "".join([*batch, *rows, *columns])
    return _reshaped(node, product, [sizes[letter] for letter in letters]), letters


def _long(term: _Term) -> set[str]:
    """An axis of one element broadcasts, and so need not be there."""
    return {letter for letter, size in zip(term[1], shape_of(term[0]), strict=True) if size != 1}


def _without(node: Node, term: _Term, letters: set[str]) -> _Term:
    x, own = term
    shape = [size for letter, size in zip(own, shape_of(x), strict=True) if letter not in letters]
    return _reshaped(node, x, shape), "".join(letter for letter in own if letter not in letters)


def _summed(node: Node, term: _Term, kept: str) -> _Term:
    x, own = term
    if not (axes := [axis for axis, letter in enumerate(own) if letter not in kept]):
        return term
    return node.emit(op.sum(x, axes)), "".join(letter for letter in own if letter in kept)


def _arranged(node: Node, term: _Term, order: list[str]) -> relax.Expr:
    x, axes = term[0], [term[1].index(letter) for letter in order]
    return x if axes == sorted(axes) else node.apply("Transpose", x, perm=axes)


def _reshaped(node: Node, x: relax.Expr, shape: list[Extent]) -> relax.Expr:
    if shape == shape_of(x):
        return x
    if (known := constant_of(x)) is not None:
        return constant(known.reshape(shape), known.dtype.name)
    return node.emit(node.reshape(x, shape))
