"""Export a module, translate the program to ONNX, and keep PyTorch as the reference."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...errors import InputError, writing_to
from ...runtime.dimensions import sizes_in
from ...runtime.tensors import Arrays
from ...shapes.settling import Shapes, Typical, has_ranges
from ...verify.agreement import QUANTISED
from ..model import Imported
from ..onnx.read import read_onnx
from ..sized_checks import SizedChecks
from .conditions import ProgramSizes
from .coverage import Coverage
from .evaluation import Evaluated
from .exporting import Exporter, input_names, positional
from .named_sizes import named_sizes
from .steps import step
from .tensors import array_of, tensor_of
from .translation import is_in_bfloat16, name_dimensions, name_outputs, save, translated


def read_pytorch(
    source: torch.nn.Module | torch.export.ExportedProgram | Path,
    shapes: Shapes,
    inputs: object,
    seed: int = 0,
    typical: Typical | None = None,
) -> Imported:
    """`source` is a module, an exported program, or the path of one."""
    exporter, named = None, named_sizes(shapes)
    shapes = named.shapes
    if isinstance(source, torch.nn.Module):
        exporter = Exporter(source, inputs, shapes)
        name, program = exporter.name, exporter.program()
        call = _Call(exporter.evaluated, program, list(exporter.keywords))
        given = {key: array_of(x) for key, x in call.examples.items() if key not in shapes}
    else:
        name = source.stem if isinstance(source, Path) else "program"
        program = _load(source) if isinstance(source, Path) else source
        if program.example_inputs is None:
            raise InputError(f"{name} has no example inputs; export it again with some")
        call = _Call(Evaluated(program.module()), program)
        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = dict(zip(call.examples, positional(inputs), strict=False))
        given = {key: array_of(x) for key, x in (inputs or {}).items()}
    example_shapes = {key: tuple(x.shape) for key, x in call.examples.items() if key not in given}
    coverage, labels = None, {}
    if has_ranges(shapes):
        example_shapes = {}  # the inputs that have no range are fixed, or share a dimension
        arrays = {key: array.shape for key, array in given.items()}
        sizes = ProgramSizes(program, call.names)
        labels = named.by_symbol(sizes, name)
        coverage = Coverage(name, sizes, shapes, arrays, typical, labels)
        if exporter is None:
            coverage.require_of_program()
    path = Path(call.folder.name, f"{name}.onnx")
    signed = bool(coverage and coverage.divides_negative_sizes())
    is_narrow = is_in_bfloat16(program)
    in_onnx = translated(
        program, name, list(call.examples), has_negative_sizes=signed, is_narrow=is_narrow
    )
    name_outputs(in_onnx, program)
    name_dimensions(in_onnx, labels)
    save(in_onnx, path)
    if coverage and exporter:
        coverage.require_of_module(exporter)  # it runs the module, now known to keep no state
    doubtful = coverage.shapes_to_check() if coverage else []
    del program, coverage, in_onnx
    model = read_onnx(path, {**example_shapes, **shapes}, given, seed, judge=call, typical=typical)
    if is_narrow:  # PyTorch rounds after every operator, and we only at the end
        reference = replace(model.reference, tolerance=QUANTISED)
        model = replace(model, reference=reference, open_peer=None)  # it takes no bfloat16 arrays
    if model.ranges:
        assert isinstance(model.ranges.references, SizedChecks)
        declared = {spec.name: spec.shape for spec in model.ranges.inputs}
        model.ranges.references.add(sizes_in(model.dimensions, declared, x) for x in doubtful)
    return model


def arrays_in(feed: object, names: Sequence[str]) -> Arrays:
    """One of the user's examples, by the `names` of the model's inputs."""
    if isinstance(feed, Mapping):
        return {name: array_of(value) for name, value in feed.items()}
    leaves = (x for x in pytree.tree_leaves(feed) if isinstance(x, torch.Tensor | np.ndarray))
    return dict(zip(names, map(array_of, leaves), strict=False))


class _Call:
    """From arrays by name to a flat list of arrays, whatever the module nests them in."""

    def __init__(
        self, module: Evaluated, program: torch.export.ExportedProgram, keywords: Sequence[str] = ()
    ) -> None:
        self._module = module
        self._leaves, self._structure = pytree.tree_flatten(program.example_inputs)
        self.names = input_names(program, keywords)
        named = zip(self.names, self._leaves, strict=True)
        self.examples = {name: leaf for name, leaf in named if isinstance(leaf, torch.Tensor)}
        with writing_to("the temporary folder"):
            #: For the ONNX file, which is read again as long as the model is in use.
            self.folder = tempfile.TemporaryDirectory()

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        leaves = [
            tensor_of(arrays[name]) if name in self.examples else leaf
            for name, leaf in zip(self.names, self._leaves, strict=True)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with step("run the model on its inputs"), self._module.in_use() as module, torch.no_grad():
            results = pytree.tree_leaves(module(*args, **kwargs))
        return [array_of(result) for result in results if isinstance(result, torch.Tensor)]


def _load(path: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    with step(f"read {path}"), path.open("rb") as file:
        return torch.export.load(file)
