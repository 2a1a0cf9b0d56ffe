"""What `tune()` does to a scheduled kernel beyond stock TVM, in its trials and in its libraries.

Without these steps a record gives the same results on finite values, but may run slower.
"""

import tvm
from tvm import tirx
from tvm.target import Target

from ..layers.settings import written_out
from ..loops.exact_floats import all_with_exact_floats, with_exact_floats
from ..loops.from_zero import all_from_zero
from ..loops.loop_nest import fits_32_bits, has_wide_loops, nodes_of
from ..loops.nests.notes import with_planned_loops
from ..loops.plans.loops import PARTITION
from ..loops.vector_math import with_vector_math
from ..targets.identifiers import with_plain_names
from ..targets.target import features
from ..verify.empty_sums import with_empty_sums
from ..verify.guards import guarded
from ..verify.nan import keeping_nan


def ready_kernel(
    name: str, func: tirx.PrimFunc, target: Target, *, is_of_model: bool
) -> tirx.PrimFunc:
    """With all that follows scheduling, and is no part of a record."""
    on_cpu = target.kind.name == "llvm"
    func = _with_own_loops(func, target) if on_cpu else func
    mod = tvm.IRModule({name: func})
    mod = with_empty_sums(mod) if is_of_model else mod
    mod = guarded(mod) if on_cpu else mod  # a GPU's guards add functions to the whole module
    mod = with_plain_names(finished(mod, target), target)
    return (keeping_nan(mod) if is_of_model else mod)[name]


def finished(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    if target.kind.name != "llvm":
        return all_with_exact_floats(all_from_zero(mod))
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            func = _partitionable(_with_own_loops(func, target))
            mod[name] = with_vector_math(with_exact_floats(func))
    return all_from_zero(mod)


def _with_own_loops(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    return with_planned_loops(written_out(func, features(target)))


def _partitionable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM narrows 64-bit loops just before it partitions them, and forgets which were marked."""
    is_marked = any(PARTITION in loop.annotations for loop in nodes_of(func.body, tirx.For))
    if is_marked and has_wide_loops(func) and fits_32_bits(func):
        return tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule({"main": func}))["main"]
    return func
