"""Which untried points promise most, by a Gaussian process over their features."""

from collections.abc import Iterator, Sequence

import numpy as np

from .axes import Features

_ROUGHNESS = 0.05  # the share of the speeds' variance that no feature explains
_OPTIMISM = 1.5, 4.0  # in standard deviations, by turns: to refine, and to look further
_USUAL_LOG_SCALE, _FITTING_STEPS = -1.5, 16


def by_promise(
    tried: Sequence[Features], speeds: Sequence[float], untried: Sequence[Features]
) -> Iterator[int]:
    """Indices into `untried`. Each counts as measured for the next, so that a batch is varied."""
    keys = list(dict.fromkeys(key for row in (*tried, *untried) for key in row))
    table = np.array([[row.get(key, 0.0) for key in keys] for row in (*tried, *untried)])
    y = (np.array(speeds) - np.mean(speeds)) / (np.std(speeds) + 1e-9)
    x, pool = np.split(table * _fitted_scales(table[: len(y)], y), [len(y)])
    root = np.linalg.cholesky(_likeness(x, x)[0] + _ROUGHNESS * np.eye(len(y)))
    explained = np.linalg.solve(root, _likeness(x, pool)[0])
    mean, variance = np.linalg.solve(root, y) @ explained, 1 - (explained**2).sum(0)
    for turn in range(len(untried)):
        yield (best := int(np.argmax(mean + _OPTIMISM[turn % 2] * np.sqrt(variance.clip(0)))))
        row = _likeness(pool[[best]], pool)[0][0] - explained[:, best] @ explained
        row /= np.sqrt(variance[best] + _ROUGHNESS)
        explained, variance, mean[best] = np.vstack([explained, row]), variance - row**2, -np.inf


def _likeness(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matern's covariance of order 3/2 between their rows, and its exponential factor."""
    distance = np.sqrt(((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T).clip(0))
    return (1 + distance) * np.exp(-distance), np.exp(-distance)


def _fitted_scales(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How much each feature matters: shrinking steps up the likelihood, with a weak prior."""
    logs = np.full(x.shape[1], _USUAL_LOG_SCALE)
    for step in range(_FITTING_STEPS):
        covariance, decay = _likeness(z := x * np.exp(logs), z)
        inverse = np.linalg.inv(covariance + _ROUGHNESS * np.eye(len(y)))
        weights = (np.outer(inverse @ y, inverse @ y) - inverse) * decay
        slope = (z * (weights @ z)).sum(0) - weights.sum(1) @ z**2 - (logs - _USUAL_LOG_SCALE)
        logs += 0.5 * 0.85**step * np.sign(slope)
    return np.exp(logs)
