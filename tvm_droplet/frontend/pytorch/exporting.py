"""Export a module from the user's example, or from that example at other sizes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...errors import InputError
from ...shapes.settling import Shapes, has_ranges, shape_from, spread
from .conditions import LEAST_GENERAL_SIZE, ProgramSizes, user_inputs
from .evaluation import Evaluated
from .steps import step
from .tensors import tensor_of

InputShapes = Mapping[str, tuple[int, ...]]


class Exporter:
    def __init__(self, module: torch.nn.Module, inputs: object, shapes: Shapes) -> None:
        self.name = type(module).__name__
        self._args, self.keywords = _example(inputs, shapes, _input_type(module))
        named = inputs if isinstance(inputs, Mapping) else {}
        self._blank = [name for name in shapes if name not in named] if self.keywords else []
        self._ranged_axes = {
            name: [i for i, n in enumerate(shape_from(name, shape)) if isinstance(n, range)]
            for name, shape in (shapes if has_ranges(shapes) else {}).items()
        }
        self.evaluated = Evaluated(module)

    def program(self) -> torch.export.ExportedProgram:
        return self._exported(self.keywords, torch.export.Dim.DYNAMIC)

    def export(self, shapes: InputShapes) -> ProgramSizes:
        """Here the exporter may also fix a size, as it does after ``if n == 7``."""
        program = self._exported(self._resized(shapes), torch.export.Dim.AUTO)
        return ProgramSizes(program, input_names(program, list(self.keywords)))

    def drawn(self, shapes: InputShapes) -> dict[str, torch.Tensor]:
        """With seeded values for the inputs that the user gave none for."""
        inputs, generator = self._resized(shapes), torch.Generator().manual_seed(0)
        return inputs | {
            x: torch.rand(inputs[x].shape, generator=generator).to(inputs[x]) for x in self._blank
        }

    def run(self, inputs: Mapping[str, torch.Tensor]) -> object:
        with step(f"run {self.name}"), self.evaluated.in_use() as module, torch.no_grad():
            return module(**copied(inputs))

    def _resized(self, shapes: InputShapes) -> dict[str, torch.Tensor]:
        return self.keywords | {
            x: _resized(x, self.keywords[x], shapes[x]) for x in self._ranged_axes
        }

    def _exported(
        self, keywords: dict[str, torch.Tensor], kind: torch.export.Dim
    ) -> torch.export.ExportedProgram:
        varying = torch.export.ShapesCollection()
        for name, axes in self._ranged_axes.items():
            general = [i for i in axes if keywords[name].shape[i] >= LEAST_GENERAL_SIZE]
            varying[keywords[name]] = dict.fromkeys(general, kind)
        with step(f"export {self.name}"), self.evaluated.in_use() as module:
            return torch.export.export(
                module, self._args, keywords, dynamic_shapes=varying if self._ranged_axes else None
            )


def input_names(program: torch.export.ExportedProgram, keywords: Sequence[str] = ()) -> list[str]:
    """The program's own are in lower case."""
    own = [node.name for node in user_inputs(program)]
    return list(keywords) if len(keywords) == len(own) else own


def positional(inputs: object) -> Sequence[object]:
    return inputs if isinstance(inputs, tuple | list) else [inputs]


def copied(inputs: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: _tensor(value) for name, value in inputs.items()}


def _input_type(module: torch.nn.Module) -> torch.dtype:
    """Of an input for which there is only a shape."""
    is_narrow = {x.dtype for x in module.parameters()} == {torch.bfloat16}
    return torch.bfloat16 if is_narrow else torch.float32


def _example(
    inputs: object, shapes: Shapes, dtype: torch.dtype
) -> tuple[tuple, dict[str, torch.Tensor]]:
    if inputs is None and not shapes:
        raise InputError(
            "a PyTorch module needs an example: give inputs (--inputs FILE.npz), or the shapes of "
            "float32 ones (--shape x=1x3x224x224), by the names of forward()'s parameters"
        )
    if inputs is not None and not isinstance(inputs, Mapping):
        if has_ranges(shapes):
            raise InputError("with ranges, give the inputs by the names of forward()'s parameters")
        return tuple(map(_tensor, positional(inputs))), {}
    with step("make tensors of these shapes"):
        blanks = {
            name: torch.zeros(_example_shape(name, shape), dtype=dtype)
            for name, shape in shapes.items()
        }
    examples = copied(inputs or {})
    for name in blanks.keys() & examples.keys() if has_ranges(shapes) else ():
        examples[name] = _resized(name, examples[name], blanks[name].shape)
    return (), blanks | examples


def _example_shape(name: str, shape: object) -> tuple[int, ...]:
    """The exporter takes a size of 1 for a constant."""
    sizes = shape_from(name, shape)
    return tuple(
        max(spread(n, 0.5), LEAST_GENERAL_SIZE) if isinstance(n, range) else n for n in sizes
    )


def _resized(name: str, example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    with step(f"give the example of {name} a size in its range"):
        places = [torch.arange(new) % old for new, old in zip(shape, example.shape, strict=True)]
        return example[torch.meshgrid(*places, indexing="ij")] if places else example


def _tensor(value: object) -> torch.Tensor:
    """A copy, for the exporter takes one tensor that is given twice for one input."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return tensor_of(value) if isinstance(value, np.ndarray) else value
