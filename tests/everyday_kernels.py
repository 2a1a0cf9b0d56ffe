"""Small kernels as people write them, each with what NumPy makes of the same inputs."""

import numpy as np
import tvm
from tvm import te, topi
from tvm.script import tirx as T

N = 43
F64 = "float64"
SQUARE, ROW = (N, N), (N,)


@T.prim_func(s_tir=True)
def scaled_update(alpha: T.float64, x: T.Buffer(ROW, F64), y: T.Buffer(ROW, F64)):
    for i in range(N):
        with T.sblock("y"):
            at = T.axis.spatial(N, i)
            y[at] = y[at] + alpha * x[at]


@T.prim_func(s_tir=True)
def lower_update(A: T.Buffer(SQUARE, F64), C: T.Buffer(SQUARE, F64)):
    for i, j, k in T.grid(N, N, N):
        with T.sblock("C"):
            row, column, step = T.axis.remap("SSR", [i, j, k])
            T.where(j <= i)
            with T.init():
                C[row, column] = C[row, column] * T.float64(3)
            C[row, column] = C[row, column] + A[row, step] * A[column, step]


@T.prim_func(s_tir=True)
def running_sums(X: T.Buffer(SQUARE, F64), Y: T.Buffer(SQUARE, F64)):
    for i, j in T.grid(N, N):
        with T.sblock("Y"):
            row, at = T.axis.remap("SS", [i, j])
            Y[row, at] = T.if_then_else(at > 0, Y[row, at - 1], T.float64(0)) + X[row, at]


@T.prim_func
def plain_product(A: T.Buffer(SQUARE, F64), B: T.Buffer(SQUARE, F64), C: T.Buffer(SQUARE, F64)):
    for i, j in T.grid(N, N):
        total = T.float64(0)
        for k in range(N):
            total = total + A[i, k] * B[k, j]
        C[i, j] = total


@T.prim_func(s_tir=True)
def smoothing(x: T.Buffer(ROW, F64), y: T.Buffer(ROW, F64)):
    for _ in range(3):
        for i in range(1, N - 1):
            y[i] = x[i - 1] + x[i + 1]
        for i in range(1, N - 1):
            x[i] = y[i - 1] - y[i + 1]


def smoothed(x, y):
    x, y = x.copy(), y.copy()
    for _ in range(3):
        y[1:-1] = x[:-2] + x[2:]
        x[1:-1] = y[:-2] - y[2:]
    return x, y


@T.prim_func(s_tir=True)
def sparse_rows(
    values: T.Buffer(ROW, F64), starts: T.Buffer((9,), "int32"), sums: T.Buffer((8,), F64)
):
    for i in range(8):
        sums[i] = T.float64(0)
        for k in range(starts[i], starts[i + 1]):
            sums[i] = sums[i] + values[k]


@T.prim_func(s_tir=True)
def sums_from_seven(A: T.Buffer(SQUARE, F64), y: T.Buffer(ROW, F64)):
    for i, k in T.grid(N, N):
        with T.sblock("y"):
            row, step = T.axis.remap("SR", [i, k])
            with T.init():
                y[row] = T.float64(7)
            y[row] = y[row] + A[row, step]


@T.prim_func(s_tir=True)
def halving(x: T.Buffer(ROW, F64)):
    for i in range(N):
        with T.sblock("halve"):
            at = T.axis.spatial(N, i)
            while x[at] > T.float64(1):
                x[at] = x[at] * T.float64(0.5)


@T.prim_func(s_tir=True)
def less_the_diagonal(A: T.Buffer(SQUARE, F64)):
    for i, j in T.grid(N, N):
        A[i, j] = A[i, j] - A[i, i] * T.float64(0.5)


def without_the_diagonal(A):
    """The diagonal is halved on the way, and the elements after it see that."""
    half = np.ones_like(A) * np.diag(A)[:, None] / 2
    return A - np.tril(half) - np.triu(half, 1) / 2


def of_te(make, *shapes, dtype=F64):
    inputs = [
        te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "ABC", strict=False)
    ]
    outputs = make(*inputs)
    return te.create_prim_func(
        [*inputs, *(outputs if isinstance(outputs, list | tuple) else [outputs])]
    )


def two_products(A, B):
    first, second = topi.matmul(A, B), topi.matmul(B, A)
    return te.compute(SQUARE, lambda i, j: first[i, j] - second[i, j], name="C")


def late_sum(A):
    k = te.reduce_axis((3, N), "k")
    return te.compute(ROW, lambda i: te.sum(A[i, k], k), name="y")


def pulls(A, inverse=te.rsqrt):
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        lambda *types: tuple(tvm.tirx.const(0, x) for x in types),
    )
    j = te.reduce_axis((0, N), "j")

    def pull(i):
        gap = A[j] - A[i]
        weight = inverse(gap * gap + 1)
        return both((gap * weight * weight, weight * weight * weight), axis=j)

    return te.compute(ROW, pull, name="pull")


def pulled(x):
    gap = x - x[:, None]
    weight = (gap * gap + 1) ** -0.5
    return (gap * weight**2).sum(1), (weight**3).sum(1)


STARTS = np.array([0, 3, 3, 10, 11, 30, 30, 42, 43], "int32")
#: A kernel, and its outputs from the library's inputs.
KERNELS = {
    "a scalar, in place": (scaled_update, lambda alpha, x, y: y + alpha * x),
    "a triangle, in place": (lower_update, lambda A, C: np.tril(3 * C + A @ A.T) + np.triu(C, 1)),
    "a scan called spatial": (running_sums, lambda X: X.cumsum(1)),
    "TOPI's scan": (of_te(lambda A: topi.cumsum(A, 1), SQUARE), lambda A: A.cumsum(1)),
    "no blocks": (plain_product, np.matmul),
    "a time loop": (smoothing, smoothed),
    "a pivot": (less_the_diagonal, without_the_diagonal),
    "sparse rows": (sparse_rows, lambda x, at: np.diff(np.r_[0, x.cumsum()][at])),
    "a start that is not 0": (sums_from_seven, lambda A: 7 + A.sum(1)),
    "several sums": (of_te(two_products, SQUARE, SQUARE), lambda A, B: A @ B - B @ A),
    "a bound that is not 0": (of_te(late_sum, SQUARE), lambda A: A[:, 3:].sum(1)),
    "a tuple": (of_te(pulls, ROW), pulled),
}
