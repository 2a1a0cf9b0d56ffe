"""A Gaussian process that predicts a point's speed from its decisions alone.

MetaSchedule's cost model needs a replay and a feature extraction for each prediction, and 100
trials before it predicts at all. This one is of use from a dozen trials, and ranks a whole
neighbourhood in the time of one replay.
"""

import numpy as np

_LENGTH_SCALES = (2.0, 4.0, 8.0, 16.0, 32.0)
_NOISE = 0.03  # as a share of the variance that the features explain
_BOLDNESS = 0.7  # how much of the posterior's spread goes into a draw
_DRAWS = 16


class Surrogate:
    """Fit to `speeds`, as shares of the best. The last feature is also a linear trend."""

    def __init__(self, features: np.ndarray, speeds: np.ndarray) -> None:
        self._features = features
        self._mean = float(speeds.mean())
        self._trend_centre = float(features[:, -1].mean())
        self._scale, self._factor, self._weights, self._variance = min(
            (self._fit(scale, speeds - self._mean) for scale in _LENGTH_SCALES),
            key=lambda fit: np.log(np.diag(fit[1])).sum() + len(speeds) / 2 * np.log(fit[3]),
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._mean + self._kernel(features, self._features, self._scale) @ self._weights

    def rank(self, features: np.ndarray, rng: np.random.Generator) -> list[int]:
        """Order points by Thompson sampling, so that a batch does not bet on one idea."""
        cross = self._kernel(self._features, features, self._scale)
        explained = np.linalg.solve(self._factor, cross)
        covariance = self._kernel(features, features, self._scale) - explained.T @ explained
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(features)))
        spread = _BOLDNESS * np.sqrt(self._variance) * root
        draws = (cross.T @ self._weights)[:, None] + spread @ rng.normal(
            size=(len(features), _DRAWS)
        )
        order = []
        for turn in range(len(features)):
            order.append(int(draws[:, turn % _DRAWS].argmax()))
            draws[order[-1]] = -np.inf
        return order

    def _fit(
        self, scale: float, targets: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray, float]:
        kernel = self._kernel(self._features, self._features, scale)
        factor = np.linalg.cholesky(kernel + _NOISE * np.eye(len(targets)))
        weights = np.linalg.solve(factor.T, np.linalg.solve(factor, targets))
        return scale, factor, weights, max(float(targets @ weights) / len(targets), 1e-4)

    def _kernel(self, first: np.ndarray, second: np.ndarray, scale: float) -> np.ndarray:
        trend = np.outer(first[:, -1] - self._trend_centre, second[:, -1] - self._trend_centre)
        return np.exp(-np.abs(first[:, None] - second).sum(axis=-1) / scale) + trend
