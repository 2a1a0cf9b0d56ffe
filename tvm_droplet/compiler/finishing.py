"""What `tune()` does to a scheduled kernel beyond stock TVM, in its trials and in its libraries.

Without these steps a record gives the same results on finite values, but may run slower.
"""

import tvm
from tvm import tirx
from tvm.target import Target

from ..schedules.dots import features_of
from ..schedules.exact_floats import all_with_exact_floats, with_exact_floats
from ..schedules.loop_nest import fits_32_bits, has_wide_loops, nodes_of
from ..schedules.plans.loops import PARTITION
from ..schedules.templates.catalogue import written_out
from ..schedules.vector_math import with_vector_math


def finished(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    if target.kind.name != "llvm":
        return all_with_exact_floats(mod)
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            func = _partitionable(written_out(func, features_of(target)))
            mod[name] = with_vector_math(with_exact_floats(func))
    return mod


def _partitionable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM narrows 64-bit loops just before it partitions them, and forgets which were marked."""
    is_marked = any(PARTITION in loop.annotations for loop in nodes_of(func.body, tirx.For))
    if is_marked and has_wide_loops(func) and fits_32_bits(func):
        return tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule({"main": func}))["main"]
    return func
