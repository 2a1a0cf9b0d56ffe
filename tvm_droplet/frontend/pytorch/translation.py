"""From an exported program to an ONNX file."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from onnxscript import ir
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from ...errors import InputError
from .arithmetic import FOR_NEGATIVE_SIZES, TRANSLATIONS
from .attention import ATTENTION
from .steps import step

_NARROW, _WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def translated(
    program: torch.export.ExportedProgram,
    name: str,
    inputs: Sequence[str],
    *,
    has_negative_sizes: bool,
    is_narrow: bool,
) -> torch.onnx.ONNXProgram:
    """One that `is_narrow` computes in float32 in place of bfloat16, but keeps its interface."""
    translations = TRANSLATIONS | ATTENTION | (FOR_NEGATIVE_SIZES if has_negative_sizes else {})
    with step(f"translate {name} to ONNX"):
        result = torch.onnx.export(
            program,
            input_names=list(inputs),
            verbose=False,
            custom_translation_table=translations,
            optimize=False,
        )
        if is_narrow:  # first, or folding would round the weights again
            _widen(result.model.graph)
        result.optimize()
    if updated := result.exported_program.graph_signature.buffers_to_mutate.values():
        raise InputError(
            f"{name} updates its buffers ({', '.join(updated)}), and a library keeps no "
            "state: take them as inputs, and return them"
        )
    return result


def save(result: torch.onnx.ONNXProgram, path: Path) -> None:
    with step(f"save {path.stem} as ONNX"):
        result.save(path, external_data=True)


def is_in_bfloat16(program: torch.export.ExportedProgram) -> bool:
    """By its inputs and weights. Another program that rounds to bfloat16 means to."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return any(getattr(value, "dtype", None) == torch.bfloat16 for value in values)


def name_outputs(result: torch.onnx.ONNXProgram, program: torch.export.ExportedProgram) -> None:
    """By their keys in the module's result, as in "logits" or "hidden_states.2", if it has any."""
    specs = [x for x in program.graph_signature.output_specs if x.kind == OutputKind.USER_OUTPUT]
    paths = dict(_paths(pytree.tree_unflatten(range(len(specs)), program.call_spec.out_spec)))
    tensors = [at for at, spec in enumerate(specs) if isinstance(spec.arg, TensorArgument)]
    graph = result.model.graph
    if len(tensors) != len(graph.outputs):
        return
    taken = {value.name for value in graph.inputs}
    inner = [*graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs)]
    for position, at in enumerate(tensors):
        if all(isinstance(key, int) for key in paths.get(at, ())):
            continue
        name = ".".join(map(str, paths[at]))
        while name in taken:
            name += "_out"
        taken.add(name)
        for namesake in (value for value in inner if value.name == name):
            namesake.name = f"{name}/inner"
        graph.append(node := ir.node("Identity", [graph.outputs[position]]))
        node.outputs[0].name, node.outputs[0].type = name, graph.outputs[position].type
        graph.outputs[position] = node.outputs[0]


def name_dimensions(result: torch.onnx.ONNXProgram, names: Mapping[str, str]) -> None:
    """`names` has the user's, by the exporter's symbols."""
    for value in result.model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])


def _paths(value: object, path: tuple = ()) -> Iterator[tuple[int, tuple]]:
    """The keys that lead to each number in it."""
    items: Mapping = {}
    if isinstance(value, int):
        yield value, path
    elif isinstance(value, Mapping):
        items = value
    elif isinstance(value, list | tuple):
        items = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        items = vars(value)
    for key, item in items.items():
        yield from _paths(item, (*path, key))


def _widen(graph: ir.Graph) -> None:
    """Few CPUs compute in bfloat16. The weights lose nothing, and so are stored in it again."""
    inputs = [value for value in graph.inputs if value.dtype == _NARROW]
    outputs = [at for at, value in enumerate(graph.outputs) if value.dtype == _NARROW]
    for weight in (x for x in graph.initializers.values() if x.const_value.dtype == _NARROW):
        weight.const_value, weight.dtype = _wide(weight.const_value), _WIDE
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value == _NARROW:
                node.attributes[name] = ir.AttrInt64(name, _WIDE)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _NARROW:
                node.attributes[name] = ir.AttrTensor(name, _wide(attribute.value))
        for value in (value for value in node.outputs if value.dtype == _NARROW):
            value.type = ir.TensorType(_WIDE)
    for value in inputs:
        readers, cast = list(value.uses()), _cast(value, _WIDE)
        graph.insert_before(graph[0], cast)
        for reader, position in readers:
            reader.replace_input_with(position, cast.outputs[0])
    for at in outputs:
        graph.append(cast := _cast(graph.outputs[at], _NARROW))
        graph.outputs[at] = cast.outputs[0]


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    result = node.outputs[0]
    result.name, result.type, result.shape = (
        f"{value.name}_{dtype.name.lower()}",
        ir.TensorType(dtype),
        value.shape,
    )
    return node
