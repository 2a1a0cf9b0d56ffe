"""Seeded weights that keep the activations of a deep network in range."""

import math
from collections.abc import Sequence

import numpy as np

#: The scale of a branch, where those of many blocks add up.
RESIDUAL_GAIN = 0.4


class Weights:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def kernel(self, shape: Sequence[int]) -> np.ndarray:
        """Weights, outputs first, that keep the variance through a ReLU (He et al., 2015)."""
        return self.around(0.0, math.sqrt(6 / math.prod(shape[1:])), shape)

    def scale(self, shape: Sequence[int], gain: float = 1.0) -> np.ndarray:
        return self.around(gain, 0.1, shape)

    def shift(self, shape: Sequence[int]) -> np.ndarray:
        return self.around(0.0, 0.1, shape)

    def around(self, centre: float, radius: float, shape: Sequence[int]) -> np.ndarray:
        values = self._generator.random(tuple(shape), dtype=np.float32)
        values *= 2 * radius
        values += centre - radius
        return values
