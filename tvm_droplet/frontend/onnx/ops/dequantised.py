"""Products whose operands are dequantised: in integers, or with the weights kept small."""

import numpy as np
from onnx import TensorProto
from tvm import relax, te
from tvm.relax import op

from ....graph.marks import LOOKS_UP_COLUMNS, TAKES_BYTES
from ..qdq import DEQUANTISED_PRODUCT, IS_UNPACKED
from ..rounding_products import IN_BYTES
from .indexing import from_start, gather
from .node import Node, along, constant, constant_of, converts, shape_of
from .quantised import centred

_OF_DEQUANTISING = "axis", "block_size", "output_dtype"  # no product has such attributes
_GATHER_AXES = "gather_axis", "quantize_axis"  # by default 0 and 1
_BYTES = "int8", "uint8"
_WORD = 8  # the most weights that are unpacked from one word


@converts(DEQUANTISED_PRODUCT)
def _dequantised_product(node: Node) -> relax.Expr:
    """See `qdq`. Its inputs are the three of each operand, and then the bias."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias = node.padded_inputs(7)
    given = {k: v for k, v in node.attributes.items() if k != "tvm_custom"}
    name, rank = given.pop("product").decode(), w.ty.ndim
    own = {key: given.pop(key) for key in _OF_DEQUANTISING if key in given}
    axis, block = own.get("axis", 1) % rank, own.get("block_size", 0)
    is_convolution = name in ("Conv", "ConvTranspose")
    columns = 0 if name == "Conv" or given.get("transB") else 1
    is_by_column = not block and (set(shape_of(w_scale)) <= {1} or axis == columns)
    is_plain = str(w_scale.ty.dtype) == "float32" and (is_convolution or rank == 2)
    if name == "ConvTranspose":  # its groups share their scales, and integers take two axes
        is_plain = is_plain and given.get("group", 1) == 1 and rank == 4
    if is_plain and is_by_column and x_scale is not None and str(x.ty.dtype) in _BYTES:
        spread = constant(along(1, rank) if is_convolution else [-1], "int64")
        if name == "Conv":
            sums = node.apply("ConvInteger", x, w, x_zero, w_zero, **given)
        elif is_convolution:
            w_zero = w_zero if w_zero is None else node.apply("Reshape", w_zero, spread)
            sides = (node.builder.normalize(centred(*pair)) for pair in ((x, x_zero), (w, w_zero)))
            sums = node.apply(name, *sides, **given)
        else:
            w = node.apply("Transpose", w) if columns == 0 else w
            sums = node.apply("MatMulInteger", x, w, x_zero, w_zero)
        scale = node.apply("Reshape", node.apply("Mul", x_scale, w_scale), spread)
        result = op.multiply(op.astype(sums, "float32"), scale)
        bias = node.apply("Reshape", bias, spread) if bias is not None and is_convolution else bias
        return result if bias is None else op.add(result, bias)
    x = x if x_scale is None else node.apply("DequantizeLinear", x, x_scale, x_zero)
    if rank == 2 and (is_by_column or (block and axis != columns)):
        steps, scales, zeros = (constant_of(a) for a in (w, w_scale, w_zero))
        arrays = [np.asarray(0 if a is None else a) for a in (steps, scales, zeros)]
        steps, scales, zeros = (a.T if columns == 0 else a for a in arrays)
        shift = -int(min(steps.min(), 0))  # so that four bits stay four
        unsigned, size = (steps.astype("int16") + shift).astype("uint8"), block or len(steps)
        size += 0 if block else -size % _WORD
        wide = node.apply("Cast", x, to=TensorProto.FLOAT) if scales.dtype != np.float32 else x
        weights = _weights(unsigned, scales, zeros.astype("int16") + shift, size)
        result = op.matmul(_padded(wide, size), weights)
        result = result if wide is x else op.astype(result, str(x.ty.dtype))
        return result if bias is None else op.add(result, bias)
    w = node.apply("DequantizeLinear", w, w_scale, w_zero, **own)
    w = w if w.ty.dtype == x.ty.dtype else node.apply("CastLike", w, x)
    operands = [x, w] if bias is None else [x, w, bias]
    return node.apply(name, *operands, **given)


@converts("MatMulNBits")
def _matmul_of_few_bits(node: Node) -> relax.Expr:
    x, packed, scales, zeros, groups, bias = node.padded_inputs(6)
    depth, columns, size = (node.attributes[key] for key in ("K", "N", "block_size"))
    bits, blocks = node.attributes.get("bits", 4), -(-depth // size)
    steps, scales, given_zeros = map(constant_of, (packed, scales, zeros))
    has_unknown_zeros = zeros is not None and given_zeros is None
    if groups is not None or steps is None or scales is None or has_unknown_zeros:
        raise ValueError("its weights must be constants, in their own order")

    def unpacked(array: np.ndarray, count: int) -> np.ndarray:
        return _unpacked(array.reshape(columns, -1), bits)[:, :count].T

    if given_zeros is None:
        zeros = np.full((blocks, columns), 2 ** (bits - 1))
    elif given_zeros.dtype == np.uint8:
        zeros = unpacked(given_zeros, blocks)
    else:
        zeros = given_zeros.reshape(columns, -1).T
    weights = _weights(unpacked(steps, depth), scales.reshape(columns, -1).T, zeros, size)
    if node.attributes.get("accuracy_level") == IN_BYTES:
        weights = node.builder.emit_te(
            lambda w: te.compute(w.shape, lambda *i: w(*i), name="marked"),
            node.emit(weights),
            primfunc_attrs={TAKES_BYTES: True},
        )
    result = op.matmul(_padded(x, size), weights)
    return result if bias is None else op.add(result, bias)


@converts("GatherBlockQuantized")
def _gather_of_few_bits(node: Node) -> relax.Expr:
    table, indices, *others = node.padded_inputs(4)
    steps, scales, zeros = map(constant_of, (table, *others))
    if steps is None or scales is None or (zeros is None and others[1] is not None):
        raise ValueError("its table must be a constant")
    settings, shift = node.attributes, 0
    size, bits = settings.get("block_size", 128), settings.get("bits", 4)
    looked_up, axis = (settings.get(key, n) % steps.ndim for n, key in enumerate(_GATHER_AXES))
    if not settings.get(IS_UNPACKED):
        steps, middle = _unpacked(steps, bits), np.full(scales.shape, 2 ** (bits - 1))
        zeros = middle if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    elif steps.dtype == np.int8:
        shift = 2 ** (bits - 1)
        steps = (steps + shift).astype("uint8")
    zeros = (np.zeros(scales.shape) if zeros is None else zeros).astype("float32") + shift
    if (steps.ndim, looked_up, axis) != (2, 0, 1):
        block_of = np.arange(steps.shape[axis]) // size
        floats = (steps - zeros.take(block_of, axis)) * scales.take(block_of, axis)
        return gather(node, constant(floats, scales.dtype.name), indices, looked_up)

    # As a matmul has them, for that may share the table.
    def rows(weights: te.Tensor, at: te.Tensor) -> te.Tensor:
        shape = [*at.shape, steps.shape[1]]
        return te.compute(shape, lambda *i: weights(i[-1], at(*i[:-1])), name="take")

    weights = node.emit(_weights(steps.T, scales.T, zeros.T, size))
    places = from_start(node, indices, np.array(len(steps)))
    result = node.builder.emit_te(rows, weights, places, primfunc_attrs={LOOKS_UP_COLUMNS: True})
    return result if scales.dtype == np.float32 else op.astype(result, scales.dtype.name)


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the lowest bits first."""
    values = np.empty((*packed.shape, 8 // bits), "uint8")
    for place in range(8 // bits):
        values[..., place] = (packed >> (bits * place)) & (2**bits - 1)
    return values.reshape(*packed.shape[:-1], -1)


def _padded(x: relax.Expr, size: int) -> relax.Expr:
    """To whole blocks."""
    if spare := -int(shape_of(x)[-1]) % size:
        return op.concat([x, op.zeros([*shape_of(x)[:-1], spare], str(x.ty.dtype))], -1)
    return x


def _weights(steps: np.ndarray, scales: np.ndarray, zeros: np.ndarray, size: int) -> relax.Expr:
    """From rows of unsigned bytes, with scales and zero points for blocks of rows."""
    if spare := -len(steps) % size:
        steps = np.pad(steps, [(0, spare), (0, 0)])
    blocks, columns = len(steps) // size, steps.shape[1]
    zeros, scales = (
        constant(np.broadcast_to(array, (blocks, columns))[:, None], "float32")
        for array in (zeros, scales)
    )
    widened = op.astype(constant(steps.reshape(blocks, size, columns), "uint8"), "float32")
    weights = op.multiply(op.subtract(widened, zeros), scales)
    return op.reshape(weights, list(steps.shape))
