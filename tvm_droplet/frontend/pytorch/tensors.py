"""Between tensors and arrays. PyTorch and NumPy do not know each other's bfloat16."""

import numpy as np
import torch

from .steps import step


def array_of(value: object) -> np.ndarray:
    with step("turn a tensor into an array"):
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        if value.dtype != torch.bfloat16:
            return value.numpy(force=True)
        import ml_dtypes

        return value.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """A copy."""
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)
