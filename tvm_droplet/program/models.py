"""A scheduled model as a library on our runtime: in a file that TVM opens too, or in memory."""

import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..errors import InputError, writing_to
from ..graph.origins import Ancestry, graphs_of
from ..graph.repeats import repeats_of
from ..loops.loop_nest import nodes_of
from ..runtime.deployed import NativeEngine
from ..runtime.metadata import Metadata, Signature
from ..runtime.snapshot import snapshot_of
from ..targets.linker import find_linker
from ..targets.target import architecture_of, cpu_name, required_features, threads_of
from .door import write_door
from .kernels import Kernel
from .linking import Build, link
from .program import Program, program_of
from .weights import HeldWeights

ARCHITECTURES = ("x86_64", "aarch64")
_PREFIX = "tvm_droplet"
_PLAIN = Signature("main", "main", ())  # of a model that carries nothing


def has_native_runtime(target: Target) -> bool:
    if target.kind.name != "llvm" or architecture_of(target) not in ARCHITECTURES:
        return False
    triple = str(target.attrs.get("mtriple", platform.system().lower()))
    return "linux" in triple and "android" not in triple


def native_program(
    mod: tvm.IRModule,
    target: Target,
    ancestry: Ancestry,
    signature: Signature = _PLAIN,
    *,
    is_needed: bool = False,
) -> Program | None:
    """`None` for a model that needs TVM's virtual machine."""
    if not has_native_runtime(target):
        return None
    try:
        program = program_of(mod, signature, ancestry)
    except InputError:
        if is_needed:
            raise
        return None
    # A function that `main` never calls is for the users of TVM's machine.
    graphs = (name.name_hint for name, func in graphs_of(mod) if not repeats_of(func))
    is_whole = all(name in program.functions for name in graphs)
    if is_whole and not any(map(_calls_tvm, program.kernels)):
        return program
    if is_needed:
        raise InputError(
            "it needs TVM's virtual machine, which takes no ranges and no open loops here"
        )
    return None


def metadata_for(signature: Signature, target: Target) -> Metadata:
    machine = architecture_of(target), cpu_name(target), required_features(target)
    return Metadata(
        "model", [signature], threads_of(target), *machine, c_prefix=_PREFIX, optional_outputs=True
    )


def in_memory(program: Program, signature: Signature, target: Target) -> NativeEngine:
    """It reads the module's own weights, so this costs only the kernels that are new."""
    weights, metadata = HeldWeights(), metadata_for(signature, target)
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        link([Build(program, target)], metadata, find_linker(), Path(folder, "model.so"), weights)
        with snapshot_of(Path(folder, "model.so")) as file:
            return NativeEngine(file, metadata.threads, needs=weights)


def link_model(
    build: Build, main: relax.Function, metadata: Metadata, linker: Sequence[str], library: Path
) -> None:
    """Its virtual machine has one function like `main`, which hands the call to our runtime."""
    door = write_door(main, metadata.functions[0], build.target, library.parent)
    link([build], metadata, linker, library, for_tvm=[str(path.absolute()) for path in door])


def _calls_tvm(kernel: Kernel) -> bool:
    """Our runtime has the sorting functions, and no other of TVM's."""
    loops, calls = (nodes_of(kernel.func.body, kind) for kind in (tirx.For, tvm.ir.Call))
    packed = [call for call in calls if "packed" in getattr(call.op, "name", "packed")]
    is_sort = all("tvm.contrib.sort." in str(call.args[:1]) for call in packed)
    return not is_sort or any("barrier" in key for loop in loops for key in loop.annotations)
