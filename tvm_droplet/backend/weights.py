"""Notice when a module's weights change. A library holds a copy of them.

A tensor's version does not count a write through ``.data``. But PyTorch can mark a storage as
copy-on-write, and any write then takes the mark off. With no second owner nothing is ever copied.
"""

# ruff: noqa: SLF001 (PyTorch has no public way to any of this)
import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from ..session.store import digest_of

_SAMPLES = 64  # bytes of a tensor that cannot be marked
#: How often a mark was set. One that another graph has set again may hide a write from this one.
_markings = 0


class Watch:
    """Of one sequence of tensors, which each call passes again."""

    def __init__(self) -> None:
        self._digest, self._markings = "", -1
        self._marked: list[int] = []
        self._others: list[tuple[int, tuple[int, int], np.ndarray, bytes]] = []

    def digest(self, tensors: Sequence[torch.Tensor]) -> str:
        """Of their content. It is read only if it may have changed."""
        if not self._are_untouched(tensors):
            self._read(tensors)
        return self._digest

    def _are_untouched(self, tensors: Sequence[torch.Tensor]) -> bool:
        is_marked = torch._C._is_cow_tensor
        if self._markings != _markings or not all(is_marked(tensors[at]) for at in self._marked):
            return False
        return all(
            _stamp(tensors[at]) == stamp and view.tobytes() == sample
            for at, stamp, view, sample in self._others
        )

    def _read(self, tensors: Sequence[torch.Tensor]) -> None:
        global _markings
        self._digest = digest_of(repr(list(map(digest_of_tensor, tensors))).encode())
        self._marked, self._others = [], []
        for at, tensor in enumerate(tensors):
            if not torch._C._is_cow_tensor(tensor):
                with contextlib.suppress(RuntimeError):  # its memory is a file's, or NumPy's
                    torch._lazy_clone(tensor.detach())
                    _markings += 1
            if torch._C._is_cow_tensor(tensor):
                self._marked.append(at)
            else:
                content = _bytes_of(
                    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                )
                start = tensor.storage_offset() * tensor.itemsize
                own = content[start : start + tensor.nbytes]
                view = own[:: max(own.size // _SAMPLES, 1) // tensor.itemsize * tensor.itemsize + 1]
                self._others.append((at, _stamp(tensor), view, view.tobytes()))
        self._markings = _markings


def digest_of_tensor(tensor: torch.Tensor) -> str:
    # Of a copy, for NumPy's view of the tensor itself would count as a write.
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return f"{tensor.dtype} {list(tensor.shape)} {digest_of(_bytes_of(copy).data)}"


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
