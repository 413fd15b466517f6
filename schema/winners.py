"""Stored results read back as `Timings`, and the winners that a runtime's table is made of."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from kerneloracle.schema import tables
from kerneloracle.schema.database import Database
from kerneloracle.schema.records import Device, Environment, Kernel, Origin, Problem, Status
from kerneloracle.schema.store.bulk import select_columns
from kerneloracle.schema.store.columns import Columns, group_starts, num_rows, sort_by, take
from kerneloracle.schema.store.combine import PAIR_KEY
from kerneloracle.schema.store.ranking import drop_outranked
from kerneloracle.schema.timings import Timings
from kerneloracle.schema.views import Filters

_RESULT_COLUMNS = (
    *PAIR_KEY,
    "status",
    "latency_us",
    "spread_pct",
    "is_winner_only",
    "last_attempt",
    "final_round",
    "error",
)


class Time(NamedTuple):
    """The latency is NaN for a kernel that failed, and the spread where it is not known."""

    latency_us: float
    spread_pct: float = math.nan


@dataclass(frozen=True)
class Winner:
    """`details` are those stored with its measurement. `rivals` were tried in the same environment."""

    environment: Environment
    problem: Problem
    kernel: Kernel
    time: Time
    details: Mapping[str, Any] = field(default_factory=dict)
    rivals: Mapping[Kernel, Time] = field(default_factory=dict)


def stored_timings(connection: Connection, filters: Filters, family: str | None = None) -> list[Timings]:
    """One row a result, by kernel and then problem, for each environment from the oldest on.

    Besides the usual columns the rows have the three ids, `is_winner_only` and `is_passed_over`.
    """
    contests = (
        select(
            *tables.standings.c["environment_id", "problem_id"],
            *tables.devices.c["arch", "num_cus", "product"],
            *tables.environments.c["stack", "timing", "origin"],
            *(column for column in tables.problems.c if column.name != "id"),
        )
        .join_from(tables.standings, tables.problems, tables.problems.c.id == tables.standings.c.problem_id)
        .join(tables.environments, tables.environments.c.id == tables.standings.c.environment_id)
        .join(tables.devices)
        .subquery()
    )
    query = select(contests).where(*filters.clauses(contests)).order_by(contests.c.environment_id)
    problems_of: dict[tuple[int, Environment], dict[int, Problem]] = {}
    for row in connection.execute(query).mappings():
        device = Device(row["arch"], row["num_cus"], row["product"])
        environment = Environment(device, row["stack"], row["timing"], row["origin"])
        problems_of.setdefault((row["environment_id"], environment), {})[row["problem_id"]] = (
            Problem.from_row(row)
        )
    found = (_timings(connection, *key, problems, family) for key, problems in problems_of.items())
    return [timings for timings in found if timings is not None]


def _timings(
    connection: Connection,
    environment_id: int,
    environment: Environment,
    problems: Mapping[int, Problem],
    family: str | None,
) -> Timings | None:
    keys = {"environment_id": np.full(len(problems), environment_id), "problem_id": np.array(list(problems))}
    rows = select_columns(connection, tables.pair_results, _RESULT_COLUMNS, keys)
    kernels = _kernels(connection, np.unique(rows["kernel_id"]), family)
    rows = take(rows, np.isin(rows["kernel_id"], list(kernels)))
    if not num_rows(rows):
        return None
    rows["kernel"] = np.searchsorted(list(kernels), rows["kernel_id"])
    _, lineages = np.unique([kernel.lineage for kernel in kernels.values()], return_inverse=True)
    _, builds = np.unique(
        [f"{each.source_hash}/{each.family}" for each in kernels.values()], return_inverse=True
    )
    rows = drop_outranked(rows, lineages[rows["kernel"]], builds[rows["kernel"]])
    rows = sort_by(rows, ("kernel_id", "problem_id"))
    problem_ids, rows["problem"] = np.unique(rows["problem_id"], return_inverse=True)
    return Timings(environment, [problems[key] for key in problem_ids.tolist()], list(kernels.values()), rows)


def _kernels(connection: Connection, ids: np.ndarray, family: str | None) -> dict[int, Kernel]:
    names = ("id", "family", "name", "params", "source_hash", "requirements", "is_baseline")
    stored = sort_by(select_columns(connection, tables.kernels, names, {"id": ids}), ["id"])
    return {
        key: Kernel(own_family, name, json.loads(params), source_hash, json.loads(requirements), is_baseline)
        for key, own_family, name, params, source_hash, requirements, is_baseline in zip(
            *(values.tolist() for values in stored.values()), strict=True
        )
        if family in (None, own_family)
    }


def ranked_rows(rows: Columns) -> list[Columns]:
    """Each problem's rows, with the winner first and the failed ones last."""
    rows = sort_by(
        rows | {"is_failed": rows["status"] != Status.OK},
        ("problem", "is_failed", "is_passed_over", "latency_us", "kernel_id"),
    )
    bounds = np.append(group_starts(rows["problem"]), num_rows(rows)).tolist()
    return [
        {name: values[start:end] for name, values in rows.items()}
        for start, end in itertools.pairwise(bounds)
    ]


def find_winners(
    database: Database, filters: Filters, family: str, can_run: Callable[[Kernel], bool] = lambda kernel: True
) -> list[Winner]:
    """The family's fastest kernel that the consumer `can_run`, for each environment and problem."""
    with database.reading() as connection:
        return [
            winner
            for timings in stored_timings(connection, filters, family)
            for winner in _winners(connection, timings, can_run)
        ]


def _winners(connection: Connection, timings: Timings, can_run: Callable[[Kernel], bool]) -> Iterable[Winner]:
    is_runnable = np.array([can_run(kernel) for kernel in timings.kernels])[timings.rows["kernel"]]
    for rows in ranked_rows(take(timings.rows, is_runnable & (timings.rows["status"] != Status.PRUNED))):
        if rows["status"][0] != Status.OK:
            continue
        kernels = [timings.kernels[index] for index in rows["kernel"].tolist()]
        times = list(map(Time, rows["latency_us"].tolist(), rows["spread_pct"].tolist()))
        problem, rivals = timings.problems[rows["problem"][0]], dict(zip(kernels[1:], times[1:], strict=True))
        details = _details(connection, {name: rows[name][:1] for name in PAIR_KEY})
        yield Winner(timings.environment, problem, kernels[0], times[0], details, rivals)


def _details(connection: Connection, pair: Columns) -> dict[str, Any]:
    attempts = select_columns(connection, tables.measurements, ("id", "status", "details"), pair)
    attempts = sort_by(take(attempts, attempts["status"] == Status.OK), ["id"])
    return dict(json.loads(attempts["details"][-1] or "{}"))


def one_for_each_key(winners: Sequence[Winner], key_of: Callable[[Winner], Hashable]) -> list[Winner]:
    """Times from different environments cannot be ranked, so a rule picks: what was measured here goes
    before what was imported or replayed, then the newest environment. `winners` come oldest first."""
    by_preference = sorted(winners, key=lambda winner: -Origin.ALL.index(winner.environment.origin))
    return list({key_of(winner): winner for winner in by_preference}.values())
