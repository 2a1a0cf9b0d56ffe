"""Fourier transforms, as products with a matrix: n * n steps, but in a kernel that is tuned.

A long one is two rounds of short ones (Cooley and Tukey, 1965).
"""

import math

import numpy as np
from tvm import relax
from tvm.relax import op

from ....runtime.tensors import TensorSpec
from ...memory import require_memory
from .node import Node, constant, constant_like, converts, shape_of, sliced

_LONGEST_WHOLE, _SHORTEST_PART = 512, 8


@converts("DFT")
def _dft(node: Node) -> relax.Expr:
    x, rank = node.inputs[0], node.inputs[0].ty.ndim
    axis = node.setting(2, node.attributes.get("axis", 1 if node.opset < 20 else -2)) % rank
    is_inverse, is_half = (
        bool(node.attributes.get("inverse")),
        bool(node.attributes.get("onesided")),
    )
    given = shape_of(x)[axis]
    length = np.ravel(node.setting(1, 2 * (given - 1) if is_inverse and is_half else given))[0]
    order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
    result = _transformed(
        node, node.emit(op.permute_dims(x, order)), int(length), is_inverse, is_half
    )
    return op.permute_dims(result, np.argsort(order).tolist())


@converts("STFT")
def _stft(node: Node) -> relax.Expr:
    signal, _, window, _ = node.padded_inputs(4)
    length = int(np.ravel(node.setting(3))[0]) if window is None else int(shape_of(window)[0])
    starts = np.arange(0, int(shape_of(signal)[1]) - length + 1, np.ravel(node.setting(1))[0])
    signal = signal if signal.ty.ndim == 3 else op.expand_dims(signal, 2)
    frames = op.take(signal, constant(starts[:, None] + np.arange(length), "int64"), 1, mode="clip")
    frames = frames if window is None else op.multiply(frames, op.expand_dims(window, 1))
    return _transformed(node, node.emit(frames), length, False, node.attributes.get("onesided", 1))


def _transformed(
    node: Node, x: relax.Expr, length: int, is_inverse: bool, is_half: bool
) -> relax.Expr:
    """The last axis holds real parts, and perhaps imaginary ones. The one before is transformed."""
    *others, given, parts = shape_of(x)
    to_real, half = is_inverse and is_half, length // 2 + 1
    read = int(min(given, half if to_real else length))
    written = half if is_half and not to_real else length
    part = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length > _LONGEST_WHOLE and part >= _SHORTEST_PART and given == length and not to_real:
        return sliced(_in_two_rounds(node, x, part, is_inverse), len(others), 0, written)
    require_memory(
        [], [TensorSpec(f"the matrix of {node.operator}", (read, written, 4), "float64")]
    )
    waves = _waves(np.outer(np.arange(read), np.arange(written)), length, is_inverse)
    waves /= length if is_inverse else 1
    if to_real:  # a frequency stands for its mirror image too, unless it is its own
        waves *= np.where(2 * np.arange(read) % length == 0, 1, 2)[:, None]
    waves = np.stack([waves, 1j * waves][:parts], 1)
    matrix = np.stack([waves.real] if to_real else [waves.real, waves.imag], -1)
    rows = node.reshape(sliced(x, len(others), 0, read), [-1, read * parts])
    product = op.matmul(rows, constant_like(x, matrix.reshape(read * parts, -1)))
    return node.reshape(product, [*others, written, -1])


def _in_two_rounds(node: Node, x: relax.Expr, first: int, is_inverse: bool) -> relax.Expr:
    """The signal is a matrix of `first` rows. Its columns are transformed, and then its rows."""
    *others, length, parts = shape_of(x)
    second = int(length) // first
    columns = op.permute_dims(node.reshape(x, [-1, first, second, parts]), [0, 2, 1, 3])
    spectra = node.emit(_transformed(node, node.emit(columns), first, is_inverse, False))
    # The twist between the rounds, as one real matrix of 2 x 2 for each complex number.
    twists = _waves(np.outer(np.arange(second), np.arange(first)), int(length), is_inverse)
    terms = [
        op.multiply(
            sliced(spectra, 3, part, part + 1), constant_like(x, np.stack([z.real, z.imag], -1))
        )
        for part, z in enumerate((twists, 1j * twists))
    ]
    rows = node.emit(op.permute_dims(op.add(*terms), [0, 2, 1, 3]))
    product = _transformed(node, rows, second, is_inverse, False)
    return node.reshape(op.permute_dims(product, [0, 2, 1, 3]), [*others, length, 2])


def _waves(turns: np.ndarray, length: int, is_inverse: bool) -> np.ndarray:
    return np.exp((2j if is_inverse else -2j) * np.pi * (turns % length / length))
