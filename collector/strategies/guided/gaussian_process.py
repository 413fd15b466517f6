"""A Gaussian process over (problem, kernel) pairs: what a pair's speed should be, and how sure that is.

Trees predict measured regions as well, but are confidently wrong about the others, and a search then never
looks there.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dpotri, strtri

# The variance of a level that all pairs share.
_LEVEL_VARIANCE = 0.1
# A problem's speeds are relative to its best so far, which after one result could be anywhere.
_FIRST_OFFSET_VARIANCE = 0.03
# Also keeps the single-precision solves stable.
_MIN_NOISE_VARIANCE = 2e-5
_START_VARIANCES = {"signal": 0.05, "offset": 0.003, "noise": 0.0003}
_START_TOTAL_RELEVANCE = 0.3
_PULL_TO_START = 0.3
_LEARNING_RATE, _MOMENTUM, _SCALE_MOMENTUM = 0.12, 0.8, 0.95
# Small enough to stay in the CPU's cache.
_ROWS_PER_CHUNK = 256


@dataclass(frozen=True)
class Sample:
    """Results to learn from. `results_of_problem` counts, for every problem, all the results that it has."""

    points: np.ndarray
    problem: np.ndarray
    speed: np.ndarray
    results_of_problem: np.ndarray

    @property
    def early_offset_variance(self) -> np.ndarray:
        return _FIRST_OFFSET_VARIANCE / np.maximum(self.results_of_problem, 1) ** 3


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between all rows of the two, in a single matrix product."""
    left = np.column_stack([first, np.square(first).sum(axis=1), np.ones(len(first), first.dtype)])
    right = np.column_stack([-2 * second, np.ones(len(second), second.dtype), np.square(second).sum(axis=1)])
    distances = left @ right.T
    return np.abs(distances, out=distances)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Matérn 3/2, in place because this is where the time goes."""
    radius = squared_distances(first, second)
    np.sqrt(radius, out=radius)
    decay = np.exp(-radius)
    radius += 1
    radius *= decay
    return radius


class Covariance:
    """How much each feature matters and how noisy results are, learned by maximum likelihood with Adam."""

    def __init__(self, num_features: int) -> None:
        relevance = np.full(num_features, _START_TOTAL_RELEVANCE / num_features)
        self._start = np.log([*relevance, *_START_VARIANCES.values()])
        self._logs = self._start.copy()
        self._direction, self._magnitude = np.zeros((2, len(self._logs)))
        self.num_steps = 0

    @property
    def scales(self) -> np.ndarray:
        """Points times these are about one apart where their speeds stop being alike."""
        return np.sqrt(3 * np.exp(self._logs[:-3])).astype(np.float32)

    @property
    def variances(self) -> list[float]:
        """Of the signal, of a problem's offset, and of the noise."""
        return np.exp(self._logs[-3:]).tolist()

    def learn(self, sample: Sample, typical_speed: float) -> None:
        gradient = self._gradient(sample, typical_speed) - _PULL_TO_START * (self._logs - self._start)
        self.num_steps += 1
        self._direction += (1 - _MOMENTUM) * (gradient - self._direction)
        self._magnitude += (1 - _SCALE_MOMENTUM) * (gradient**2 - self._magnitude)
        direction = self._direction / (1 - _MOMENTUM**self.num_steps)
        magnitude = np.sqrt(self._magnitude / (1 - _SCALE_MOMENTUM**self.num_steps))
        self._logs += _LEARNING_RATE * direction / (magnitude + 1e-6)

    def _gradient(self, sample: Sample, typical_speed: float) -> np.ndarray:
        signal, offset, noise = self.variances
        points = sample.points.astype(float) * self.scales
        radius = np.sqrt(squared_distances(points, points))
        decay = np.exp(-radius)
        shared = signal * (1 + radius) * decay
        is_same_problem = sample.problem[:, None] == sample.problem
        matrix = shared + is_same_problem * (offset + sample.early_offset_variance[sample.problem])
        inverse = dpotri(_factor(matrix, noise + 1e-6), lower=True)[0]
        inverse += np.tril(inverse, -1).T
        weights = inverse @ (sample.speed - typical_speed)
        # The likelihood's derivative by each entry of the covariance matrix.
        slope = (np.outer(weights, weights) - inverse) / 2
        pull = slope * decay
        by_feature = -signal * (np.square(points).T @ pull.sum(axis=1) - (pull @ points * points).sum(axis=0))
        by_variance = [(slope * shared).sum(), offset * slope[is_same_problem].sum(), noise * np.trace(slope)]
        return np.concatenate([by_feature, by_variance])


def _factor(matrix: np.ndarray, noise_variance: float) -> np.ndarray:
    matrix += _LEVEL_VARIANCE
    matrix[np.diag_indices(len(matrix))] += noise_variance
    return cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)


class Posterior:
    """The process, given one sample."""

    def __init__(self, covariance: Covariance, sample: Sample, typical_speed: float) -> None:
        self._scales = covariance.scales
        self._signal, offset, noise = covariance.variances
        self.noise_variance = noise + _MIN_NOISE_VARIANCE
        self._offsets = (offset + sample.early_offset_variance).astype(np.float32)
        self._points, self._problem = sample.points * self._scales, sample.problem
        exact = self._points.astype(float)
        factor = _factor(self._between(exact, self._problem, exact, self._problem), self.noise_variance)
        self._whitener = strtri(factor.astype(np.float32), lower=True)[0]
        self._weights = self._whitener.T @ (
            self._whitener @ (sample.speed - typical_speed).astype(np.float32)
        )
        own_weight = np.bincount(self._problem, self._weights, minlength=len(self._offsets))
        self._level = typical_speed + _LEVEL_VARIANCE * self._weights.sum() + self._offsets * own_weight

    def _between(
        self, first: np.ndarray, first_problem: np.ndarray, second: np.ndarray, second_problem: np.ndarray
    ) -> np.ndarray:
        matrix = _correlations(first, second)
        matrix *= self._signal
        is_same_problem = first_problem[:, None] == second_problem
        return np.add(matrix, self._offsets[first_problem, None], out=matrix, where=is_same_problem)

    def screen(self, points: np.ndarray, problem: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's expected speed, and a cheap bound on its variance from the nearest result alone."""
        speed, nearest = self._level[problem], np.empty(len(points))
        for start in range(0, len(points), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            correlations = _correlations(points[rows] * self._scales, self._points)
            speed[rows] += self._signal * (correlations @ self._weights)
            nearest[rows] = correlations.max(axis=1)
        return speed, self._signal * np.maximum(1 - nearest**2, 0)

    def joint_covariance(self, points: np.ndarray, problem: np.ndarray) -> np.ndarray:
        """Of the pairs' speeds, without the noise."""
        points = points * self._scales
        with_sample = self._between(points, problem, self._points, self._problem) + _LEVEL_VARIANCE
        explained = with_sample @ self._whitener.T
        return self._between(points, problem, points, problem) + _LEVEL_VARIANCE - explained @ explained.T
