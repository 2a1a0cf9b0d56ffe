"""A deployment's name also names a library, a header, C functions and a Python package."""

import ctypes
import keyword
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib import machinery, metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from ..errors import InputError
from ..program.source import render
from ..runtime.metadata import read_metadata

HEADER_MARK = "a model tuned by tvm_droplet"
WHEEL_MARK = "Generator: tvm_droplet"
# What any C program may have. Before glibc 2.34 the last three had functions of their own.
_C_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0", "librt.so.1", "libdl.so.2")


def require_free_name(name: str, linker: Sequence[str]) -> None:
    """Refuse a name under which a deployment would hide or replace something else."""
    if not re.fullmatch(r"[A-Za-z]\w{0,63}(?<!_)", name, re.ASCII):
        raise InputError(
            f"cannot deploy as {name!r}: give a folder and a name for C and Python, "
            "of letters, digits and inner underscores, as in dist/my_model"
        )
    for language, uses in ("Python", _uses_in_python(name)), ("C", _uses_in_c(name, linker)):
        if use := next(uses, None):
            raise InputError(
                f"cannot deploy as {name!r}: {language} has a use for that name ({use})"
            )


def as_in_a_wheel(name: str) -> str:
    """To pip, capitals make no difference, and nor does the number of underscores in a row."""
    return canonicalize_name(name).replace("-", "_")


def is_our_header(path: Path) -> bool:
    return HEADER_MARK.encode() in path.read_bytes()


def _uses_in_python(name: str) -> Iterator[str]:
    if keyword.iskeyword(name):
        yield "it is a keyword"
    standard_library = [sysconfig.get_path("stdlib")]  # it has modules that the list leaves out
    if name in sys.stdlib_module_names or machinery.PathFinder.find_spec(name, standard_library):
        yield "it is a standard module"
    # Pip would replace a package of that name, and write over the files of a module of that name.
    for owner in [name, *metadata.packages_distributions().get(name, [])]:
        for installed in metadata.distributions(name=owner):
            if WHEEL_MARK not in (installed.read_text("WHEEL") or ""):
                yield f"the package {installed.metadata['Name']} is installed"


def _uses_in_c(name: str, linker: Sequence[str]) -> Iterator[str]:
    libraries = [ctypes.CDLL(file) for file in _C_LIBRARIES]
    for identifier in _identifiers(name):
        if any(hasattr(library, identifier) for library in libraries):
            yield f"the C library has {identifier}"
    for file in f"lib{name}.so", f"lib{name}.a":
        found = Path(_output_of([*linker, f"-print-file-name={file}"]).strip())
        if found.is_absolute() and not _is_our_library(found):
            yield f"-l{name} means {found}"
    preprocessed = _output_of([*linker, "-E", "-xc", "-"], f"#include <{name}.h>\n")
    header = re.search(rf'"(/[^"]*/{name}\.h)"', preprocessed)
    if header and not is_our_header(Path(header[1])):
        yield f"{name}.h would hide {header[1]}"


def _identifiers(name: str) -> list[str]:
    """All that a library may export, or its header declare."""
    about = {"name": name, "architecture": "", "glibc": "", "inputs": [], "outputs": []}
    state = {"CONTEXT": 0, "TAKES_CHUNKS": 0}
    texts = [
        render(
            template,
            **about,
            dimensions=dimensions,
            constants=state,
            for_tvm=False,
            for_trials=False,
        )
        for template in ("exports.map", "public.h")
        for dimensions in ([], ["any"])
    ]
    return sorted(set(re.findall(rf"\b{name}_\w+", "".join(texts))))


def _is_our_library(path: Path) -> bool:
    try:
        read_metadata(path)
    except InputError:
        return False
    return True


def _output_of(command: Sequence[str], source: str = "") -> str:
    """Whatever its exit status: not to find a file is the usual answer."""
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    return os.fsdecode(done.stdout)
