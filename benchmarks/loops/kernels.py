"""Twenty kernels in float64, each as the loops that a textbook has. Five are held out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm.script import tirx as T

D = "float64"
Arrays = dict[str, np.ndarray]


@T.prim_func(s_tir=True)
def gemm(A: T.Buffer((300, 360), D), B: T.Buffer((360, 330), D), C: T.Buffer((300, 330), D)):
    for i in range(300):
        for j in range(330):
            C[i, j] = C[i, j] * T.float64(0.8)
        for k, j in T.grid(360, 330):
            C[i, j] = C[i, j] + T.float64(1.5) * A[i, k] * B[k, j]


@T.prim_func(s_tir=True)
def chain(
    A: T.Buffer((180, 210), D),
    B: T.Buffer((210, 190), D),
    C: T.Buffer((190, 220), D),
    E: T.Buffer((180, 220), D),
):
    first = T.alloc_buffer((180, 190), D)
    for i, j in T.grid(180, 190):
        first[i, j] = T.float64(0)
        for k in range(210):
            first[i, j] = first[i, j] + A[i, k] * B[k, j]
    for i, j in T.grid(180, 220):
        E[i, j] = T.float64(0)
        for k in range(190):
            E[i, j] = E[i, j] + first[i, k] * C[k, j]


@T.prim_func(s_tir=True)
def rank_k_update(A: T.Buffer((360, 300), D), C: T.Buffer((360, 360), D)):
    for i in range(360):
        for k in range(300):
            for j in range(i + 1):
                C[i, j] = C[i, j] + A[i, k] * A[j, k]


@T.prim_func(s_tir=True)
def triangular_product(A: T.Buffer((260, 260), D), B: T.Buffer((260, 300), D)):
    for i, j in T.grid(260, 300):
        for k in range(i + 1, 260):
            B[i, j] = B[i, j] + A[k, i] * B[k, j]


@T.prim_func(s_tir=True)
def change_of_basis(A: T.Buffer((50, 40, 60), D), M: T.Buffer((60, 60), D)):
    row = T.alloc_buffer((60,), D)
    for r, q in T.grid(50, 40):
        for p in range(60):
            row[p] = T.float64(0)
            for s in range(60):
                row[p] = row[p] + A[r, q, s] * M[s, p]
        for p in range(60):
            A[r, q, p] = row[p]


@T.prim_func(s_tir=True)
def covariance(X: T.Buffer((400, 250), D), S: T.Buffer((250, 250), D)):
    mean = T.alloc_buffer((250,), D)
    for j in range(250):
        mean[j] = T.float64(0)
        for i in range(400):
            mean[j] = mean[j] + X[i, j] * T.float64(1 / 400)
    for i, j in T.grid(400, 250):
        X[i, j] = X[i, j] - mean[j]
    for i in range(250):
        for j in range(i, 250):
            S[i, j] = T.float64(0)
            for k in range(400):
                S[i, j] = S[i, j] + X[k, i] * X[k, j]
            S[i, j] = S[i, j] * T.float64(1 / 399)
            S[j, i] = S[i, j]


@T.prim_func(s_tir=True)
def normal_product(A: T.Buffer((900, 1100), D), x: T.Buffer((1100,), D), y: T.Buffer((1100,), D)):
    image = T.alloc_buffer((900,), D)
    for j in range(1100):
        y[j] = T.float64(0)
    for i in range(900):
        image[i] = T.float64(0)
        for j in range(1100):
            image[i] = image[i] + A[i, j] * x[j]
        for j in range(1100):
            y[j] = y[j] + A[i, j] * image[i]


@T.prim_func(s_tir=True)
def both_ways(
    A: T.Buffer((1100, 900), D),
    p: T.Buffer((900,), D),
    r: T.Buffer((1100,), D),
    s: T.Buffer((900,), D),
    q: T.Buffer((1100,), D),
):
    for j in range(900):
        s[j] = T.float64(0)
    for i in range(1100):
        q[i] = T.float64(0)
        for j in range(900):
            s[j] = s[j] + r[i] * A[i, j]
            q[i] = q[i] + A[i, j] * p[j]


@T.prim_func(s_tir=True)
def two_updates(
    A: T.Buffer((1000, 1000), D),
    u: T.Buffer((1000,), D),
    v: T.Buffer((1000,), D),
    x: T.Buffer((1000,), D),
    y: T.Buffer((1000,), D),
):
    for i, j in T.grid(1000, 1000):
        x[i] = x[i] + A[i, j] * u[j]
    for i, j in T.grid(1000, 1000):
        y[i] = y[i] + A[j, i] * v[j]


@T.prim_func(s_tir=True)
def substitution(L: T.Buffer((1500, 1500), D), b: T.Buffer((1500,), D), x: T.Buffer((1500,), D)):
    for i in range(1500):
        x[i] = b[i]
        for j in range(i):
            x[i] = x[i] - L[i, j] * x[j]
        x[i] = x[i] / L[i, i]


@T.prim_func(s_tir=True)
def lu(A: T.Buffer((300, 300), D)):
    for i in range(300):
        for j in range(i):
            for k in range(j):
                A[i, j] = A[i, j] - A[i, k] * A[k, j]
            A[i, j] = A[i, j] / A[j, j]
        for j in range(i, 300):
            for k in range(i):
                A[i, j] = A[i, j] - A[i, k] * A[k, j]


@T.prim_func(s_tir=True)
def jacobi(A: T.Buffer((250, 250), D), B: T.Buffer((250, 250), D)):
    for _ in range(20):
        for i in range(1, 249):
            for j in range(1, 249):
                B[i, j] = (A[i, j] + A[i, j - 1] + A[i, j + 1] + A[i - 1, j] + A[i + 1, j]) * 0.2
        for i in range(1, 249):
            for j in range(1, 249):
                A[i, j] = (B[i, j] + B[i, j - 1] + B[i, j + 1] + B[i - 1, j] + B[i + 1, j]) * 0.2


@T.prim_func(s_tir=True)
def row_sweeps(X: T.Buffer((400, 500), D), P: T.Buffer((400, 500), D), Q: T.Buffer((400, 500), D)):
    for i in range(400):
        for j in range(1, 500):
            P[i, j] = T.float64(1) / (T.float64(4) - P[i, j - 1] * P[i, j - 1] * T.float64(0.1))
            Q[i, j] = (X[i, j] + Q[i, j - 1]) * P[i, j]


@T.prim_func(s_tir=True)
def shortest_paths(W: T.Buffer((250, 250), D)):
    for k, i, j in T.grid(250, 250, 250):
        W[i, j] = T.min(W[i, j], W[i, k] + W[k, j])


@T.prim_func(s_tir=True)
def gravity(P: T.Buffer((3, 1000), D), mass: T.Buffer((1000,), D), F: T.Buffer((3, 1000), D)):
    for i, j in T.grid(1000, 1000):
        dx = P[0, j] - P[0, i]
        dy = P[1, j] - P[1, i]
        dz = P[2, j] - P[2, i]
        inverse = T.rsqrt(dx * dx + dy * dy + dz * dz + T.float64(0.01))
        pull = mass[j] * inverse * inverse * inverse
        F[0, i] = F[0, i] + dx * pull
        F[1, i] = F[1, i] + dy * pull
        F[2, i] = F[2, i] + dz * pull


@T.prim_func(s_tir=True)
def rank_2k_update(
    A: T.Buffer((280, 240), D), B: T.Buffer((280, 240), D), C: T.Buffer((280, 280), D)
):
    for i in range(280):
        for k in range(240):
            for j in range(i + 1):
                C[i, j] = C[i, j] + A[j, k] * B[i, k] + B[j, k] * A[i, k]


@T.prim_func(s_tir=True)
def update_and_solve(
    A: T.Buffer((800, 800), D),
    u: T.Buffer((2, 800), D),
    v: T.Buffer((2, 800), D),
    x: T.Buffer((800,), D),
    w: T.Buffer((800,), D),
):
    for i, j in T.grid(800, 800):
        A[i, j] = A[i, j] + u[0, i] * v[0, j] + u[1, i] * v[1, j]
    for i, j in T.grid(800, 800):
        x[i] = x[i] + A[j, i] * u[0, j]
    for i, j in T.grid(800, 800):
        w[i] = w[i] + A[i, j] * x[j]


@T.prim_func(s_tir=True)
def cholesky(A: T.Buffer((400, 400), D)):
    for i in range(400):
        for j in range(i):
            for k in range(j):
                A[i, j] = A[i, j] - A[i, k] * A[j, k]
            A[i, j] = A[i, j] / A[j, j]
        for k in range(i):
            A[i, i] = A[i, i] - A[i, k] * A[i, k]
        A[i, i] = T.sqrt(A[i, i])


@T.prim_func(s_tir=True)
def waves(X: T.Buffer((200, 240), D), Y: T.Buffer((200, 240), D), H: T.Buffer((200, 240), D)):
    for _ in range(20):
        for i in range(1, 200):
            for j in range(240):
                Y[i, j] = Y[i, j] - T.float64(0.5) * (H[i, j] - H[i - 1, j])
        for i in range(200):
            for j in range(1, 240):
                X[i, j] = X[i, j] - T.float64(0.5) * (H[i, j] - H[i, j - 1])
        for i, j in T.grid(199, 239):
            H[i, j] = H[i, j] - T.float64(0.7) * (X[i, j + 1] - X[i, j] + Y[i + 1, j] - Y[i, j])


@T.prim_func(s_tir=True)
def damped_modes(time: T.Buffer((2000,), D), modes: T.Buffer((2, 200), D), y: T.Buffer((2000,), D)):
    for i in range(2000):
        y[i] = T.float64(0)
        for k in range(200):
            y[i] = y[i] + T.exp(-T.abs(modes[0, k] * time[i])) * T.cos(modes[1, k] * time[i])


class Case(NamedTuple):
    func: object
    #: The one expression that does the same, if there is one.
    in_numpy: Callable[..., object] | None = None
    #: Makes random arrays valid for it.
    prepare: Callable[[Arrays], Arrays] = lambda arrays: arrays


def _definite(arrays: Arrays) -> Arrays:
    """The matrix becomes symmetric, with a diagonal that dominates."""
    name, matrix = next(iter(arrays.items()))
    return arrays | {name: matrix + matrix.T + 4 * len(matrix) * np.eye(len(matrix))}


DEVELOPMENT = {
    "gemm": Case(gemm, lambda A, B, C: 0.8 * C + 1.5 * (A @ B)),
    "chain": Case(chain, lambda A, B, C, _: A @ B @ C),
    "rank_k_update": Case(rank_k_update, lambda A, C: C + np.tril(A @ A.T)),
    "triangular_product": Case(triangular_product, lambda A, B: B + np.tril(A, -1).T @ B),
    "change_of_basis": Case(change_of_basis, lambda A, M: A.reshape(-1, 60) @ M),
    "covariance": Case(covariance, lambda X, _: np.cov(X, rowvar=False)),
    "normal_product": Case(normal_product, lambda A, x, _: (A @ x) @ A),
    "both_ways": Case(both_ways, lambda A, p, r, *_: (r @ A, A @ p)),
    "two_updates": Case(two_updates, lambda A, u, v, x, y: (x + A @ u, y + v @ A)),
    "substitution": Case(substitution, prepare=_definite),
    "lu": Case(lu, prepare=_definite),
    "jacobi": Case(jacobi),
    "row_sweeps": Case(row_sweeps),
    "shortest_paths": Case(shortest_paths, prepare=lambda arrays: {"W": abs(arrays["W"])}),
    "gravity": Case(gravity),
}
# Our side never runs on these while the search is being changed.
HELD_OUT = {
    "rank_2k_update": Case(rank_2k_update, lambda A, B, C: C + np.tril(B @ A.T + A @ B.T)),
    "update_and_solve": Case(update_and_solve),
    "cholesky": Case(cholesky, lambda A: np.linalg.cholesky(A), _definite),
    "waves": Case(waves),
    "damped_modes": Case(
        damped_modes,
        lambda t, m, _: (np.exp(-abs(m[0] * t[:, None])) * np.cos(m[1] * t[:, None])).sum(1),
    ),
}
CASES = DEVELOPMENT | HELD_OUT


def inputs_of(case: Case) -> Arrays:
    rng = np.random.default_rng(0)
    return case.prepare(
        {str(x.name): rng.normal(size=list(map(int, x.shape))) for x in case.func.params}
    )
