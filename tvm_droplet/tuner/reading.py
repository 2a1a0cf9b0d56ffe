"""Read a workload as the user names it. No later step looks at the source again."""

import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..compiler.lowering import lower
from ..errors import InputError, cause, require_names, suggest
from ..experience.experience import Experience
from ..frontend.model import Imported
from ..frontend.relax import read_relax
from ..graph.relax_graph import has_graph
from ..report.progress import Progress
from ..shapes.settling import Shapes, Typical, has_ranges
from ..zoo.kernels import KERNELS, make_kernel
from ..zoo.models import MODELS
from .examples import checked_feeds, feeds_in
from .workload import Workload, of_kernels, of_model


def read_workload(
    source: Any,
    target: Target,
    *,
    shapes: Shapes | None = None,
    typical: Typical | None = None,
    inputs: Any = None,
    outputs: Sequence[str] | None = None,
    start_at: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    recall: Callable[[Imported | None], Experience | None] = lambda _: None,
    blames: bool = True,
) -> Workload:
    """A model comes out lowered, and checked against its reference.

    `recall` gives what is known of the machine, for a model or for kernels. If a model fails its
    check, it `blames` the nodes at fault, for which it compiles each alone.
    """
    require_names("shapes", shapes, "shapes")
    require_names("typical", typical, "sizes")
    require_names("state", state, "outputs' names")
    cuts = {"outputs": outputs, "start_at": start_at}
    for option, names in cuts.items():
        if names is not None and not (
            isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        ):
            raise InputError(f"{option} must be a list of names, not {names!r}")
    if has_ranges(shapes or {}) and target.kind.name != "llvm":
        raise InputError("ranges of sizes are for CPUs; for a GPU, give each dimension one size")
    if isinstance(source, Workload):
        return source
    progress = progress or Progress(enabled=False)
    with progress.stage("reading"):
        name = None
        if isinstance(source, str | os.PathLike):
            name, source = _resolve(os.fspath(source))
        if any(cuts.values()) and not _is_onnx(source):
            raise InputError("outputs and start_at are for ONNX models: no other can be cut")
        if state and not _is_onnx(source):
            raise InputError("state is for ONNX models")
        feeds = feeds_in(inputs, is_pytorch=_is_pytorch(source))
        if _is_pytorch(source):
            from ..frontend.pytorch.read import arrays_in, read_pytorch

            model = read_pytorch(source, shapes or {}, next(iter(feeds), None), seed, typical)
            feeds = [arrays_in(feed, [spec.name for spec in model.inputs]) for feed in feeds]
        else:
            given = dict(feeds[0]) if feeds else {}
            if _is_onnx(source):
                from ..frontend.onnx.cutting import Part  # onnx loads only for those who use it
                from ..frontend.onnx.read import read_onnx

                part = Part(outputs or (), start_at or ())
                model = read_onnx(
                    source, shapes or {}, given, seed, part, typical=typical, state=state
                )
            elif isinstance(source, tvm.IRModule) and has_graph(source):
                model = read_relax(source, target, given, seed, shapes, typical)
            elif len(feeds) > 1:
                raise InputError(f"a kernel takes one set of inputs, not {len(feeds)}")
            else:
                kernels = of_kernels(*_kernels_in(source, name), given, shapes, typical)
                return replace(kernels, experience=recall(None))
    experience = recall(model)
    with progress.stage("compiling and checking"):
        lowered = lower(model if blames else replace(model, nodes=lambda _: ()), target, experience)
        workload = of_model(name or model.name, lowered, target)
        return replace(workload, examples=checked_feeds(lowered, feeds))


def _kernels_in(source: object, name: str | None) -> tuple[str, dict[str, PrimFunc]]:
    """The workload's name, if it has none yet, and its functions by theirs."""
    if isinstance(source, PrimFunc):
        name = name or str(source.attrs.get("global_symbol", "main"))
        return name, {name.partition(":")[0]: source}
    if not isinstance(source, tvm.IRModule):
        raise InputError(
            f"cannot tune a {type(source).__name__}: give a PrimFunc, an IRModule, "
            "an ONNX file or model, a PyTorch module, or a built-in name"
        )
    functions = {var.name_hint: func for var, func in source.functions_items()}
    name = name or (next(iter(functions)) if len(functions) == 1 else "module")
    return name, dict(sorted(functions.items()))


def _is_onnx(source: object) -> bool:
    is_file = isinstance(source, Path) and not _is_pytorch(source)
    return is_file or type(source).__name__ == "ModelProto"


def _is_pytorch(source: object) -> bool:
    if isinstance(source, Path):
        return source.suffix.lower() == ".pt2"
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def _resolve(text: str) -> tuple[str, Any]:
    head, _, tail = text.rpartition(":")
    if text.partition(":")[0] in KERNELS:
        return text, make_kernel(text)
    if text in MODELS:
        return text, MODELS[text]()
    if head.lower().endswith(".py"):
        return tail, _from_script(Path(os.path.expanduser(head)), tail)
    if text.lower().endswith(".py"):
        raise InputError(f"say what to tune in {text}, as in {text}:name")
    if os.path.exists(text) or os.sep in text or text.lower().endswith((".onnx", ".pt2")):
        return Path(text).stem, Path(os.path.expanduser(text))
    raise InputError(
        f"'{text}' is neither a file nor a built-in workload"
        + suggest(text.partition(":")[0], [*KERNELS, *MODELS])
    )


def _from_script(path: Path, name: str) -> object:
    """A PrimFunc or module that a script defines, or that a function in it returns."""
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as when the script is run, without arguments
    ours, sys.argv = sys.argv, [str(path)]
    try:
        defined = runpy.run_path(str(path))
        value = defined.get(name)
        if callable(value) and not (
            isinstance(value, PrimFunc | tvm.IRModule) or _is_pytorch(value)
        ):
            value = value()
    except SystemExit as end:
        raise InputError(
            f"{path} called sys.exit({end.code!r}) while it was being read; "
            'put what it does as a program under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        raise InputError(f"{path} raised {type(error).__name__}: {cause(error)}") from error
    finally:
        sys.argv = ours
        sys.path.remove(folder)
    if name not in defined:
        raise InputError(f"{path} does not define '{name}'{suggest(name, defined)}")
    return value
