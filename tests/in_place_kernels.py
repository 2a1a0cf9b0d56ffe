"""Kernels whose result depends on what a tensor held before."""

from tvm.script import tirx as T

N = 16
SQUARE = N, N


@T.prim_func(s_tir=True)
def scaled_sum(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    for i, j, k in T.grid(N, N, N):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = C[vi, vj] * T.float32(3)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


@T.prim_func(s_tir=True)
def sum_without_a_start(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    for i, j, k in T.grid(N, N, N):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


@T.prim_func(s_tir=True)
def lower_triangle(A: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    for i, j, k in T.grid(N, N, N):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            T.where(j <= i)
            with T.init():
                C[vi, vj] = C[vi, vj] * T.float32(3)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * A[vj, vk]


@T.prim_func(s_tir=True)
def even_columns(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    for i, j, k in T.grid(N, N // 2, N):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, 2 * vj] = T.float32(0)
            C[vi, 2 * vj] = C[vi, 2 * vj] + A[vi, vk] * B[vk, vj]


@T.prim_func(s_tir=True)
def triangle_of_a_product(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    product = T.sblock_alloc_buffer(SQUARE)
    for i, j, k in T.grid(N, N, N):
        with T.sblock("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                product[vi, vj] = T.float32(0)
            product[vi, vj] = product[vi, vj] + A[vi, vk] * B[vk, vj]
    for i, j in T.grid(N, N):
        with T.sblock("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            T.where(j <= i)
            C[vi, vj] = product[vi, vj]


@T.prim_func(s_tir=True)
def running_total(A: T.Buffer((2, 4096), "float32"), total: T.Buffer((2,), "float32")):
    for i, k in T.grid(2, 4096):
        with T.sblock("total"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                total[vi] = total[vi] * T.float32(3)
            total[vi] = total[vi] + A[vi, vk]


@T.prim_func(s_tir=True)
def shortest_paths(D: T.Buffer(SQUARE)):
    for k, i, j in T.grid(N, N, N):
        with T.sblock("D"):
            vk, vi, vj = T.axis.remap("RSS", [k, i, j])
            D[vi, vj] = T.min(D[vi, vj], T.abs(D[vi, vk]) + T.abs(D[vk, vj]) - T.float32(1))


@T.prim_func(s_tir=True)
def two_products(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE), C: T.Buffer(SQUARE)):
    product = T.sblock_alloc_buffer(SQUARE)
    for i, j, k in T.grid(N, N, N):
        with T.sblock("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                product[vi, vj] = T.float32(0)
            product[vi, vj] = product[vi, vj] + A[vi, vk] * B[vk, vj]
    for i, j, k in T.grid(N, N, N):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = C[vi, vj] * T.float32(3)
            C[vi, vj] = C[vi, vj] + product[vi, vk] * B[vk, vj]


@T.prim_func(s_tir=True)
def interior(A: T.Buffer(SQUARE), B: T.Buffer(SQUARE)):
    doubled = T.sblock_alloc_buffer(SQUARE)
    for i, j in T.grid(N, N):
        with T.sblock("doubled"):
            vi, vj = T.axis.remap("SS", [i, j])
            doubled[vi, vj] = A[vi, vj] * T.float32(2)
    for i, j in T.grid(N - 2, N - 2):
        with T.sblock("B"):
            vi = T.axis.spatial(N, i + 1)
            vj = T.axis.spatial(N, j + 1)
            B[vi, vj] = doubled[vi, vj]
