"""Compile the kernels, the graph and the runtime into one shared library."""

import hashlib
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import tvm
from tvm import tirx
from tvm.target import Target
from tvm_ffi import libinfo

from ..compiler.build import ready_to_build
from ..compiler.export import require_room
from ..errors import InputError, TuningError, cause
from ..runtime.metadata import DEPLOYMENT, Metadata, Signature, as_bytes
from ..targets.target import architecture_of, cpu_name, pass_context, required_features, threads_of
from .files import Files
from .program import Program, program_of
from .source import Variant, graph_source, kernel_symbols, render
from .steps import ALIGNMENT

RUNTIME = Path(__file__).parent / "c"
_FLAGS = "-shared -fPIC -O1 -std=gnu11 -D_GNU_SOURCE -pthread -s -Wl,-z,defs -Wl,-z,noexecstack"


class Build(NamedTuple):
    """A scheduled module, and the CPU to compile it for."""

    mod: tvm.IRModule
    target: Target

    @property
    def cpu(self) -> str:
        return cpu_name(self.target)


def link(
    builds: Sequence[Build], signature: Signature, linker: Sequence[str], files: Files
) -> None:
    """Write the library and its header into a scratch folder. The builds come best first."""
    folder, variants, target = files.folder, [], builds[-1].target
    for number, build in enumerate(builds):
        require_room(folder, build.mod)
        program = program_of(ready_to_build(build.mod, build.target), signature)
        _compile_kernels(program, number, build.target, folder / f"kernels_{number}.o")
        variants.append(Variant(build.cpu, required_features(build.target), program))
    threads, architecture = max(threads_of(b.target) for b in builds), architecture_of(target)
    with (folder / "weights.bin").open("wb") as file:
        (folder / "graph.c").write_text(graph_source(variants, threads, _Weights(file).offset_of))
    functions = [replace(signature, symbol=files.name)]
    metadata = Metadata(DEPLOYMENT, functions, threads, architecture, *variants[-1][:2])
    (folder / "metadata.bin").write_bytes(as_bytes(metadata))
    values: dict[str, Any] = {"name": files.name, "architecture": architecture}
    values |= {"inputs": signature.inputs, "outputs": signature.outputs}
    for template in "public.h", "interface.h", "exports.map":
        (folder / template).write_text(render(template, glibc=None, **values))
    _run_linker(linker, files)
    files.header.write_text(render("public.h", glibc=glibc_of(files.library), **values))


def glibc_of(library: Path) -> str:
    """The oldest that has all its symbols. Their versions stand near the file's start."""
    with library.open("rb") as file:
        minors = re.findall(rb"\0GLIBC_2\.(\d+)", file.read(1 << 16))
    return f"2.{max(map(int, minors))}" if minors else ""


class _Weights:
    """Equal tensors are stored once, whichever CPUs read them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def offset_of(self, tensor: Any) -> int:
        data = tensor.numpy().reshape(-1).view("uint8")
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
            self._file.write(bytes(-data.size % ALIGNMENT))
        return self._offsets[digest]


def _compile_kernels(program: Program, number: int, target: Target, path: Path) -> None:
    funcs = {
        symbol: program.kernels[name].with_attr("global_symbol", symbol)
        for name, symbol in kernel_symbols(number, program).items()
    }
    if not funcs:
        return
    try:
        with pass_context(target):
            tirx.build(tvm.IRModule(funcs), target).write_to_file(str(path), "o")
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error
    if b"TVMBackendParallelBarrier" in path.read_bytes():
        raise InputError("cannot deploy it: a barrier in a parallel loop needs TVM's runtime")


def _run_linker(linker: Sequence[str], files: Files) -> None:
    name = files.library.name
    command = [*linker, *_FLAGS.split(), f"-Wl,-soname,{name},--version-script=exports.map"]
    command += [
        "-iquote",
        ".",
        "-iquote",
        str(RUNTIME),
        *(f"-I{p}" for p in libinfo.include_paths()),
    ]
    for source in "graph.c", *sorted(RUNTIME.glob("*.c")):
        command += ["-xc", str(source)]  # the linker may be a C++ compiler
    command += ["-xnone", "-Wl,--as-needed"]
    command += [*sorted(path.name for path in files.folder.glob("*.o")), "-lm", "-o", name]
    linked = subprocess.run(command, cwd=files.folder, capture_output=True, text=True, check=False)
    if linked.returncode:
        raise TuningError(f"linking the library failed: {cause(linked.stderr)}")
