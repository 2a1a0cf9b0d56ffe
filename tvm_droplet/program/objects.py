"""The machine code of kernels. Each is compiled once, and kept in memory and on disk."""

import functools
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import tvm
from tvm import tirx
from tvm.target import Target

from ..errors import TuningError, cause, writing_to
from ..layers.catalogue import is_layer, is_rounded
from ..loops.loop_nest import nodes_of
from ..loops.tensor_layouts import with_layout, with_plain_shapes
from ..runtime.cores import usable_cores
from ..targets.target import pass_context
from .finishing import ready_kernel
from .kernels import Kernel
from .object_cache import cached, pass_config
from .pipeline import pipeline_for

T = TypeVar("T")
R = TypeVar("R")
_KEPT = 1024  # kernels, whose code a later library of this process may need again
_OBJECT_BYTES = 1 << 18  # more than a kernel's file has


def objects_of(kernels: Iterable[Kernel], target: Target) -> dict[str, bytes]:
    """Their object files by symbol, as compiled under the current pass context."""
    distinct, config = list(dict.fromkeys(kernels)), tvm.transform.PassContext.current().config
    target_json = str(target)  # here, for TVM stores it in the target without a lock
    config_json = pass_config()

    def build(kernel: Kernel) -> bytes:
        with pass_context(target, **config):  # each thread has its own
            if config_json is None:
                return _compiled(kernel, Target(target_json))
            return _kept_object(kernel, target_json, config_json)

    if target.attrs.get("cl-opt"):  # TVM sets such options in LLVM for the whole process
        objects = list(map(build, distinct))
    else:
        objects = side_by_side(build, distinct)
    return dict(zip((kernel.symbol(target) for kernel in distinct), objects, strict=True))


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`, with a thread for each core."""
    pool = ThreadPoolExecutor(usable_cores())
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.lru_cache(_KEPT)
def _kept_object(kernel: Kernel, target_json: str, config_json: str) -> bytes:
    # The kernel's own digest has 64 bits, which are too few for all that a user ever compiles.
    recipe = kernel.identity, tvm.ir.save_json(kernel.func), target_json, config_json
    return cached(recipe, lambda: _compiled(kernel, Target(target_json)))


def _compiled(kernel: Kernel, target: Target) -> bytes:
    symbol = kernel.symbol(target)
    try:
        func = ready_kernel(kernel.name, kernel.func, target, is_of_model=kernel.is_of_model)
        for position, place in enumerate(kernel.places):
            func = with_layout(func, position, place.whole, place.of) if place else func
        func = with_plain_shapes(func) if kernel.is_of_model else func
        parameters = [*(variable.var for variable in kernel.variables), *func.params]
        func = tirx.PrimFunc(parameters, func.body, func.ret_type, func.attrs)
        mod = tvm.IRModule({symbol: func.with_attr("global_symbol", symbol)})
        with pass_context(target, **_savings(kernel, func)):
            built = tirx.build(mod, target, pipeline_for(target))
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        path.write_bytes(bytes(_OBJECT_BYTES))  # LLVM ends the process if one of its writes fails
        built.write_to_file(str(path), "o")
        return path.read_bytes()


def _savings(kernel: Kernel, finished: tirx.PrimFunc) -> dict[str, object]:
    """Settings that leave out work of TVM's which a model's kernel does not need."""
    return {
        # Its arguments come from the program that was written for it. A guard's assertion stays.
        "tirx.disable_assert": kernel.is_of_model and not nodes_of(finished.body, tirx.AssertStmt),
        # A layer names its shared values itself, and LLVM finds the rest.
        "tirx.disable_cse_tir": is_layer(kernel.func) and not kernel.variables,
        # This stops TVM from keeping a tile's sums in a larger scratch that is free by then, from
        # where LLVM could not lift them into registers.
        "tirx.merge_static_smem": is_rounded(kernel.func),
    }
