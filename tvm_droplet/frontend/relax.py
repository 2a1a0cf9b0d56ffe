"""A Relax module as a model. Its plain, unfused build is the reference."""

import contextlib
from dataclasses import replace

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

from ..errors import InputError, cause
from ..graph.origins import bindings_of, graphs_of, with_origins, with_plain_inputs
from ..loops.exact_floats import all_with_exact_floats
from ..loops.from_zero import all_from_zero
from ..loops.loop_nest import nodes_of
from ..runtime.dimensions import Dimension
from ..runtime.metadata import Signature
from ..runtime.on_tvm import model_of
from ..runtime.tensors import Arrays, TensorSpec
from ..shapes.ranges import extents_of, largest_checked
from ..shapes.settling import Settled, Shapes, Typical, settle
from ..shapes.sizes import Varies, as_formula, escaped, expression_of, size_of, varies
from ..targets.target import reference_target, threads_of
from ..verify.agreement import Tolerance
from ..verify.empty_sums import with_empty_sums
from ..verify.guards import guarded
from ..verify.inputs import check_given
from ..verify.nan import keeping_nan
from ..verify.probes import MULTIPLES, ZEROS_AND_TIES
from ..verify.probing import Probing
from ..verify.reference import compute_reference
from .memory import require_memory
from .model import Imported, Ranges
from .sized_checks import SizedChecks, at_usual_sizes


def read_relax(
    mod: tvm.IRModule,
    target: Target,
    given: Arrays,
    seed: int = 0,
    shapes: Shapes | None = None,
    typical: Typical | None = None,
) -> Imported:
    mod = renamed(mod, entry_of(mod), "main")
    general, host = tuple(map(_input_spec, mod["main"].params)), reference_target(target)
    original, mod = mod, _with_escaped_names(mod)
    dimensions: tuple[Dimension, ...] = ()
    if shapes or typical or any(varies(spec.shape) for spec in general):
        declared = {spec.name: spec.shape for spec in general}
        arrays = {name: np.shape(array) for name, array in given.items()}
        settled = settle(declared, shapes or {}, arrays, typical, has_batch=False)
        general = tuple(replace(spec, shape=settled.shapes[spec.name]) for spec in general)
        mod, dimensions = _with_sizes(mod, settled), settled.dimensions
    specs, given = at_usual_sizes(general, dimensions, given)
    check_given(specs, given)
    require_memory(specs, _tensors_in(mod["main"]))
    try:
        with host:
            legal = relax.transform.LegalizeOps()(
                relax.transform.DecomposeOpsForInference()(original)
            )
        safe = all_with_exact_floats(all_from_zero(guarded(with_empty_sums(legal))))
        plain = relax.build(keeping_nan(safe), target=host).mod
    except Exception as error:
        raise InputError(f"the Relax module does not compile: {cause(error)}") from error
    signature = Signature("main", "main", general, dimensions=dimensions)
    run = model_of(plain, signature, tvm.cpu(), threads_of(host)).run
    reference = compute_reference(run, specs, given, (), Tolerance(), seed=seed)
    # Without a second opinion on rounding, only inputs that add none can be judged.
    probes = Probing(lambda: run, specs, [ZEROS_AND_TIES, MULTIPLES], seed)
    names = {b.var: b.var.name for _, func in graphs_of(mod) for b in bindings_of(func)}
    mod = with_plain_inputs(with_origins(mod, names))
    model = Imported("main", mod, specs, run, reference, probes)
    if not dimensions:
        return model
    checks = SizedChecks(lambda: run, general, dimensions, given, seed)
    return replace(model, ranges=Ranges(dimensions, general, checks))


def entry_of(mod: tvm.IRModule) -> str:
    """The function that is the model: main, or else the only public one, such as forward."""
    graphs = {name.name_hint: func for name, func in graphs_of(mod)}
    public = sorted(name for name, func in graphs.items() if "global_symbol" in func.attrs)
    if "main" not in graphs and len(public) != 1:
        found = f"it has {', '.join(public)}" if public else "it has none"
        raise InputError(f"the module needs one public Relax function, or one named main: {found}")
    return "main" if "main" in graphs else public[0]


def renamed(mod: tvm.IRModule, old: str, new: str) -> tvm.IRModule:
    if old != new:
        mod = mod.clone()
        mod[new] = mod[old].with_attr("global_symbol", new)
        del mod[old]
    return mod


def _with_escaped_names(mod: tvm.IRModule) -> tvm.IRModule:
    """So that none of the user's variables is taken for a dimension with a range."""
    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        mistakable = {x for x in nodes_of(func, tvm.ir.Var) if escaped(x.name) != x.name}
        if twins := {x: type(x)(escaped(x.name), x.ty) for x in mistakable}:
            rule = tvm.ir.Var, lambda old, twins=twins: twins.get(old, old)
            mod[name] = tvm_ffi.structural_map(func, rule)
    return mod


def _with_sizes(mod: tvm.IRModule, settled: Settled) -> tvm.IRModule:
    """With numbers, or the dimensions' variables, for its own."""
    sizes = extents_of(list(settled.meanings.values()), settled.dimensions)
    values = dict(zip(map(escaped, settled.meanings), map(expression_of, sizes), strict=True))
    mod = mod.clone()
    main, shapes = mod["main"], [list(x.ty.shape) for x in mod["main"].params]
    # TVM binds only variables that a parameter shows alone, and only to others of those.
    shown = dict.fromkeys(nodes_of([shapes, list(values.values())], tvm.ir.Var))
    parameters = [relax.Var("sizes", relax.ShapeType(list(shown))), *main.params]
    bound = relax.Function(parameters, main.body, main.ret_ty, main.is_pure, main.attrs)
    bound = bound.bind_symbolic_vars({x: values[x.name] for x in shown if x.name in values})
    for name, func in list(graphs_of(mod)):
        if name.name_hint != "main":  # it is then inlined, and so shares the sizes
            mod[name] = func.without_attr("global_symbol")
    mod["main"] = relax.Function(
        bound.params[1:], bound.body, bound.ret_ty, main.is_pure, main.attrs
    )
    return relax.transform.Normalize()(mod)


def _tensors_in(func: relax.Function) -> list[TensorSpec]:
    values = [binding.var for block in func.body.blocks for binding in block.bindings]
    specs = []
    for value in values:
        with contextlib.suppress(InputError, Varies):
            spec = _input_spec(value)
            specs.append(replace(spec, shape=largest_checked(list(map(size_of, value.ty.shape)))))
    return specs


def _input_spec(param: relax.Var) -> TensorSpec:
    kind = param.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        raise InputError(f"the parameter {param.name} of main is not a tensor of known shape")
    try:
        return TensorSpec(str(param.name), tuple(map(as_formula, kind.shape)), str(kind.dtype))
    except Varies:
        raise InputError(f"the shape of the parameter {param.name} is no plain formula") from None
