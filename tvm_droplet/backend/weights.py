"""Notice when a module's weights change. A library holds a copy of them.

A tensor's version does not count a write through ``.data``. But PyTorch can mark a storage as
copy-on-write, and any write then takes the mark off. With no second owner nothing is ever copied.
Memory that NumPy or a file shares can change behind PyTorch's back, and so is read in every call.
"""

# ruff: noqa: SLF001 (PyTorch has no public way to any of this)
import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from ..session.store import digest_of

#: How often a mark was set. One that another graph has set again may hide a write from this one.
_markings = 0


class Watch:
    """Of one sequence of tensors, which each call passes again."""

    def __init__(self, *, is_frozen: bool) -> None:
        """If it `is_frozen`, the user has promised that they never change."""
        self._is_frozen, self._digest, self._markings = is_frozen, "", -1
        self._places: list[tuple[int, int]] = []
        self._marked: list[int] = []
        self._shared: list[tuple[np.ndarray, int]] = []  # with its checksum

    def digest(self, tensors: Sequence[torch.Tensor]) -> str:
        """Of their content."""
        if not (self._digest and (self._is_frozen or self._are_untouched(tensors))):
            self._digest = digest_of(repr(list(map(digest_of_tensor, tensors))).encode())
            self._remember(() if self._is_frozen else tensors)
        return self._digest

    def _are_untouched(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            self._markings == _markings
            and self._places == list(map(_place_of, tensors))
            and all(torch._C._is_cow_tensor(tensors[at]) for at in self._marked)
            and all(xxh3_128_intdigest(memory.data) == known for memory, known in self._shared)
        )

    def _remember(self, tensors: Sequence[torch.Tensor]) -> None:
        self._marked, self._shared = [], []
        for at, tensor in enumerate(tensors):
            if _mark(tensor):
                self._marked.append(at)
            elif tensor.numel():
                last = sum(
                    (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                memory = _bytes_of(tensor.detach().as_strided([last + 1], [1]))
                self._shared.append((memory, xxh3_128_intdigest(memory.data)))
        self._places, self._markings = list(map(_place_of, tensors)), _markings


def digest_of_tensor(tensor: torch.Tensor) -> str:
    content = _bytes_of(for_numpy(tensor).contiguous())
    return f"{tensor.dtype} {list(tensor.shape)} {digest_of(content.data)}"


def for_numpy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if NumPy's view of the tensor itself would keep it from being marked."""
    needs_copy = tensor.untyped_storage().resizable() or tensor.is_inference()
    return tensor.detach().clone() if needs_copy else tensor.detach()


def _mark(tensor: torch.Tensor) -> bool:
    """Says whether every write will show."""
    global _markings
    if not tensor.untyped_storage().resizable():  # as it is once NumPy has had a view of it
        return False
    if not torch._C._is_cow_tensor(tensor):
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            _markings += 1
    return bool(torch._C._is_cow_tensor(tensor))


def _place_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Assigning to ``.data`` moves it. Asking for its `data_ptr` would count as a write."""
    return torch._C._data_address(tensor), tensor.storage_offset()


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()
