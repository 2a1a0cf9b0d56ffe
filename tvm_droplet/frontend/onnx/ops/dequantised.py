"""Products whose operands are dequantised: in integers, or with the weights kept small."""

import numpy as np
from onnx import TensorProto
from tvm import relax
from tvm.relax import op

from ..qdq import DEQUANTISED_PRODUCT
from .node import Node, along, constant, constant_of, converts, shape_of
from .quantised import centred

_OF_DEQUANTISING = "axis", "block_size", "output_dtype"  # no product has such attributes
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
        result = blocked_matmul(wide, unsigned, scales, zeros.astype("int16") + shift, size)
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
        shifts = np.arange(0, 8, bits, dtype="uint8")
        values = (array.reshape(columns, -1, 1) >> shifts) & (2**bits - 1)
        return values.reshape(columns, -1)[:, :count].T

    if given_zeros is None:
        zeros = np.full((blocks, columns), 2 ** (bits - 1))
    elif given_zeros.dtype == np.uint8:
        zeros = unpacked(given_zeros, blocks)
    else:
        zeros = given_zeros.reshape(columns, -1).T
    result = blocked_matmul(x, unpacked(steps, depth), scales.reshape(columns, -1).T, zeros, size)
    return result if bias is None else op.add(result, bias)


def blocked_matmul(
    x: relax.Expr, steps: np.ndarray, scales: np.ndarray, zeros: np.ndarray, size: int
) -> relax.Expr:
    """The weights are rows of unsigned bytes, with scales and zero points for blocks of rows."""
    if spare := -len(steps) % size:
        x = op.concat([x, constant(np.zeros([*shape_of(x)[:-1], spare]), str(x.ty.dtype))], -1)
        steps = np.pad(steps, [(0, spare), (0, 0)])
    blocks, columns = len(steps) // size, steps.shape[1]
    zeros, scales = (
        constant(np.broadcast_to(array, (blocks, columns))[:, None], "float32")
        for array in (zeros, scales)
    )
    widened = op.astype(constant(steps.reshape(blocks, size, columns), "uint8"), "float32")
    weights = op.multiply(op.subtract(widened, zeros), scales)
    return op.matmul(x, op.reshape(weights, list(steps.shape)))
