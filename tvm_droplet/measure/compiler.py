"""What a build worker does: turn a scheduled module into a shared library."""

import importlib
import platform
from pathlib import Path

import tvm
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock
from tvm.support.cc import create_shared

from ..loops.loop_nest import nodes_of
from ..program.finishing import finished
from ..program.pipeline import pipeline_for
from ..runtime import cuda
from ..targets.identifiers import with_plain_names
from ..targets.linker import link_library
from ..targets.target import pass_context
from . import repacking


def needs_intrinsics(mod: tvm.IRModule) -> bool:
    """One instruction's code needs an index map that a slow import registers."""
    calls = [call for func in mod.functions.values() for call in nodes_of(func.body, tvm.ir.Call)]
    return any("mma_store" in getattr(call.op, "name", "") for call in calls)


class Compiler:
    def import_intrinsics(self) -> None:
        importlib.import_module("tvm.s_tir.tensor_intrin")

    def build(
        self, mod: tvm.IRModule, target_json: str, folder: Path, linker: list[str], finishing: bool
    ) -> str:
        target = tvm.target.Target(target_json)
        if target.kind.name == "cuda":
            cuda.choose_compiler()
            if needs_intrinsics(mod):
                self.import_intrinsics()
        repacking.save(mod, folder)
        timed = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(mod)
        timed = with_plain_names(timed, target)
        # The arguments are made from this very module, so their checks need not be compiled.
        with pass_context(target, **{"tirx.disable_assert": True}):
            if finishing:
                built = tvm.tirx.build(finished(timed, target), target, pipeline_for(target))
            else:
                built = tvm.tirx.build(timed, target)
        library = folder / "kernel.so"
        if target.kind.name == "llvm" and platform.system() == "Linux":
            _link_bare(built, library, linker)
        else:
            link_library(built, library, linker)
        return str(library)


def _link_bare(built: tvm.runtime.Module, library: Path, linker: list[str]) -> None:
    """Leave libc and libm to the loading process: scanning them triples the link time."""
    code = library.with_suffix(".o")
    built.write_to_file(str(code))
    create_shared(str(library), [str(code)], [*linker[1:], "-nostdlib", "-lgcc"], linker[0])
    code.unlink()
