"""Det, for the small matrices of geometry."""

import functools

from tvm import relax
from tvm.relax import op

from .node import Node, constant, converts, shape_of

_LARGEST = 4


@converts("Det")
def _determinant(node: Node) -> relax.Expr:
    """By minors, in float64, where the products of a few float32 cancel without harm."""
    x, size = node.data, int(shape_of(node.data)[-1])
    if size > _LARGEST:
        raise ValueError(f"it takes matrices of up to {_LARGEST} rows")
    flat = node.emit(node.reshape(op.astype(x, "float64"), [*shape_of(x)[:-2], size * size]))

    @functools.cache
    def minor(columns: tuple[int, ...]) -> relax.Expr:
        """Of the last rows."""
        total = None
        for number, column in enumerate(columns):
            place = constant((size - len(columns)) * size + column, "int64")
            term = op.take(flat, place, flat.ty.ndim - 1, mode="clip")
            if others := columns[:number] + columns[number + 1 :]:
                term = op.multiply(term, minor(others))
            total = term if total is None else (op.subtract if number % 2 else op.add)(total, term)
        return node.emit(total)

    return op.astype(minor(tuple(range(size))), str(x.ty.dtype))
