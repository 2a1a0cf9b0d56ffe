"""Convert one node, with our function for its operator or else with TVM's."""

from dataclasses import replace

import onnx
from tvm import relax

from .graphs import attribute_values
from .operators import WIDENED, WITH_STATISTICS
from .ops.node import CONVERTERS, STOCK, Node, Result
from .values import is_tensor

# Their one output is a tuple of tensors.
_MAKE_SEQUENCES = {
    *("Optional", "OptionalGetElement", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
    *("SequenceInsert", "SplitToSequence", "Identity"),
}


def has_converter(node: onnx.NodeProto) -> bool:
    names = f"{node.domain}.{node.op_type}", node.op_type
    return node.op_type in STOCK or any(name in CONVERTERS for name in names)


def attributes_of(node: onnx.NodeProto) -> dict[str, object]:
    """In the form that TVM's converters take."""
    values = attribute_values(node)
    own = {"name": node.name, "num_outputs": len(node.output)}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()} | {
        "tvm_custom": own
    }


def convert(node: Node) -> list[Result]:
    """One value for each output."""
    if node.operator not in WIDENED or not _has_type(node.operands[0], "float16"):
        return _converted(node)
    wide = [
        node.apply("Cast", x, to=onnx.TensorProto.FLOAT) if _has_type(x, "float16") else x
        for x in node.operands
    ]
    results = _converted(replace(node, operands=wide, is_widened=True))
    statistics = (1, 2) if node.operator in WITH_STATISTICS else ()
    return [
        node.builder.normalize(relax.op.astype(x, "float16"))
        if _has_type(x, "float32") and position not in statistics
        else x
        for position, x in enumerate(results)
    ]


def _converted(node: Node) -> list[Result]:
    ours = CONVERTERS.get(f"{node.domain}.{node.operator}", CONVERTERS.get(node.operator))
    result = ours(node) if ours else node.stock(node.inputs, node.attributes)
    if not isinstance(result, relax.Expr):
        return result if isinstance(result, list) else [result]
    result = node.builder.normalize(result)
    if node.operator in _MAKE_SEQUENCES or not isinstance(result.ty, relax.TupleType):
        return [result]
    if isinstance(result, relax.Tuple):
        return list(result.fields)
    return [node.emit(relax.TupleGetItem(result, i)) for i in range(len(result.ty.fields))]


def _has_type(value: Result | None, dtype: str) -> bool:
    return is_tensor(value) and str(value.ty.dtype) == dtype
