"""The description that a library carries inside its one file."""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..errors import InputError
from .carried import Carried, carried_from
from .dimensions import Dimension, Sizes, from_json, sizes_in
from .tensors import TensorSpec

# 2 adds inputs that are outputs too, 3 deployments, 4 exported models that have a deployment's
# runtime, 5 dimensions with ranges, 6 inputs that hold one, 7 the accuracy, and 8 states and
# optional outputs. Each only adds to the last, so one reader takes them all.
FORMAT_VERSION = 8
DEPLOYMENT = "deployment"
_MARKER = b"tvm_droplet metadata: "
_KEPT_SHAPES = 1024


class Sized(NamedTuple):
    """What one call takes and gives."""

    sizes: tuple[int, ...]
    signature: "Signature"


@dataclass(frozen=True)
class Accuracy:
    """Of a model that was tuned with a tolerance."""

    tolerance: float
    #: The largest relative error of an output, on any of the examples.
    error: float
    #: How many there were. 0 stands for random inputs.
    examples: int
    #: The arithmetic of each layer that has a choice, by the node that its kernel ends with.
    layers: dict[str, str] = field(hash=False)


@dataclass(frozen=True)
class Signature:
    """The parameters of one function in a library."""

    name: str
    symbol: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    #: Where a kernel takes its outputs among its parameters. A model returns them instead.
    output_positions: Sequence[int] = ()
    dimensions: tuple[Dimension, ...] = ()
    accuracy: Accuracy | None = None
    carried: Carried | None = None

    def at(self, sizes: Sizes | None = None) -> "Signature":
        """With numbers for shapes. A dimension that is not given has its usual size."""
        sizes = {x.name: x.usual for x in self.dimensions} | dict(sizes or {})
        inputs, outputs = (tuple(x.at(sizes) for x in side) for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs, dimensions=())

    def sized(self, inputs: Iterable[object]) -> Sized:
        """For these arrays or tensors, in their order."""
        shapes = tuple(map(TensorSpec.shown_by, self.inputs, inputs))
        if (known := self._by_shapes.get(shapes)) is None:
            declared = {spec.name: spec.shown for spec in self.inputs}
            sizes = sizes_in(self.dimensions, declared, dict(zip(declared, shapes, strict=True)))
            if missing := [x.name for x in self.dimensions if x.name not in sizes]:
                raise InputError(f"none of the given inputs has the dimension {missing[0]!r}")
            if len(self._by_shapes) >= _KEPT_SHAPES:
                self._by_shapes.clear()
            known = self._by_shapes[shapes] = Sized(tuple(sizes.values()), self.at(sizes))
        return known

    @cached_property
    def _by_shapes(self) -> dict[tuple[tuple[int, ...], ...], Sized]:
        return {}

    @cached_property
    def input_places(self) -> dict[str, int]:
        return {spec.name: at for at, spec in enumerate(self.inputs)}

    @cached_property
    def output_places(self) -> dict[str, int]:
        """Of the first that has each name."""
        return {spec.name: at for at, spec in reversed(list(enumerate(self.outputs)))}

    @cached_property
    def updated(self) -> frozenset[str]:
        """The parameters that a kernel updates in place. They are among both lists."""
        outputs = {spec.name for spec in self.outputs if self.output_positions}
        return frozenset(outputs.intersection(spec.name for spec in self.inputs))


@dataclass(frozen=True)
class Metadata:
    kind: str  # "model", "kernels" or DEPLOYMENT
    functions: Sequence[Signature]
    threads: int
    architecture: str
    cpu: str
    cpu_features: Sequence[str]
    gpu: str | None = None  # a CUDA architecture
    c_prefix: str | None = None  # of an exported model's C functions
    optional_outputs: bool = False  # whether those take a null pointer for one that is not wanted

    @property
    def prefix(self) -> str | None:
        """Of the C functions, in any library that has them."""
        return self.functions[0].symbol if self.kind == DEPLOYMENT else self.c_prefix

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"


def as_bytes(metadata: Metadata) -> bytes:
    """The C string by which a library describes itself."""
    fields = {"format": FORMAT_VERSION, **asdict(metadata)}
    return _MARKER + json.dumps(fields).encode() + b"\0"


def as_c_source(metadata: Metadata) -> str:
    """A C file that puts the metadata into whatever library it is linked into."""
    return f"char tvm_droplet_metadata[] = {{{','.join(map(str, as_bytes(metadata)))}}};\n"


def read_metadata(path: Path) -> Metadata:
    with reading(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return metadata_in(data, path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise InputError(f"{path} is empty")
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def metadata_in(data: mmap.mmap, path: Path) -> Metadata:
    """Read the metadata from a file's bytes, so that none of its code runs unchecked."""
    if _is_cut_short(data):
        raise InputError(f"{path} is truncated")
    start = data.rfind(_MARKER)
    text = data[start + len(_MARKER) : data.find(b"\0", start)] if start >= 0 else b""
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
        fields[side] = tuple(
            TensorSpec(**s | {"shape": tuple(map(from_json, s["shape"]))}) for s in fields[side]
        )
    ranges = (
        Dimension(**x | {"typical": tuple(x["typical"])}) for x in fields.get("dimensions", ())
    )
    fields["dimensions"] = tuple(ranges)
    if fields.get("accuracy"):
        fields["accuracy"] = Accuracy(**fields["accuracy"])
    if fields.get("carried"):
        fields["carried"] = carried_from(fields["carried"])
    return Signature(**fields)
