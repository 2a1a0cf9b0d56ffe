"""Operators that take an image apart into patches, or put it together from them."""

import itertools
import math

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from .node import Node, along, constant, constant_like, converts, shape_of


@converts("Col2Im")
def _col2im(node: Node) -> relax.Expr:
    """Each pixel sums what it gets from every place of a block. A table names that block."""
    x, image, block = node.inputs[0], node.setting(1), node.setting(2)
    (batch, _, blocks), size, rank = shape_of(x), math.prod(block), len(image)
    strides, gaps, pads = (np.reshape(v, (-1, 1, 1)) for v in _geometry(node, rank))
    places = np.indices(block).reshape(rank, -1, 1)
    starts = np.indices(image).reshape(rank, 1, -1) + pads[:rank] - places * gaps
    reach = np.reshape(image, (-1, 1, 1)) + pads[:rank] + pads[rank:] - places[:, -1:] * gaps
    counts = (reach - 1) // strides + 1
    is_met = ((starts >= 0) & (starts % strides == 0) & (starts // strides < counts)).all(0)
    which = np.ravel_multi_index(tuple(starts // strides), tuple(counts.ravel()), mode="clip")
    table = constant(np.arange(size)[:, None] * blocks + which, "int64")
    terms = op.take(node.reshape(x, [batch, -1, size * blocks]), table, 2, mode="clip")
    sums = op.sum(op.where(constant(is_met, "bool"), terms, constant_like(x, 0)), 2)
    return node.reshape(sums, [batch, -1, *image])


@converts("DeformConv")
def _deform_conv(node: Node) -> relax.Expr:
    x, weights, offsets, bias, mask = node.padded_inputs(5)
    if x.ty.ndim != 4:
        raise ValueError("only its two-dimensional form is supported")
    (batch, channels, *image), (filters, _, *kernel) = shape_of(x), shape_of(weights)
    (strides, gaps, pads), size, grid = _geometry(node, 2), math.prod(kernel), shape_of(offsets)[2:]
    sharing, groups = (
        channels // node.attributes.get("offset_group", 1),
        node.attributes.get("group", 1),
    )

    def patches(pixels: te.Tensor, shifts: te.Tensor, *gains: te.Tensor) -> te.Tensor:
        def element(n: tirx.Var, c: tirx.Var, k: tirx.Var, *at: tirx.Var) -> tirx.Expr:
            number, zero, neighbours = c // sharing * size + k, tirx.const(0, pixels.dtype), []
            for axis, step in enumerate((k // kernel[1], k % kernel[1])):
                place = (at[axis] * strides[axis] + step * gaps[axis] - pads[axis]).astype(
                    pixels.dtype
                )
                place += shifts(n, 2 * number + axis, *at)
                below = tirx.floor(place)
                first, share = below.astype("int64"), place - below
                neighbours.append([(first, 1 - share), (first + 1, share)])
            total = zero
            for (row, upright), (column, across) in itertools.product(*neighbours):
                is_inside = tirx.all(row >= 0, row < image[0], column >= 0, column < image[1])
                total += tirx.if_then_else(
                    is_inside, pixels[n, c, row, column] * upright * across, zero
                )
            return total * gains[0](n, number, *at) if gains else total

        return te.compute((batch, channels, size, *grid), lambda *i: element(*i), name="patches")

    columns = node.builder.emit_te(patches, x, offsets, *([] if mask is None else [mask]))
    columns = node.reshape(columns, [batch, groups, -1, math.prod(grid)])
    result = op.matmul(node.reshape(weights, [groups, filters // groups, -1]), columns)
    result = node.reshape(result, [batch, filters, *grid])
    return result if bias is None else op.add(result, node.reshape(bias, along(1, 4)))


@converts("AffineGrid")
def _affine_grid(node: Node) -> relax.Expr:
    """The places are constants, so that the middle one is exactly 0. A lone one is at the end."""
    theta, (batch, _, *image) = node.inputs[0], node.extents(1)
    is_aligned = node.attributes.get("align_corners", 0)
    lines = [
        np.linspace(1, -1, n)[::-1] * (1 if is_aligned else (n - 1) / n) for n in map(int, image)
    ]
    grids = np.meshgrid(*lines, indexing="ij")
    places = np.stack([*reversed(grids), np.ones(image)], -1).reshape(1, -1, len(image) + 1)
    moved = op.matmul(constant_like(theta, places), op.permute_dims(theta, [0, 2, 1]))
    return node.reshape(moved, [batch, *image, len(image)])


@converts("RoiAlign")
def _roi_align(node: Node) -> relax.Expr:
    """TVM shifts the boxes by half a pixel before it scales them, and not after."""
    x, boxes, images = node.inputs
    scale = constant_like(boxes, node.attributes.get("spatial_scale", 1))
    scaled = node.emit(op.multiply(boxes, scale))
    return node.stock([x, scaled, images], node.attributes | {"spatial_scale": 1.0})


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> relax.Expr:
    """A corner between two pixels goes away from zero. TVM rounds a negative one up."""
    x, boxes = node.inputs
    scale = node.attributes.get("spatial_scale", 1)
    scaled = node.emit(op.multiply(boxes, constant_like(boxes, [1, scale, scale, scale, scale])))
    whole = node.emit(op.trunc(scaled))
    twice_the_rest = op.multiply(op.subtract(scaled, whole), constant_like(boxes, [0, 2, 2, 2, 2]))
    corners = node.emit(op.add(whole, op.trunc(twice_the_rest)))
    return node.stock([x, corners], node.attributes | {"spatial_scale": 1.0})


def _geometry(node: Node, rank: int) -> list[list[int]]:
    defaults = {"strides": [1] * rank, "dilations": [1] * rank, "pads": [0] * 2 * rank}
    return [list(node.attributes.get(name, default)) for name, default in defaults.items()]
