"""Kernels whose sizes vary, and their instances: the same kernels at fixed sizes."""

import functools
from collections.abc import Hashable, Mapping

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..loops.loop_nest import nodes_of
from ..shapes.sizes import expression_of, size_of, substituted_in, vars_of
from .origins import graphs_of
from .patterns import Graph, rewritten
from .relax_graph import operator_of

# TVM takes kernels for equal that differ only in their variables, unless this tells them apart.
_NAMES = "droplet.sizes"
# A name that no input has, since `with_plain_inputs` has given theirs a prefix.
CARRIER = "droplet.carrier"

#: What `in_the_models_terms` has made of kernels, or `None` where their sizes are fixed.
Restated = dict[Hashable, tirx.PrimFunc | None]


def instance_of(func: tirx.PrimFunc, values: Mapping[str, int]) -> tirx.PrimFunc:
    """`values` go by the variables' names."""
    fixed = substituted_in(func, {var: values[var.name] for var in vars_of(func)})
    return fixed.without_attr(_NAMES)


def with_carrier(mod: tvm.IRModule) -> tvm.IRModule:
    """Give each such kernel a first tensor whose shape is the variables, and no other numbers.

    TVM fails to fuse kernels that take numbers, and loses the variables that no shape shows alone.
    A branch or a loop's step has such a tensor among its parameters already.
    """
    main = mod["main"]
    if not (variables := _vars_in_inputs(main)):
        return mod
    carrier = relax.Var(CARRIER, relax.TensorType(variables, "float32"))
    has_sizes = functools.cache(lambda name: bool(vars_of(mod[name])))
    known: Restated = {}
    carriers = {name: x for name, func in graphs_of(mod) for x in func.params if _is_carrier(x)}

    def rule(graph: Graph, call: relax.Call) -> relax.Expr | None:
        if operator_of(call) != "call_tir" or not has_sizes(call.args[0]):
            return None
        func, tensors = in_the_models_terms(call, mod[call.args[0]], known)
        parameters = [tirx.decl_buffer(variables, "float32", CARRIER), *func.params]
        func = tirx.PrimFunc(parameters, func.body, func.ret_type, func.attrs)
        kernel = graph.builder.add_func(func, call.args[0].name_hint)
        tensors = [carriers.get(graph.function, carrier), *tensors]
        return relax.Call(call.op, [kernel, relax.Tuple(tensors)], call.attrs, call.ty_args)

    mod = _with_parameters(mod, [carrier, *main.params])
    return rewritten(mod, rule)


def without_carrier(mod: tvm.IRModule) -> tvm.IRModule:
    """Of the graph, once `in_the_models_terms` has taken it from the kernels."""
    parameters = list(mod["main"].params)
    return _with_parameters(mod, parameters[1:]) if _vars_in_inputs(mod["main"]) else mod


def in_the_models_terms(
    call: relax.Call, func: tirx.PrimFunc, known: Restated
) -> tuple[tirx.PrimFunc, list[relax.Expr]]:
    """The kernel of a call with the model's own variables for its sizes, and its tensors.

    A pass gives the same `known`, at first empty, for all its calls.
    """
    arguments = list(call.args[1].fields)
    # The layers of a model call the same kernels on the same types, and this is slow.
    given = [x.ty if isinstance(x.ty, relax.TensorType) else x for x in arguments]
    key = func, tvm_ffi.StructuralKey([call.ty, *given]), tuple(map(_is_carrier, arguments))
    if key not in known:
        known[key] = _restated(call, func) if vars_of(func) else None
    if (restated := known[key]) is None:
        return func, arguments
    tensors = [x for x in arguments if isinstance(x.ty, relax.TensorType) and not _is_carrier(x)]
    return restated, tensors


def _restated(call: relax.Call, func: tirx.PrimFunc) -> tirx.PrimFunc:
    arguments = list(call.args[1].fields)
    func = tvm.s_tir.renew_defs(func)
    results = list(call.ty.fields) if isinstance(call.ty, relax.TupleType) else [call.ty]
    values, unused = {var: var for var in vars_of(func)}, []
    for parameter, given in zip(func.params, [*arguments, *results], strict=True):
        pairs = [(parameter, given)]
        if tirx.is_buffer_var(parameter):
            kind = given if isinstance(given, relax.TensorType) else given.ty
            pairs = list(zip(parameter.shape, kind.shape, strict=True))
        values |= {own: value for own, value in pairs if isinstance(own, tvm.ir.Var)}
        if _is_carrier(given):
            unused.append(parameter)
    kept = [x for x in func.params if not any(map(x.same_as, unused))]
    func = tirx.PrimFunc(kept, func.body, func.ret_type, func.attrs)
    shared = {var: expression_of(size_of(value)) for var, value in values.items()}
    func = substituted_in(func, {var: x for var, x in shared.items() if not var.same_as(x)})
    tensors = [x.ty for x in arguments if isinstance(x.ty, relax.TensorType) and not _is_carrier(x)]
    func = _with_shapes_of([*tensors, *results], func)
    shapes = [str(size_of(n)) for tensor in func.params for n in tensor.shape]
    names = " ".join([*shapes, *(var.name for var in vars_of(func))])
    return func.with_attr(_NAMES, names) if vars_of(func) else func.without_attr(_NAMES)


def _with_shapes_of(kinds: list[relax.TensorType], func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM fuses no kernel that writes ``n - 4`` with one that reads ``n + -4``."""
    respelt = {
        own: tirx.decl_buffer(list(kind.shape), own.dtype, own.name, layout=None)
        for own, kind in zip(filter(tirx.is_buffer_var, func.params), kinds, strict=True)
        if not tvm_ffi.structural_equal(list(own.shape), list(kind.shape))
    }
    if not respelt:
        return func
    return tvm_ffi.structural_map(func, (tvm.ir.Var, lambda var: respelt.get(var, var)))


def _vars_in_inputs(main: relax.Function) -> list[tvm.ir.Var]:
    found = nodes_of([list(x.ty.shape) for x in main.params], tvm.ir.Var)
    return sorted(dict.fromkeys(found), key=lambda var: var.name)


def _is_carrier(value: object) -> bool:
    return isinstance(value, tvm.ir.Var) and value.name == CARRIER


def _with_parameters(mod: tvm.IRModule, parameters: list[relax.Var]) -> tvm.IRModule:
    main, builder = mod["main"], relax.BlockBuilder(mod)
    attributes = {**main.attrs, "num_input": len(parameters)}
    main = relax.Function(parameters, main.body, main.ret_ty, main.is_pure).with_attrs(attributes)
    builder.update_func(mod.get_global_var("main"), main)
    return builder.get()
