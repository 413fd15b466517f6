"""Recorded timings in memory: what every reader of a results file returns, and what an import stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import Connection

from kerneloracle.schema.records import Environment, Kernel, Problem
from kerneloracle.schema.store import catalog
from kerneloracle.schema.store.append import append_measurements
from kerneloracle.schema.store.columns import Columns


@dataclass(frozen=True)
class Timings:
    """One row an attempt, all from one environment.

    `rows` has `problem` and `kernel` (indexes into the two lists), `status` (objects) and `latency_us`
    (NaN unless ok). It may have `spread_pct`, `max_error`, `error` and `details` (JSON text).
    """

    environment: Environment
    problems: Sequence[Problem]
    kernels: Sequence[Kernel]
    rows: Columns


def store_timings(connection: Connection, run_id: int, timings: Timings) -> None:
    rows = dict(timings.rows)
    rows["problem_id"] = catalog.problem_ids(connection, timings.problems)[rows.pop("problem")]
    rows["kernel_id"] = catalog.kernel_ids(connection, timings.kernels)[rows.pop("kernel")]
    rows["environment_id"] = np.full(
        len(rows["status"]), catalog.environment_id(connection, timings.environment)
    )
    append_measurements(connection, run_id, rows)
