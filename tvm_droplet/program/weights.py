"""Where a library finds its weights."""

import ctypes
import hashlib
from typing import BinaryIO, Protocol

from tvm.runtime import Tensor

from .memory import ALIGNMENT
from .steps import bytes_of


class Weights(Protocol):
    def address_of(self, tensor: Tensor) -> str:
        """As a constant expression in C."""


class StoredWeights:
    """In the library's file. Equal tensors are stored once, whichever CPUs read them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def address_of(self, tensor: Tensor) -> str:
        data = _bytes_in(tensor)
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
            self._file.write(bytes(-data.nbytes % ALIGNMENT))
        return f"stored_weights + {self._offsets[digest]}u"


class HeldWeights:
    """In this process, for a library that is never saved. They last as long as this object."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address_of(self, tensor: Tensor) -> str:
        self._held.append(tensor)
        return f"(char *){tensor.data_ptr()}u"


def _bytes_in(tensor: Tensor) -> memoryview:
    """Its own memory, for a copy of a vocabulary would be a fifth of the model."""
    size = int(bytes_of(tuple(tensor.shape), str(tensor.dtype)))
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")
