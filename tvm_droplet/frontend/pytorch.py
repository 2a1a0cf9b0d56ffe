"""A PyTorch module or program as a model. It goes through ONNX, and PyTorch is the reference."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, cause, writing_to
from ..runtime.tensors import Arrays
from .model import Model
from .onnx.read import read_onnx
from .shapes import Shapes, Typical, has_ranges, shape_from, spread

try:
    import onnxscript  # noqa: F401 (PyTorch's exporter needs it, and does not declare it)
    import torch
    from torch.export.graph_signature import InputKind
    from torch.utils import _pytree as pytree
except ImportError as missing:
    raise InputError(
        f"PyTorch models need {missing.name}: install this package with its extra 'torch'"
    ) from None


def read_pytorch(
    source: Any, shapes: Shapes, inputs: Any, seed: int = 0, typical: Typical | None = None
) -> Model:
    """`source` is a module, an exported program, or the path of one."""
    if isinstance(source, torch.nn.Module):
        name, (args, kwargs) = type(source).__name__, _example(inputs, shapes)
        with _step(f"export {name}"), _evaluating(source):
            program = torch.export.export(
                source, args, kwargs, dynamic_shapes=_axes(kwargs, shapes)
            )
        call = _Call(source, program, list(kwargs))
        given = {key: _array(x) for key, x in call.examples.items() if key not in shapes}
    else:
        name = source.stem if isinstance(source, Path) else "program"
        program = _load(source) if isinstance(source, Path) else source
        if program.example_inputs is None:
            raise InputError(f"{name} has no example inputs; export it again with some")
        call = _Call(program.module(), program)
        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = dict(zip(call.examples, _positional(inputs), strict=False))
        given = {key: _array(x) for key, x in (inputs or {}).items()}
    example_shapes = {key: tuple(x.shape) for key, x in call.examples.items() if key not in given}
    if has_ranges(shapes):  # the inputs that have none are fixed, or share a dimension
        example_shapes = {}
    path = Path(call.folder.name, f"{name}.onnx")
    with _step(f"translate {name} to ONNX"):
        translated = torch.onnx.export(program, input_names=list(call.examples), verbose=False)
        translated.save(path, external_data=True)
    if updated := translated.exported_program.graph_signature.buffers_to_mutate.values():
        raise InputError(
            f"{name} updates its buffers ({', '.join(updated)}), and a library keeps no state: "
            "take them as inputs, and return them"
        )
    del program, translated
    return read_onnx(path, {**example_shapes, **shapes}, given, seed, judge=call, typical=typical)


class _Call:
    """From arrays by name to a flat list of arrays, whatever the module nests them in."""

    def __init__(self, module: Any, program: Any, keywords: Sequence[str] = ()) -> None:
        self._module = module
        self._leaves, self._structure = pytree.tree_flatten(program.example_inputs)
        specs = [s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
        # The program's own names are in lower case.
        self._names = list(keywords) if len(keywords) == len(specs) else [s.arg.name for s in specs]
        named = zip(self._names, self._leaves, strict=True)
        self.examples = {name: leaf for name, leaf in named if isinstance(leaf, torch.Tensor)}
        with writing_to("the temporary folder"):
            #: For the ONNX file, which is read again as long as the model is in use.
            self.folder = tempfile.TemporaryDirectory()

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        leaves = [
            torch.tensor(arrays[name]) if name in self.examples else leaf
            for name, leaf in zip(self._names, self._leaves, strict=True)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with _step("run the model on its inputs"), _evaluating(self._module), torch.no_grad():
            results = pytree.tree_leaves(self._module(*args, **kwargs))
        return [_array(result) for result in results if isinstance(result, torch.Tensor)]


def _example(inputs: Any, shapes: Shapes) -> tuple[tuple, dict[str, Any]]:
    if inputs is None and not shapes:
        raise InputError(
            "a PyTorch module needs an example: give inputs (--inputs FILE.npz), or the shapes of "
            "float32 ones (--shape x=1x3x224x224), by the names of forward()'s parameters"
        )
    if inputs is not None and not isinstance(inputs, Mapping):
        if has_ranges(shapes):
            raise InputError("with ranges, give the inputs by the names of forward()'s parameters")
        return tuple(map(_tensor, _positional(inputs))), {}
    with _step("make tensors of these shapes"):
        blanks = {name: torch.zeros(_example_shape(name, shape)) for name, shape in shapes.items()}
    examples = {name: _tensor(value) for name, value in (inputs or {}).items()}
    for name in blanks.keys() & examples.keys() if has_ranges(shapes) else ():
        with _step(f"give the example of {name} a size in its range"):
            sizes = zip(blanks[name].shape, examples[name].shape, strict=True)
            places = [torch.arange(new) % old for new, old in sizes]
            examples[name] = examples[name][torch.meshgrid(*places, indexing="ij")]
    return (), blanks | examples


def _example_shape(name: str, shape: Any) -> tuple[int, ...]:
    """The exporter takes a size of 1 for a constant."""
    sizes = shape_from(name, shape)
    return tuple(max(spread(n, 0.5), 2) if isinstance(n, range) else n for n in sizes)


def _axes(examples: Mapping[str, Any], shapes: Shapes) -> Any:
    """Those that may vary, as the exporter takes them."""
    if not has_ranges(shapes):
        return None
    axes = torch.export.ShapesCollection()
    for name, shape in shapes.items():
        ranged = (i for i, n in enumerate(shape_from(name, shape)) if isinstance(n, range))
        axes[examples[name]] = dict.fromkeys(ranged, torch.export.Dim.DYNAMIC)
    return axes


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    with _step(f"read {path}"), path.open("rb") as file:
        return torch.export.load(file)


def _positional(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, tuple | list) else [inputs]


def _tensor(value: Any) -> Any:
    """A copy, for the exporter takes one tensor that is given twice for one input."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _array(value: Any) -> np.ndarray:
    with _step("turn a tensor into an array"):
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Through the flags, for a program's module refuses eval(). The user's are put back."""
    modes = {part: part.training for part in module.modules()}
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextlib.contextmanager
def _step(what: str) -> Iterator[None]:
    """The exporters print whole graphs and advice for their own developers."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        root: BaseException = error
        while isinstance(root, torch.onnx.OnnxExporterError) and root.__cause__:
            root = root.__cause__
        reason = str(root).strip().partition("\n")[0] or cause(root)
        raise InputError(f"PyTorch cannot {what}: {reason}") from error
    finally:
        logger.setLevel(level)
