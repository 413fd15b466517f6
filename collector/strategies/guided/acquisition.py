"""Choosing a batch of pairs by expected gain, so that no two of them ask the same question."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

# Choices beyond this many are ranked in one go: each costs a pass over all the earlier ones.
_MAX_CAREFUL_CHOICES = 100
# What the model cannot explain has long tails, and near the top that is where the winners hide.
_NOISE_FACTOR = 4.0
# When nothing promises a gain, this leaves the choice to worth and speed.
_LEAST_GAIN = 1e-6


@dataclass(frozen=True)
class Forecast:
    """Candidate pairs, with speeds relative to each problem's best so far. `worth` scales their gains."""

    problem: np.ndarray
    speed: np.ndarray
    covariance: np.ndarray
    noise_variance: float
    worth: np.ndarray


@dataclass(frozen=True)
class Batch:
    """Indexes into a forecast, best first. `lasting_gain` leaves out what would be mere noise."""

    chosen: np.ndarray
    priority: np.ndarray
    lasting_gain: np.ndarray


def expected_gain(lead: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The mean of max(0, x), where x is normal around `lead`."""
    spread = np.sqrt(variance)
    z = lead / spread
    return lead * ndtr(z) + spread * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def choose_batch(forecast: Forecast, size: int) -> Batch:
    """After each choice, the others are judged as if it had been measured and had met its forecast."""
    size = min(size, len(forecast.speed))
    lead = forecast.speed - 1
    variance = np.maximum(np.diag(forecast.covariance), 1e-7).astype(float)
    explained = np.zeros((min(size, _MAX_CAREFUL_CHOICES), len(lead)))
    chosen, priorities, leads, variances = np.empty(size, int), *np.empty((3, size))
    for step in range(size):
        if step <= len(explained):
            gain = expected_gain(lead, variance + _NOISE_FACTOR * forecast.noise_variance)
            priority = forecast.worth * (gain + _LEAST_GAIN * np.maximum(forecast.speed, 0.01))
        priority[chosen[:step]] = -1
        chosen[step] = best = priority.argmax()
        priorities[step], leads[step], variances[step] = priority[best], lead[best], variance[best]
        if step < len(explained):
            left = forecast.covariance[best] - explained[:step, best] @ explained[:step]
            explained[step] = left / math.sqrt(variance[best] + forecast.noise_variance)
            variance = np.maximum(variance - explained[step] ** 2, 1e-7)
            lead = lead - max(lead[best], 0) * (forecast.problem == forecast.problem[best])
    return Batch(chosen, np.minimum.accumulate(priorities), expected_gain(leads, variances))
