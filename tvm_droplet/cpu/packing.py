"""Weights in the order in which the inner loops read them."""

import numpy as np


def in_strips(weights: np.ndarray, lanes: int, planes: int = 0) -> np.ndarray:
    """The last axis in strips as wide as a vector, which come first but for some `planes`."""
    if spare := -weights.shape[-1] % lanes:
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, spare)])
    return np.moveaxis(weights.reshape(*weights.shape[:-1], -1, lanes), -2, planes)
