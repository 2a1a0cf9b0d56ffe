"""From a normalised ONNX model to Relax."""

import contextlib
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace

import onnx
import tvm
from tvm import relax
from tvm.relax import _ffi_api

from ...errors import InputError, cause
from ...graph.origins import with_origins, with_plain_inputs
from ...runtime.dimensions import Dimension
from ...runtime.tensors import Specs
from ...shapes.ranges import extents_of
from .graphs import nodes_in
from .ops.node import shape_of
from .values import expression_of, is_known, is_tensor, known_if_empty
from .walker import Walker


def import_model(
    model: onnx.ModelProto, inputs: Specs, dimensions: Sequence[Dimension] = ()
) -> tuple[tvm.IRModule, Specs]:
    """Each input that indexes tables comes back with the length of the shortest."""
    builder = relax.BlockBuilder()
    walker = Walker(builder, model, dimensions)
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
    mod = with_plain_inputs(with_origins(mod, walker.origins))
    return mod, tuple(replace(s, index_limit=n) if "int" in s.dtype else s for s, n in limits)


def _main(walker: Walker, inputs: Specs) -> tvm.IRModule:
    builder, graph = walker.builder, walker.model.graph
    kinds = (relax.TensorType(extents_of(s.shape, walker.dimensions), s.dtype) for s in inputs)
    parameters = {s.name: relax.Var(s.name, kind) for s, kind in zip(inputs, kinds, strict=True)}
    has_branches = any(node.op_type == "If" for node in nodes_in(graph))
    with builder.function("main", list(parameters.values()), {"num_input": len(inputs)}):
        with contextlib.nullcontext() if has_branches else builder.dataflow():
            scope = {name: known_if_empty(value) for name, value in parameters.items()}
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
