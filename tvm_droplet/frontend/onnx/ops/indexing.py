"""The operators that index a table. `verify.guards` later makes each lookup raise if it misses."""

import math

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from ....shapes.sizes import is_at_most, varies
from .node import Node, along, constant, constant_like, constant_of, converts, shape_of

_ALONG_AN_AXIS = ("GatherElements", "Scatter", "ScatterElements")


@converts("Gather")
def _gather(node: Node) -> relax.Expr:
    table, indices = node.inputs
    return gather(node, table, indices, node.attributes.get("axis", 0) % table.ty.ndim)


@converts(*_ALONG_AN_AXIS, "GatherND", "ScatterND")
def _indexed(node: Node) -> relax.Expr:
    table, indices, *updates = node.inputs
    if varies([*table.ty.shape, *indices.ty.shape]) and not updates:
        return _gather_by_element(node, table, indices)
    if node.operator in _ALONG_AN_AXIS:
        lengths = np.array(shape_of(table)[node.attributes.get("axis", 0)])
    else:
        first = node.attributes.get("batch_dims", 0)
        lengths = np.array(shape_of(table)[first:][: shape_of(indices)[-1]])
    if not updates and constant_of(indices) is None and 0 not in shape_of(table):
        _note_limit(node, indices, lengths)
        return _gather_by_element(node, table, indices)
    indices = _checked(node, from_start(node, indices, lengths), lengths)
    return node.stock([table, indices, *updates], node.attributes)


def _gather_by_element(node: Node, table: relax.Expr, indices: relax.Expr) -> relax.Expr:
    """The guards see each coordinate apart."""
    first, axis = node.attributes.get("batch_dims", 0), node.attributes.get("axis", 0)

    def gather(values: te.Tensor, at: te.Tensor) -> te.Tensor:
        def place(index: tirx.Expr, axis: int) -> tirx.Expr:
            index = index.astype("int64")
            return tirx.Select(index < 0, index + values.shape[axis], index)

        if node.operator == "GatherElements":
            own = axis % values.ndim
            return te.compute(
                at.shape, lambda *i: values(*i[:own], place(at(*i), own), *i[own + 1 :])
            )
        rank, count = at.ndim - 1, int(at.shape[-1])

        def element(*i: tirx.Var) -> tirx.Expr:
            places = (place(at(*i[:rank], n), first + n) for n in range(count))
            return values(*i[:first], *places, *i[rank:])

        return te.compute([*at.shape[:-1], *values.shape[first + count :]], element)

    return node.builder.emit_te(gather, table, indices)


@converts("SequenceAt")
def _sequence_at(node: Node) -> relax.Expr:
    """TVM does not count from the end."""
    sequence, position = node.data, int(np.ravel(node.setting(1))[0])
    if not -(length := len(sequence.ty.fields)) <= position < length:
        raise ValueError(f"its position {position} is outside a sequence of {length}")
    return node.emit(relax.TupleGetItem(sequence, position % length))


@converts("MaxUnpool")
def _max_unpool(node: Node) -> relax.Expr:
    """Its indices count through the whole output, and none may be negative."""
    data, indices = node.inputs[:2]
    sizes, kernel = shape_of(data), node.attributes["kernel_shape"]
    strides = node.attributes.get("strides", [1] * len(kernel))
    pads = np.reshape(node.attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(0)
    shape = [*sizes[:2], *((np.array(sizes[2:]) - 1) * strides + kernel - pads).tolist()]
    shape = node.setting(2, shape)
    length = math.prod(shape)
    places = _checked(node, node.builder.emit(op.reshape(indices, [-1])), np.array(length))
    zeros = op.zeros([length], str(data.ty.dtype))
    return op.reshape(op.scatter_elements(zeros, places, op.reshape(data, [-1])), shape)


@converts("OneHot")
def _one_hot(node: Node) -> relax.Expr:
    """An index that is out of range turns nothing on."""
    indices, _, off_and_on = node.inputs
    depth, rank = int(np.ravel(node.setting(1))[0]), indices.ty.ndim + 1
    axis = node.attributes.get("axis", -1) % rank
    indices = node.emit(op.expand_dims(op.astype(indices, "int64"), axis))
    steps = np.arange(depth).reshape(along(axis, rank))
    hits = [op.equal(indices, constant(steps - shift, "int64")) for shift in (0, depth)]
    off, on = (node.apply("Gather", off_and_on, constant(i, "int64")) for i in (0, 1))
    return op.where(op.logical_or(*hits), on, off)


def gather(
    node: Node, table: relax.Expr, indices: relax.Expr, axis: int = 0, *, wraps: bool = True
) -> relax.Expr:
    if not varies([length := shape_of(table)[axis]]):
        return _take(node, table, from_start(node, indices, np.array(length), wraps), axis)
    known = constant_of(indices)
    if (
        known is not None
        and known.size
        and known.min() >= 0
        and is_at_most(known.max() + 1, length)
    ):
        return _take(node, table, indices, axis)
    counted = op.add(indices, op.astype(node.size(length), str(indices.ty.dtype)))
    places = node.emit(op.where(op.less(indices, constant_like(indices, 0)), counted, indices))
    return _take(node, table, places, axis)


def from_start(
    node: Node, indices: relax.Expr, lengths: np.ndarray, wraps: bool = True
) -> relax.Expr:
    """ONNX counts a negative index from the end of its axis. These have the `lengths`."""
    if (known := constant_of(indices)) is not None:
        known = np.where((known < 0) & wraps, known + lengths, known)
        if ((known < 0) | (known >= lengths)).any():
            raise ValueError("one of its constant indices is outside the table")
        return constant_like(indices, known)
    _note_limit(node, indices, lengths)
    if not wraps:
        return indices
    is_negative = op.less(indices, constant_like(indices, 0))
    counted = op.where(is_negative, op.add(indices, constant_like(indices, lengths)), indices)
    return node.builder.emit(counted)


def _note_limit(node: Node, indices: relax.Expr, lengths: np.ndarray) -> None:
    """One limit for unequal axes would refuse valid coordinates."""
    if lengths.min() == lengths.max() > 0:
        node.note_index(indices, int(lengths.min()))


def _checked(node: Node, indices: relax.Expr, lengths: np.ndarray) -> relax.Expr:
    """Through a table of the valid ones: TVM adds up coordinates, where a guard sees no fault."""
    if (known := constant_of(indices)) is not None and ((known >= 0) & (known < lengths)).all():
        return indices
    is_below = op.less(indices, constant_like(indices, lengths))
    places = node.builder.emit(op.where(is_below, indices, constant_like(indices, -1)))
    valid = constant(np.arange(lengths.max()), str(indices.ty.dtype))
    return _take(node, valid, places, 0)


def _take(node: Node, table: relax.Expr, places: relax.Expr, axis: int) -> relax.Expr:
    if constant_of(places) is not None:
        return node.builder.emit(op.take(table, places, axis, mode="clip"))

    def take(values: te.Tensor, at: te.Tensor) -> te.Tensor:
        """TVM's own either clips, or prints a warning."""
        after = axis + len(at.shape)
        shape = [*values.shape[:axis], *at.shape, *values.shape[axis + 1 :]]
        return te.compute(
            shape, lambda *i: values(*i[:axis], at(*i[axis:after]), *i[after:]), name="take"
        )

    return node.builder.emit_te(take, table, places)
