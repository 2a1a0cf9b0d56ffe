"""One kernel for a range of sizes, made of instances that were tuned at fixed ones.

Where the steps of the range are independent, as a matmul's rows are, a call is cut into chunks of
the tuned sizes, the largest first. Otherwise an instance serves its own sizes, and the default
schedule all others.
"""

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import tirx
from tvm.target import Target

from ..frontend.kernel import RangedKernel
from ..loops.default import for_any_size
from ..loops.loop_nest import opaque_block
from ..loops.separable import is_separable_along
from ..loops.tensor_layouts import reads_by_element, with_tensor
from ..program.finishing import finished
from ..runtime.dimensions import Dimension, Sizes
from ..shapes.ranges import tuned_sizes

_MOST_CHUNKS = 5  # each size is a task to tune
_LEAST_RATIO = 4  # between one chunk's size and the next, as nearer sizes want the same schedule


def instance_sizes(kernel: RangedKernel) -> list[Sizes]:
    """Those at which it is tuned."""
    if not is_separable(kernel):
        return tuned_sizes(kernel.dimensions)
    (x,) = kernel.dimensions
    return [{x.name: size} for size in dict.fromkeys([*x.typical, *_chunk_sizes(x)])]


def is_separable(kernel: RangedKernel) -> bool:
    """Whether it has one range, each of whose steps reads and writes only its own slices."""
    dimensions = kernel.dimensions
    return len(dimensions) == 1 and is_separable_along(kernel.func, kernel.var_of(dimensions[0]))


def assembled(
    kernel: RangedKernel, scheduled: Callable[[tirx.PrimFunc], tirx.PrimFunc], target: Target
) -> tirx.PrimFunc:
    """`scheduled` gives an instance its best schedule."""
    func, dimensions = kernel.func, kernel.dimensions

    def body(sizes: Sizes, start: tirx.Expr | None = None) -> tirx.Stmt:
        own = scheduled(kernel.at(sizes))
        if not reads_by_element(own):  # an intrinsic takes its tensors' addresses
            own = for_any_size(kernel.at(sizes), target)
        # Now, since some of these steps need fixed sizes.
        own = tvm.s_tir.renew_defs(finished(tvm.IRModule({"main": own}), target)["main"])
        for position, tensor in enumerate(func.params):
            own = with_tensor(own, position, tensor, _shifting(tensor, start))
        return own.body

    if is_separable(kernel):
        (x,), steps = dimensions, []
        size, done = kernel.var_of(x), 0
        for chunk in _chunk_sizes(x):
            number, count = tvm.ir.Var("chunk", size.ty), (size - done) // chunk
            inner = body({x.name: chunk}, done + number * chunk)
            steps.append(tirx.For(number, size - size, count, tirx.ForKind.SERIAL, inner))
            done = size // chunk * chunk
        whole = steps[0] if len(steps) == 1 else tirx.SeqStmt(steps)
        exact: list[Sizes] = [{x.name: n} for n in x.typical if n not in _chunk_sizes(x)]
    else:
        whole, exact = for_any_size(func, target).body, tuned_sizes(dimensions)
    for sizes in exact:
        is_met = tirx.all(*(kernel.var_of(x).equal(sizes[x.name]) for x in dimensions))
        whole = tirx.IfThenElse(is_met, body(sizes), whole)
    return func.with_body(opaque_block("sizes", whole)).with_attr("tirx.is_scheduled", True)


def _chunk_sizes(dimension: Dimension) -> list[int]:
    """Each divides the one before, and the last is the range's step."""
    top = max(int(math.log2(dimension.most / dimension.step)) - 1, 0)
    stride = max(int(math.log2(_LEAST_RATIO)), math.ceil(top / (_MOST_CHUNKS - 1)))
    return [dimension.step << power for power in [*range(top, 0, -stride), 0]]


def _shifting(
    tensor: tirx.Var, start: tirx.Expr | None
) -> Callable[[Sequence[tirx.Expr]], list[tirx.Expr]]:
    def place(indices: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        pairs = zip(indices, tensor.shape, strict=True)
        return [
            i.astype(str(n.ty)) + (start if start is not None and isinstance(n, tvm.ir.Var) else 0)
            for i, n in pairs
        ]

    return place
