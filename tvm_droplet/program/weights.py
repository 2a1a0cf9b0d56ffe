"""Where a library finds its weights."""

import hashlib
from typing import BinaryIO, Protocol

import numpy as np
from tvm.runtime import Tensor

from .memory import ALIGNMENT


class Weights(Protocol):
    def address_of(self, tensor: Tensor) -> str:
        """As an expression in C."""


class StoredWeights:
    """In the library's file. Equal tensors are stored once, whichever CPUs read them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def address_of(self, tensor: Tensor) -> str:
        data = _bytes_of(tensor)
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
            self._file.write(bytes(-data.size % ALIGNMENT))
        return f"weights + {self._offsets[digest]}u"


class HeldWeights:
    """In this process, for a library that is never saved. They last as long as this object."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address_of(self, tensor: Tensor) -> str:
        self._held.append(tensor)
        return f"(char *){tensor.data_ptr()}u"


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().reshape(-1).view("uint8")
