"""A kernel as a library has it, and its machine code."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..errors import TuningError, cause, writing_to
from ..loops.tensor_layouts import with_layout, with_plain_shapes
from ..runtime.cores import usable_cores
from ..shapes.sizes import Size, Variable, vars_of
from ..targets.target import pass_context
from .finishing import ready_kernel

T = TypeVar("T")
R = TypeVar("R")
_KEPT = 1024  # kernels, whose code a later library of this process may need again


class Place(NamedTuple):
    """Where a tensor lies in a larger one, which may have its channels in blocks (NCHWc)."""

    whole: tuple[int, ...]
    start: tuple[int, ...]
    block: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *pixels, channels = self.whole
        return (batch, channels // self.block, *pixels, self.block) if self.block else self.whole

    def of(self, indices: Sequence[Any]) -> list[Any]:
        moved = [i + offset if offset else i for i, offset in zip(indices, self.start, strict=True)]
        batch, *pixels, channel = moved
        return (
            [batch, channel // self.block, *pixels, channel % self.block] if self.block else moved
        )


@dataclass(frozen=True)
class Kernel:
    name: str
    func: tirx.PrimFunc = field(compare=False)  # scheduled
    digest: int
    is_of_model: bool = True
    places: tuple[Place | None, ...] = ()  # of its parameters
    is_serial: bool = False
    own_variables: tuple[Variable, ...] = ()

    @staticmethod
    def of(name: str, func: tirx.PrimFunc, *, is_of_model: bool = True) -> "Kernel":
        variables = tuple(filter(None, (Variable.named(var.name) for var in vars_of(func))))
        digest = tvm_ffi.structural_hash(func, map_free_vars=bool(variables))
        return Kernel(name, func, digest, is_of_model, own_variables=variables)

    @property
    def variables(self) -> list[Variable]:
        """Its code takes their values, before its tensors."""
        sizes = [n for place in self.places if place for n in (*place.whole, *place.start)]
        placing = {x for size in sizes if isinstance(size, Size) for x in size.variables}
        return sorted(placing.union(self.own_variables))

    def symbol(self, target: Target) -> str:
        key = self.name, self.digest, self.is_of_model, self.places, self.is_serial, str(target)
        return "kernel_" + hashlib.sha256(repr((key, self.variables)).encode()).hexdigest()[:16]


def objects_of(kernels: Iterable[Kernel], target: Target) -> dict[str, bytes]:
    """Their object files, by symbol."""
    distinct, config = list(dict.fromkeys(kernels)), tvm.transform.PassContext.current().config
    text = str(target)  # here, for TVM stores it in the target without a lock

    def build(kernel: Kernel) -> bytes:
        with pass_context(target, **config):  # each thread has its own
            return _object_of(kernel, text)

    # TVM sets such options in LLVM for the whole process.
    objects = map(build, distinct) if target.attrs.get("cl-opt") else side_by_side(build, distinct)
    return dict(zip((kernel.symbol(target) for kernel in distinct), objects, strict=True))


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(usable_cores())
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.lru_cache(_KEPT)
def _object_of(kernel: Kernel, target_json: str) -> bytes:
    target = Target(target_json)
    symbol = kernel.symbol(target)
    try:
        func = ready_kernel(kernel.name, kernel.func, target, is_of_model=kernel.is_of_model)
        for position, place in enumerate(kernel.places):
            func = with_layout(func, position, place.shape, place.of) if place else func
        func = with_plain_shapes(func) if kernel.is_of_model else func
        func = _on_one_thread(func) if kernel.is_serial else func
        parameters = [*(variable.var for variable in kernel.variables), *func.params]
        func = tirx.PrimFunc(parameters, func.body, func.ret_type, func.attrs)
        built = tirx.build(tvm.IRModule({symbol: func.with_attr("global_symbol", symbol)}), target)
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        path.write_bytes(bytes(1 << 18))  # LLVM ends the process when one of its writes fails
        built.write_to_file(str(path), "o")
        return path.read_bytes()


def _on_one_thread(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def serial(loop: tirx.For) -> tirx.For:
        kind = tirx.ForKind.SERIAL if loop.kind == tirx.ForKind.PARALLEL else loop.kind
        return tirx.For(
            loop.loop_var, loop.min, loop.extent, kind, loop.body, None, loop.annotations
        )

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, serial)))
