"""Compile the kernels, the graph and the runtime into one shared library."""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm.target import Target
from tvm_ffi import libinfo

from ..errors import InputError, TuningError, cause, writing_to
from ..runtime.features import needed_features
from ..runtime.metadata import Metadata, as_bytes
from ..targets.linker import OWN_SYMBOLS_FIRST
from ..targets.target import cpu_name, required_features
from .object_cache import cached
from .objects import objects_of, side_by_side
from .program import Program
from .source import Variant, graph_source, render
from .state_tables import constants_of, tables_of
from .weights import StoredWeights, Weights

RUNTIME = Path(__file__).parent / "c"
#: These depend on the model's interface, and only a model with a state has the others too.
_PARTICULAR, _FOR_STATES = ["model.c"], ["state.c", "step.c"]
_TRIAL = "trial.c"
_COMPILING = "-fPIC -O1 -std=gnu11 -D_GNU_SOURCE -pthread"
_LINKING = "-shared -s -Wl,-z,defs -Wl,-z,noexecstack -Wl,--version-script=exports.map"


class Build(NamedTuple):
    """A program, and the CPU to compile it for."""

    program: Program
    target: Target

    @property
    def cpu(self) -> str:
        return cpu_name(self.target)

    @property
    def features(self) -> list[str]:
        """What the library asks of a CPU before it runs this code."""
        return needed_features(required_features(self.target))


def link(
    builds: Sequence[Build],
    metadata: Metadata,
    linker: Sequence[str],
    library: Path,
    weights: Weights | None = None,
    for_tvm: Sequence[str] = (),
) -> None:
    """Write the library into a scratch folder. The builds come best first.

    Its weights are inside it, unless they are given: then it is for this process, and takes
    stand-ins for its kernels. `for_tvm` are the objects that TVM calls.
    """
    folder, objects = library.parent, dict(_runtime(tuple(linker)))
    for build in builds:
        objects |= objects_of(build.program.kernels, build.target)
    if any(b"TVMBackendParallelBarrier" in code for code in objects.values()):
        raise InputError("cannot deploy it: a barrier in a parallel loop needs TVM's runtime")
    (signature,) = metadata.functions
    variants = [Variant(b.cpu, b.features, b.program, b.target) for b in builds]
    source, tensors = graph_source(variants, metadata.threads, signature)
    objects["graph"] = _object_of(source, tuple(linker))
    texts = {x: rendered(x, metadata, for_tvm=bool(for_tvm)) for x in ("public.h", "interface.h")}
    texts["state.h"] = (RUNTIME / "state.h").read_text()
    for name in _PARTICULAR + (_FOR_STATES if signature.carried else []):
        objects[Path(name).stem] = _object_of((RUNTIME / name).read_text(), tuple(linker), texts)
    for name, code in objects.items():
        (folder / f"{name}.o").write_bytes(code)
    with (folder / "weights.bin").open("wb") as file:
        addresses = list(map((weights or StoredWeights(file)).address_of, tensors))
    texts["data.c"] = rendered("data.c", metadata, addresses=addresses)
    users = {"for_tvm": bool(for_tvm), "for_trials": weights is not None}
    texts["exports.map"] = rendered("exports.map", metadata, **users)
    for name, text in texts.items():
        (folder / name).write_text(text)
    (folder / "metadata.bin").write_bytes(as_bytes(metadata))
    command = [*_LINKING.split(), OWN_SYMBOLS_FIRST, f"-Wl,-soname,{library.name}", "-iquote", "."]
    command += ["-xc", "data.c"]  # the linker may be a C++ compiler
    command += ["-xnone", "-Wl,--as-needed", *(f"{name}.o" for name in objects), *for_tvm]
    _run(linker, [*command, "-lm", "-o", library.name], folder)


def link_for_trials(linker: Sequence[str], library: Path) -> None:
    """The runtime alone, with all its symbols."""
    objects = {library.with_name(f"{name}.o"): x for name, x in _runtime(tuple(linker)).items()}
    for path, code in objects.items():
        path.write_bytes(code)
    arguments = [
        "-shared",
        OWN_SYMBOLS_FIRST,
        "-xc",
        str(RUNTIME / _TRIAL),
        "-xnone",
        *map(str, objects),
    ]
    _run(linker, [*arguments, "-lm", "-ldl", "-o", library.name], library.parent)


def link_stand_ins(objects: Mapping[str, bytes], linker: Sequence[str], library: Path) -> None:
    """Kernels alone, which are to run on another library's runtime."""
    for name, code in objects.items():
        library.with_name(f"{name}.o").write_bytes(code)
    files = [f"{name}.o" for name in objects]
    _run(linker, ["-shared", OWN_SYMBOLS_FIRST, *files, "-lm", "-o", library.name], library.parent)


def rendered(template: str, metadata: Metadata, **values: object) -> str:
    (signature,) = metadata.functions
    values |= {"inputs": signature.inputs, "outputs": signature.outputs}
    places = {x.name: f"sizes[{number}]" for number, x in enumerate(signature.dimensions)}
    values |= {"dimensions": signature.dimensions, "places": places}
    values |= {"constants": constants_of(signature), "tables": tables_of(signature)}
    known = {"name": metadata.prefix, "architecture": metadata.architecture, "glibc": None}
    return render(template, **known | values)


def glibc_of(library: Path) -> str:
    """The oldest that has all its symbols. Their versions stand near the file's start."""
    with library.open("rb") as file:
        minors = re.findall(rb"\0GLIBC_2\.(\d+)", file.read(1 << 16))
    return f"2.{max(map(int, minors))}" if minors else ""


@functools.cache
def _runtime(linker: tuple[str, ...]) -> dict[str, bytes]:
    """The object files that are the same for every model, by name."""
    sources = [
        x for x in sorted(RUNTIME.glob("*.c")) if x.name not in (*_PARTICULAR, *_FOR_STATES, _TRIAL)
    ]
    return dict(side_by_side(lambda x: (x.stem, _object_of(x.read_text(), linker)), sources))


def _object_of(
    source: str, linker: tuple[str, ...], headers: Mapping[str, str] | None = None
) -> bytes:
    """Of a C text. `headers` has the text of those that it includes, beside the runtime's."""
    files = {"source.c": source, **(headers or {})}

    def compiled() -> bytes:
        with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            _run(linker, ["-c", "-xc", "source.c", "-o", "source.o"], Path(folder))
            return Path(folder, "source.o").read_bytes()

    return cached(
        [*files.values(), (RUNTIME / "runtime.h").read_text(), _macros(linker), *linker], compiled
    )


@functools.cache
def _macros(linker: tuple[str, ...]) -> str:
    """They tell the versions of the compiler and of the C library, and the CPU's features."""
    return _run(linker, ["-dM", "-E", "-include", "limits.h", "-xc", os.devnull], RUNTIME)


def _run(linker: Sequence[str], arguments: Sequence[str], folder: Path) -> str:
    """Returns what the compiler prints."""
    includes = ["-iquote", str(RUNTIME), *(f"-I{path}" for path in libinfo.include_paths())]
    command = [*linker, *_COMPILING.split(), *includes, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TuningError(f"linking the library failed: {cause(done.stderr)}")
    return done.stdout
