"""What a task's past says about its next seconds of tuning (Zhang et al., ICLR 2021).

The best speed so far is taken to follow ``a / (1 + (x / e^b)^c)`` over tuning time x. Speeds are
shares of the task's present best, so `a` is how much faster it can still become.
"""

from collections.abc import Sequence

import numpy as np

JUMP = 1.2  # a gain this large means a new region of the space, with a curve of its own

_WALKERS, _STEPS, _SAMPLES = 10, 200, 200
_NOISE = 0.02
_MOST_POINTS = 16
_STEEPEST, _FLATTEST = -4.0, -0.3


def log_power(parameters: np.ndarray, secs: np.ndarray) -> np.ndarray:
    """One row of speeds for each row of (a, b, c)."""
    a, b, c = np.atleast_2d(parameters).T[:, :, None]
    return a / (1 + np.exp(np.minimum(c * (np.log(secs) - b), 50)))


def last_segment(speeds: Sequence[float]) -> int:
    """The index of the point after the last jump."""
    return max((i for i in range(1, len(speeds)) if speeds[i] > JUMP * speeds[i - 1]), default=0)


class Belief:
    """The posterior over a task's curve, from the time spent and the best speed after each batch.

    `headroom` is the most that the present best could be multiplied by, given the machine's peak.
    """

    def __init__(
        self,
        secs: Sequence[float],
        speeds: Sequence[float],
        headroom: float,
        rng: np.random.Generator,
    ) -> None:
        kept = np.linspace(last_segment(speeds), len(speeds) - 1, _MOST_POINTS).round().astype(int)
        self._secs = np.maximum(np.take(secs, np.unique(kept)), 1e-3)
        self._speeds = np.take(speeds, np.unique(kept)) / speeds[-1]
        now = np.log(self._secs[-1])
        self._low = np.array([1.0, now - 8, _STEEPEST])
        self._high = np.array([max(headroom, 1.02), now + 2, _FLATTEST])
        self._samples = self._sample(self._least_squares(), rng)

    def forecast(self, secs_ahead: float) -> np.ndarray:
        """Draws of the speed after that much more tuning, as multiples of the present best."""
        now, later = log_power(self._samples, self._secs[-1] + np.array([0.0, secs_ahead])).T
        return later / now  # anchored at the best seen, so no draw lies under it

    def expected_improvement(self, secs_ahead: float) -> float:
        """The expected fall in latency, as a share of the present one."""
        return float(np.mean(1 - 1 / self.forecast(secs_ahead)))

    def _residuals(self, parameters: np.ndarray) -> np.ndarray:
        return (log_power(parameters, self._secs) - self._speeds) / _NOISE

    def _log_posterior(self, parameters: np.ndarray) -> np.ndarray:
        inside = ((parameters >= self._low) & (parameters <= self._high)).all(axis=1)
        return np.where(inside, -0.5 * (self._residuals(parameters) ** 2).sum(axis=1), -np.inf)

    def _least_squares(self) -> np.ndarray:
        from scipy.optimize import least_squares

        guess = self._low + (self._high - self._low) * np.array([0.2, 0.6, 0.8])
        bounds = self._low, self._high
        return least_squares(lambda p: self._residuals(p)[0], guess, bounds=bounds, max_nfev=30).x

    def _sample(self, fit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        import emcee

        span = self._high - self._low
        centre = np.clip(fit, self._low + 0.02 * span, self._high - 0.02 * span)
        ball = centre + 0.02 * span * rng.uniform(-1, 1, (_WALKERS, 3))
        seed = np.random.RandomState(rng.integers(2**31)).get_state()
        sampler = emcee.EnsembleSampler(_WALKERS, 3, self._log_posterior, vectorize=True)
        sampler.run_mcmc(emcee.State(ball, random_state=seed), _STEPS)
        chain = sampler.get_chain(discard=_STEPS // 2, flat=True)
        return chain[rng.choice(len(chain), _SAMPLES, replace=False)]
