"""The chance that a pair runs correctly. Trees, because failures follow sharp rules."""

from __future__ import annotations

import numpy as np

from kerneloracle.collector.strategies.guided.evidence import Evidence
from kerneloracle.collector.strategies.guided.space import Space

_MAX_ROWS = 10_000
_NUM_TREES = 30
_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.3,
    "num_leaves": 8,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "max_bin": 63,
    "lambda_l2": 0.3,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "num_threads": 1,
    "verbose": -1,
}


class FailureModel:
    def __init__(self, space: Space, evidence: Evidence, random: np.random.Generator) -> None:
        evidence = evidence.take(random.permutation(len(evidence))[:_MAX_ROWS])
        is_valid = evidence.speed > 0
        self._trees = None
        if is_valid.any() and not is_valid.all():
            import lightgbm

            rows = lightgbm.Dataset(space.points(evidence.problem, evidence.kernel), is_valid.astype(float))
            self._trees = lightgbm.train(_SETTINGS, rows, _NUM_TREES)

    def chance_valid(self, points: np.ndarray) -> np.ndarray:
        if self._trees is None or not len(points):
            return np.ones(len(points))
        return np.asarray(self._trees.predict(points, num_threads=1))
