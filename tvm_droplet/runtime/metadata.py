"""The description that a library carries inside its one file."""

import json
import mmap
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError
from .tensors import TensorSpec

FORMAT_VERSION = 2  # it adds inputs that are outputs too; a library without any stays at 1
_MARKER = b"tvm_droplet metadata: "


@dataclass(frozen=True)
class Signature:
    """The parameters of one function in a library."""

    name: str
    symbol: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    #: Where a kernel takes its outputs among its parameters. A model returns them instead.
    output_positions: Sequence[int] = ()

    @cached_property
    def updated(self) -> frozenset[str]:
        """The parameters that a kernel updates in place. They are among both lists."""
        outputs = {spec.name for spec in self.outputs if self.output_positions}
        return frozenset(outputs.intersection(spec.name for spec in self.inputs))


@dataclass(frozen=True)
class Metadata:
    kind: str  # "model" or "kernels"
    functions: Sequence[Signature]
    threads: int
    architecture: str
    cpu: str
    cpu_features: Sequence[str]
    gpu: str | None = None  # a CUDA architecture

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"


def as_c_source(metadata: Metadata) -> str:
    """A C file that puts the metadata into whatever library it is linked into."""
    version = FORMAT_VERSION if any(function.updated for function in metadata.functions) else 1
    text = _MARKER + json.dumps({"format": version, **asdict(metadata)}).encode()
    return f"char tvm_droplet_metadata[] = {{{','.join(map(str, text))},0}};\n"


def read_metadata(path: Path) -> Metadata:
    """Read the metadata from the file's bytes, so that none of its code runs unchecked."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cut_short = _is_cut_short(data)
            start = data.rfind(_MARKER)
            text = data[start + len(_MARKER) : data.find(b"\0", start)] if start >= 0 else b""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{path} is empty") from None
    if cut_short:
        raise InputError(f"{path} is truncated")
    try:
        fields = json.loads(text)
        if (version := fields.pop("format")) in range(1, FORMAT_VERSION + 1):
            return Metadata(**fields | {"functions": list(map(_signature, fields["functions"]))})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a library that tvm_droplet exported") from None
    raise InputError(
        f"{path} has library format {version}, and this tvm_droplet reads up to {FORMAT_VERSION}"
    )


def _is_cut_short(data: mmap.mmap) -> bool:
    """Whether a 64-bit ELF file ends before its section table, which would crash the loader."""
    if data[:6] != b"\x7fELF\x02\x01":
        return False
    header = struct.Struct("<40xQ10xHH")
    if len(data) < header.size:
        return True
    table_start, entry_size, entries = header.unpack_from(data)
    return bool(table_start + entry_size * entries > len(data))


def _signature(fields: dict[str, Any]) -> Signature:
    for side in ("inputs", "outputs"):
        fields[side] = tuple(TensorSpec(**s | {"shape": tuple(s["shape"])}) for s in fields[side])
    return Signature(**fields)
