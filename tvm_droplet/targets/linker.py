"""The C compiler that links kernels into libraries."""

import functools
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm.runtime import Module
from tvm.support.cc import create_shared, get_cc
from tvm.target import Target

from ..errors import InputError, TuningError, cause, writing_to
from ..runtime.host import architecture
from .target import architecture_of

# By the machine field of an ELF header.
_ARCHITECTURES = {40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv"}
#: A library's own symbols must mean its own code and data. By default they mean those of the
#: first library in the process that has such names, which may be an older version of this one.
OWN_SYMBOLS_FIRST = "-Wl,-Bsymbolic"


def find_linker(cc: str | None = None, target: Target | None = None) -> list[str]:
    """The command for `cc`, or else the compiler that TVM would choose. It must suit `target`."""
    wanted = architecture() if target is None else architecture_of(target)
    if cc is None and wanted != architecture():
        raise InputError(
            f"code for {wanted} needs a cross-compiler: give --cc, such as {wanted}-linux-gnu-gcc"
        )
    error = TuningError if cc is None else InputError
    try:
        text = os.path.expanduser(get_cc() or "" if cc is None else cc)
        command = [text] if shutil.which(text) else shlex.split(text)
    except ValueError as fault:
        raise error(f"cannot read the C compiler's command: {fault}") from None
    path = shutil.which(command[0]) if command else None
    if path is None:
        missing = f"the C compiler '{command[0]}' was" if command else "a C compiler was"
        advice = ": install gcc or clang, or set CC to one" if cc is None else ""
        raise error(f"{missing} not found{advice}")
    linker = [os.path.abspath(path), *command[1:]]  # the workers have another directory
    made_for = _try_linking(tuple(linker))
    if target is not None and made_for and not wanted.startswith(made_for):
        raise InputError(f"{command[0]} makes code for {made_for}, and the target is {wanted}")
    return linker


def link_library(
    module: Module, path: Path, linker: Sequence[str], sources: Sequence[Path] = ()
) -> None:
    addons, (cc, *options) = list(map(str, sources)), linker
    module.export_library(
        str(path),
        fcompile=create_shared,
        addons=addons,
        workspace_dir=str(path.parent),  # for the object files
        cc=cc,
        options=[*options, OWN_SYMBOLS_FIRST],
    )


@functools.cache
def _try_linking(linker: tuple[str, ...]) -> str | None:
    """Returns the architecture of what it links, if that is a known one."""
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "empty.c"), Path(folder, "empty.so")
        source.write_text("int nothing;\n")
        command = [*linker, "-shared", "-o", str(library), str(source)]
        tried = subprocess.run(command, capture_output=True, text=True, check=False)
        header = library.read_bytes()[:20] if library.exists() else b""
    if tried.returncode:
        reason = cause(tried.stderr or f"exit status {tried.returncode}")
        raise TuningError(f"the C compiler {linker[0]} cannot link a library: {reason}")
    is_elf = header.startswith(b"\x7fELF")
    return _ARCHITECTURES.get(struct.unpack("<18xH", header)[0]) if is_elf else None
