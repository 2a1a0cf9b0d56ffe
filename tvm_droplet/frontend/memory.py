"""Refuse a model that does not fit in memory, before any is taken."""

import math
from collections.abc import Iterable

from ..errors import InputError
from ..runtime.tensors import TensorSpec, format_shape
from ..targets.host import available_memory
from ..verify.inputs import numpy_dtype

# Of an input or output: two references, the two runtimes' own, and one in the making.
_COPIES = 5
_SURELY_FREE = 1 << 26  # asking reads a dozen files
_INNER_COPIES = 2  # a kernel's argument and its result


def require_memory(interface: Iterable[TensorSpec], inner: Iterable[TensorSpec] = ()) -> None:
    """`interface` are a model's inputs and outputs, and `inner` its other tensors."""
    interface = list(interface)
    largest_inner = sorted(inner, key=_bytes)[-1:]
    needed = _COPIES * sum(map(_bytes, interface)) + _INNER_COPIES * sum(map(_bytes, largest_inner))
    if needed > _SURELY_FREE and needed > (free := available_memory()):
        largest = max(interface + largest_inner, key=_bytes)
        raise InputError(
            f"the model needs {needed / 2**30:.1f} GiB to be checked ({largest.name} "
            f"{format_shape(largest.shape)}: {_bytes(largest) / 2**30:.1f} GiB), "
            f"and {free / 2**30:.1f} GiB are free"
        )


def _bytes(spec: TensorSpec) -> int:
    return math.prod(spec.fixed_shape) * numpy_dtype(spec.dtype).itemsize
