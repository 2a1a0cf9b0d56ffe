"""From a workload as the user names it to a job."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..compiler.model import from_onnx, from_relax
from ..errors import InputError, first_line, suggest
from ..zoo.kernels import KERNELS, make_kernel
from ..zoo.models import MODELS
from .workload import Job, kernel_job, network_job


def load_job(
    workload: Any,
    target: Target,
    *,
    shapes: Mapping[str, Sequence[int]] | None,
    inputs: Mapping[str, np.ndarray] | None,
    seed: int,
) -> Job:
    name = None
    if isinstance(workload, str | os.PathLike):
        name, workload = _resolve(os.fspath(workload))
    if isinstance(workload, Path) or type(workload).__name__ == "ModelProto":
        network = from_onnx(workload, target=target, shapes=shapes, inputs=inputs, seed=seed)
        return network_job(name or network.name, network, target)
    if shapes:
        raise InputError("shapes are for ONNX models: a kernel or a Relax module has its own")
    supplied: Any = dict(inputs or {})
    if isinstance(workload, PrimFunc):
        name = name or str(workload.attrs.get("global_symbol", "main"))
        return kernel_job(name, {name.partition(":")[0]: workload}, supplied)
    if not isinstance(workload, tvm.IRModule):
        raise InputError(
            f"cannot tune a {type(workload).__name__}: give a PrimFunc, an IRModule, "
            "an ONNX file or model, or a built-in name"
        )
    functions = {var.name_hint: func for var, func in workload.functions_items()}
    if any(isinstance(func, relax.Function) for func in functions.values()):
        network = from_relax(workload, target=target, inputs=inputs, seed=seed)
        return network_job(name or network.name, network, target)
    name = name or (next(iter(functions)) if len(functions) == 1 else "module")
    return kernel_job(name, dict(sorted(functions.items())), supplied)


def _resolve(text: str) -> tuple[str, Any]:
    head, _, tail = text.rpartition(":")
    if text.partition(":")[0] in KERNELS:
        return text, make_kernel(text)
    if text in MODELS:
        return text, MODELS[text]()
    if head.endswith(".py"):
        return tail, _from_script(Path(head), tail)
    if text.endswith(".py"):
        raise InputError(f"say what to tune in {text}, as in {text}:name")
    if os.path.exists(text) or os.sep in text or text.lower().endswith(".onnx"):
        return Path(text).stem, Path(text)
    raise InputError(
        f"'{text}' is neither a file nor a built-in workload"
        + suggest(text.partition(":")[0], [*KERNELS, *MODELS])
    )


def _from_script(path: Path, name: str) -> Any:
    """A PrimFunc or module that a script defines, or that a function in it returns."""
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as when the script is run
    try:
        defined = runpy.run_path(str(path))
        value = defined.get(name)
        if callable(value) and not isinstance(value, PrimFunc | tvm.IRModule):
            value = value()
    except Exception as error:
        raise InputError(f"{path} raised {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.path.remove(folder)
    if name not in defined:
        raise InputError(f"{path} does not define '{name}'{suggest(name, defined)}")
    return value
