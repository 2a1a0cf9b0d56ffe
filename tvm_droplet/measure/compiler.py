"""What a build worker does: turn a scheduled module into a shared library."""

from __future__ import annotations

import functools
import importlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import tvm
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock
from tvm.support import cc

from ..errors import TuningError, first_line, writing_to
from . import repacking


def find_linker() -> list[str]:
    """The C compiler's command, chosen as TVM chooses it."""
    command = shlex.split(cc.get_cc() or "")
    path = shutil.which(command[0]) if command else None
    if path is None:
        missing = f"the C compiler '{command[0]}' was" if command else "a C compiler was"
        raise TuningError(f"{missing} not found: install gcc or clang, or set CC to one")
    linker = [os.path.abspath(path), *command[1:]]  # the workers have another directory
    _try_linking(tuple(linker))
    return linker


@functools.cache
def _try_linking(linker: tuple[str, ...]) -> None:
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.c")
        source.write_text("int nothing;\n")
        command = [*linker, "-shared", "-o", str(source.with_suffix(".so")), str(source)]
        tried = subprocess.run(command, capture_output=True, text=True, check=False)
    if tried.returncode:
        cause = first_line(tried.stderr or f"exit status {tried.returncode}")
        raise TuningError(f"the C compiler {linker[0]} cannot link a library: {cause}")


class Compiler:
    def build(self, mod: tvm.IRModule, target_json: str, folder: Path, linker: list[str]) -> str:
        target = tvm.target.Target(target_json)
        if target.kind.name != "llvm":
            # Lowering tensor-core code looks up index maps that this slow import registers.
            importlib.import_module("tvm.s_tir.tensor_intrin")
        repacking.save(mod, folder)
        timed = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(mod)
        # The arguments are made from this very module, so their checks need not be compiled.
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            built = tvm.tirx.build(timed, target)
        library = folder / "kernel.so"
        if target.kind.name == "llvm" and platform.system() == "Linux":
            _link_bare(built, library, linker)
        else:
            built.export_library(str(library))
        return str(library)


def _link_bare(built: tvm.runtime.Module, library: Path, linker: list[str]) -> None:
    """Leave libc and libm to the loading process: scanning them triples the link time."""
    code = library.with_suffix(".o")
    built.write_to_file(str(code))
    command = [*linker, "-shared", "-nostdlib", "-o", str(library), str(code), "-lgcc"]
    linked = subprocess.run(command, capture_output=True, text=True, check=False)
    if linked.returncode:
        raise RuntimeError(f"linking failed: {linked.stderr.strip()}")
    code.unlink()
