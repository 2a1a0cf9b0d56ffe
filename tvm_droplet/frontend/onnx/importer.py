"""From a normalised ONNX model to Relax."""

import contextlib
import io
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax import _ffi_api

from ...errors import InputError, cause
from ...graph.origins import with_origins, with_plain_inputs
from ...runtime.dimensions import Dimension
from ...runtime.tensors import Arrays, Specs, TensorSpec
from ...shapes.ranges import extents_of
from ...shapes.sizes import Size
from .counts import Counts
from .graphs import nodes_in
from .ops.node import shape_of
from .ops.outlining import with_public_functions
from .refusal import Refusal
from .values import expression_of, is_known, is_tensor, known_if_empty
from .walker import Walker

_PASSING = "Identity", "Not", "Reshape", "Squeeze"


class Import(NamedTuple):
    mod: tvm.IRModule
    #: Each input that indexes tables has the length of the shortest.
    inputs: Specs
    dimensions: tuple[Dimension, ...]
    #: The formulas by which the sizes decide a branch.
    conditions: list[Size]


def import_model(
    model: onnx.ModelProto,
    inputs: Specs,
    dimensions: Sequence[Dimension] = (),
    given: Arrays | None = None,
    caches: Collection[str] = (),
) -> Import:
    """Where an input chooses between branches of different shapes, it becomes a dimension.

    Its usual value is that among the `given` arrays, or else true.
    """
    inputs = tuple(replace(spec, holds=None) for spec in inputs)
    try:
        return _imported(model, inputs, tuple(dimensions), caches)
    except Refusal as refusal:
        deciding = {node.input[0] for node in nodes_in(model.graph) if node.op_type == "If"}
        deciding |= {
            x.input[0]
            for x in model.graph.node
            if x.op_type in _PASSING and x.output[0] in deciding
        }
        names = [x.name for x in inputs if x.name in deciding and _is_one_truth_value(x)]
        if not names or not any(fault.needs_switches for fault in refusal.faults):
            raise
    switches = (Dimension(x, 0, 1, 1, int(np.any((given or {}).get(x, True)))) for x in names)
    holding = tuple(replace(x, holds=x.name) if x.name in names else x for x in inputs)
    return _imported(model, holding, (*dimensions, *switches), caches)


def _is_one_truth_value(spec: TensorSpec) -> bool:
    return spec.dtype == "bool" and set(spec.shape) <= {1}


def _imported(
    model: onnx.ModelProto,
    inputs: Specs,
    dimensions: tuple[Dimension, ...],
    caches: Collection[str],
) -> Import:
    builder = relax.BlockBuilder()
    walker = Walker(builder, model, dimensions, caches)
    # TVM's converters print their errors, and warn about their own choices.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            mod = _main(walker, inputs)
        except Exception as error:
            with contextlib.suppress(Exception):
                _ffi_api.BlockBuilderEndBlock(builder)  # or its destructor complains on stderr
            if isinstance(error, InputError):
                raise
            raise InputError(f"the model cannot be imported: {cause(error)}") from error
    limits = zip(inputs, map(walker.limits.get, mod["main"].params), strict=True)
    mod = with_plain_inputs(with_origins(with_public_functions(mod), walker.origins))
    inputs = tuple(replace(s, index_limit=n) if "int" in s.dtype else s for s, n in limits)
    return Import(mod, inputs, dimensions, walker.conditions)


def _main(walker: Walker, inputs: Specs) -> tvm.IRModule:
    builder, graph = walker.builder, walker.model.graph
    # The passes learn the variables from the inputs' shapes. So one that holds a size has that as a
    # further axis, and is never read.
    kinds = (relax.TensorType(extents_of(s.shown, walker.dimensions), s.dtype) for s in inputs)
    parameters = {s.name: relax.Var(s.name, kind) for s, kind in zip(inputs, kinds, strict=True)}
    has_branches = any(node.op_type == "If" for node in nodes_in(graph))
    with builder.function("main", list(parameters.values()), {"num_input": len(inputs)}):
        with contextlib.nullcontext() if has_branches else builder.dataflow():
            scope = {name: known_if_empty(value) for name, value in parameters.items()}
            for spec in (spec for spec in inputs if spec.holds):
                size = shape_of(parameters[spec.name])[-1]
                scope[spec.name] = Counts(np.full(spec.fixed_shape, size, object), spec.dtype)
            outputs = [expression_of(value) for value in walker.run(graph, scope)]
            for declared, value in zip(graph.output, outputs, strict=True):
                if not is_tensor(value):
                    raise InputError(
                        f"{declared.name!r} is not a tensor, and only those are supported"
                    )
            outputs = [_storable(value) for value in outputs]
            result = outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
            result = result if has_branches else builder.emit_output(result)
        builder.emit_func_output(result)
    return builder.get()


def _storable(output: relax.Expr) -> relax.Expr:
    """TVM cannot read an empty constant back from a library."""
    if is_known(output) and 0 in shape_of(output):
        return relax.op.builtin.alloc_tensor(output.ty.shape, str(output.ty.dtype), 0)
    return output
