"""What examples show of a layer's input, and how that helps the layer to bear bytes."""

from typing import NamedTuple

import numpy as np

_MOST_EXCESS = 1e6


class Channels(NamedTuple):
    #: With these, the part of the weights' rounding that is the same in every row can be undone.
    means: np.ndarray
    #: The root of each one's mean square.
    loudness: np.ndarray

    @staticmethod
    def of(counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> "Channels":
        """One that had no value, or one that was not finite, counts as silent."""
        is_heard, counts = np.isfinite(squares), np.maximum(counts, 1)
        means, squares = (np.where(is_heard, x / counts, 0) for x in (sums, squares))
        return Channels(means, np.sqrt(squares))

    def balance(self, weights: np.ndarray) -> np.ndarray:
        """For each term a factor for its input, by whose inverse its weights grow.

        One loud channel makes the step of its whole run coarse, so it hands a part of its excess
        to its weights (Xiao et al., SmoothQuant, 2023), and the same goes the other way. The cube
        root did better than their square root, since each run has a scale already. Nothing is
        magnified for being quiet, for it need not be so on other inputs.

        The `weights` have the axes (term, column), and the terms go through the channels in turn.
        """
        peaks = np.abs(weights).reshape(-1, len(self.means), weights.shape[-1]).max(axis=0)
        peaks /= np.maximum(peaks.max(axis=0), np.finfo("float32").tiny)
        factors = np.cbrt(_excess(np.linalg.norm(peaks, axis=1)) / _excess(self.loudness))
        return np.resize(factors, len(weights)).astype("float32")


def _excess(sizes: np.ndarray) -> np.ndarray:
    """How many times the usual size each is, and at least once."""
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.clip(sizes / usual, 1, _MOST_EXCESS))
