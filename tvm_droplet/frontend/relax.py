"""A Relax module as a model. Its plain, unfused build is the reference."""

import contextlib
from functools import partial

import tvm
from tvm import relax
from tvm.target import Target

from ..errors import InputError, cause
from ..runtime.metadata import Signature
from ..runtime.on_tvm import model_of
from ..runtime.tensors import Arrays, TensorSpec
from ..targets.target import reference_target, threads_of
from ..verify.agreement import Tolerance
from ..verify.guards import guarded
from ..verify.inputs import check_given
from ..verify.nan import keeping_nan
from ..verify.probes import ZEROS_AND_TIES
from ..verify.reference import compute_reference, probe_references
from .memory import require_memory
from .model import Model
from .origins import bindings_of, graphs_of, with_origins


def read_relax(mod: tvm.IRModule, target: Target, given: Arrays, seed: int = 0) -> Model:
    functions = {name.name_hint: func for name, func in mod.functions_items()}
    if not isinstance(functions.get("main"), relax.Function):
        raise InputError("the module has no Relax function named main")
    specs, host = tuple(map(_input_spec, mod["main"].params)), reference_target(target)
    check_given(specs, given)
    require_memory(specs, _tensors_in(mod["main"]))
    try:
        with host:
            legal = relax.transform.LegalizeOps()(relax.transform.DecomposeOpsForInference()(mod))
        plain = relax.build(keeping_nan(guarded(legal)), target=host).mod
    except Exception as error:
        raise InputError(f"the Relax module does not compile: {cause(error)}") from error
    run = model_of(plain, Signature("main", "main", specs), tvm.cpu(), threads_of(host)).run
    reference = compute_reference(run, specs, given, (), Tolerance(), seed=seed)
    # Without a second opinion on rounding, only inputs that add none can be judged.
    probes = partial(probe_references, run, specs, probes=[ZEROS_AND_TIES], seed=seed)
    names = {b.var: b.var.name for _, func in graphs_of(mod) for b in bindings_of(func)}
    return Model("main", with_origins(mod, names), specs, run, reference, probes)


def _tensors_in(func: relax.Function) -> list[TensorSpec]:
    values = [binding.var for block in func.body.blocks for binding in block.bindings]
    specs = []
    for value in values:
        with contextlib.suppress(InputError):
            specs.append(_input_spec(value))
    return specs


def _input_spec(param: relax.Var) -> TensorSpec:
    kind = param.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        raise InputError(f"the parameter {param.name} of main is not a tensor of known shape")
    for size in kind.shape:
        if not isinstance(size, tvm.tirx.IntImm):
            raise InputError(
                f"the parameter {param.name} has the symbolic dimension {size}; "
                "fix it with relax.transform.BindSymbolicVars"
            )
    return TensorSpec(param.name, tuple(map(int, kind.shape)), str(kind.dtype))
