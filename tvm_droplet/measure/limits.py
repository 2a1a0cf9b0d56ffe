"""What this machine can do at best: its arithmetic, and its reading of memory."""

import ctypes
import functools
import math
import time
from collections.abc import Callable

import numpy as np
import tvm
from tvm import tirx

from ..cpu.cpu import Cpu, read_caches
from ..loops.code import Code, index
from ..loops.loop_nest import opaque_block
from ..runtime.threads import call_on_threads
from ..targets.target import host_target
from ..workdir.profile import Limits

_CHAINS, _STEPS = 12, 200_000  # enough sums to hide their latency, for about half a millisecond
_STREAMS = 4
_MOST_BYTES = 256 << 20  # which no cache holds
_SECS = 0.1


def limits_for(weight_bytes: float, threads: int) -> Limits:
    """Weights are read at the speed of the cache that holds all of them, if one does."""
    near = read_caches().usable_second * threads
    far = int(min(max(weight_bytes, near), _MOST_BYTES))
    return Limits(peak_flops(threads), _bandwidth(far, threads), _bandwidth(near, threads))


@functools.cache
def peak_flops(threads: int) -> float:
    def write(code: Code, data: tirx.Var, job: tirx.Expr, sums: tirx.Var) -> None:
        factor = code.let(data[job, 0, code.vector(0)])
        with code.loop(_STEPS):
            for chain in range(_CHAINS):
                at = chain, code.vector(0)
                code.store(sums, at, sums[at] * factor + factor)

    quickest = _timer(write, _CHAINS, _lanes(), threads)
    return 2 * _STEPS * _CHAINS * _lanes() * threads / quickest()


@functools.cache
def _bandwidth(size: int, threads: int) -> float:
    return size / bandwidth_reader(size, threads)()


def bandwidth_reader(size: int, threads: int) -> Callable[[], float]:
    """It gives the least seconds in which so many bytes can be read just now."""
    steps = size // (4 * _lanes() * _STREAMS * threads)
    repeats = max((4 << 20) // size, 1)

    def write(code: Code, data: tirx.Var, job: tirx.Expr, sums: tirx.Var) -> None:
        with code.loops((repeats, steps // 2)) as (_, step):
            for chain in range(2 * _STREAMS):
                value = data[job, chain // 2, code.vector((2 * step + chain % 2) * code.lanes)]
                code.store(sums, (chain, code.vector(0)), sums[chain, code.vector(0)] + value)

    quickest = _timer(write, _CHAINS, steps * _lanes(), threads)
    return lambda: quickest() / repeats


def _timer(write: Callable[..., None], rows: int, length: int, threads: int) -> Callable[[], float]:
    """For the quickest call of a kernel in which each thread has sums, and `rows` to read."""
    rows = rows if length == _lanes() else _STREAMS
    code, shape = Code(_lanes()), (threads, rows, length)
    data = tirx.decl_buffer(list(map(index, shape)), "float32", "data")
    result = tirx.decl_buffer(list(map(index, (threads, _CHAINS, code.lanes))), "float32", "result")
    with code.jobs(threads) as (job,):
        sums = code.scratch((_CHAINS, code.lanes))
        for chain in range(_CHAINS):
            code.store(sums, (chain, code.vector(0)), result[job, chain, code.vector(0)])
        write(code, data, job, sums)
        for chain in range(_CHAINS):
            code.store(result, (job, chain, code.vector(0)), sums[chain, code.vector(0)])
    func = tirx.PrimFunc([data, result], opaque_block("root", code.finish()))
    kernel = tirx.build(
        func.with_attr({"global_symbol": "main", "tirx.noalias": True}), host_target()
    )
    tensors = [tvm.runtime.empty(list(map(int, x.shape)), "float32") for x in func.params]
    for tensor in tensors:
        floats = (ctypes.c_float * math.prod(tensor.shape)).from_address(tensor.data_ptr())
        np.ctypeslib.as_array(floats).fill(0.5)

    def quickest() -> float:
        readings, end = list[float](), time.perf_counter() + _SECS
        while time.perf_counter() < end or len(readings) < 4:
            start = time.perf_counter()
            kernel(*tensors)
            readings.append(time.perf_counter() - start)
        return min(readings)

    return functools.partial(call_on_threads, threads, quickest)


@functools.cache
def _lanes() -> int:
    cpu = Cpu.of(host_target())
    assert cpu is not None
    return cpu.lanes()
