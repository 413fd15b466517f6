"""The tables and the four views."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_LATENCY_RULE = """
(status = 'ok' AND latency_us IS NOT NULL AND latency_us > 0 AND latency_us < 1e300)
OR (latency_us IS NULL AND (status = 'unsupported' OR status = 'compile_error' OR status = 'wrong_result'
OR status = 'crashed' OR status = 'timeout' OR status = 'out_of_memory' OR status = 'pruned'
OR status = 'error'))"""

# In every view `r` has the kernel and its time, and `s` is the problem's row of standings.
_SHARED_COLUMNS = """
    r.environment_id, d.arch, d.num_cus, NULLIF(d.product, '') AS product, e.stack, e.timing, e.origin,
    r.problem_id, p.op, p.dtype, p.dtype_b, p.dtype_out, p.layout, p.variant, p.batch, p.m, p.n, p.k, p.dims,
    r.kernel_id, kernel.family, kernel.name AS kernel_name, kernel.params, r.latency_us, r.spread_pct,
    p.flops / r.latency_us / 1e6 AS tflops, p.bytes_moved / r.latency_us / 1e3 AS bandwidth_gb_s,
    100 * {s}.roofline_us / r.latency_us AS roofline_pct,
    COALESCE(r.latency_us < {s}.roofline_us, FALSE) AS is_beyond_roofline, kernel.is_baseline"""

_SHARED_JOINS = """
    JOIN environments e ON e.id = r.environment_id
    JOIN devices d ON d.id = e.device_id
    JOIN problems p ON p.id = r.problem_id
    JOIN kernels kernel ON kernel.id = r.kernel_id"""

# SQLite keeps the order of a CROSS JOIN. Starting from the standings, a filter on the shape or device
# picks its problems first and reads only their results.
_RESULTS = f"""
SELECT {_SHARED_COLUMNS.format(s="s")}, r.status, {{columns}}
FROM standings s
    JOIN environments e ON e.id = s.environment_id
    JOIN devices d ON d.id = e.device_id
    JOIN problems p ON p.id = s.problem_id
    CROSS JOIN pair_results r
    CROSS JOIN kernels kernel
WHERE r.environment_id = s.environment_id AND r.problem_id = s.problem_id AND kernel.id = r.kernel_id"""

_WINNERS = f"""
SELECT {_SHARED_COLUMNS.format(s="r")},
    (SELECT name FROM kernels WHERE id = r.runner_up_id) AS runner_up,
    100 * (r.runner_up_latency_us / r.latency_us - 1) AS margin_pct, r.is_tie, r.num_kernels,
    CASE WHEN NOT r.is_winner_only THEN (
        SELECT CAST(100 AS DOUBLE PRECISION) * r.num_kernels / CASE
            WHEN SUM(space.num_kernels) > r.num_kernels + r.num_pruned THEN SUM(space.num_kernels)
            ELSE r.num_kernels + r.num_pruned END
        FROM spaces space WHERE space.environment_id = r.environment_id AND space.problem_id = r.problem_id
    ) END AS coverage_pct,
    r.is_winner_only{{columns}}
FROM standings r {_SHARED_JOINS}"""

_NEWER_STACK = """
    SELECT 1 FROM environments newer JOIN standings later ON later.environment_id = newer.id
    WHERE newer.device_id = e.device_id AND newer.timing = e.timing AND newer.origin = e.origin
        AND newer.id > e.id"""

_VIEWS = {
    "results": _RESULTS.format(columns="r.attempts, r.is_flaky"),
    "failures": _RESULTS.format(columns="r.error") + " AND r.status <> 'ok'",
    "oracle_history": _WINNERS.format(columns=""),
    "oracle_best": _WINNERS.format(columns=f", EXISTS ({_NEWER_STACK}) AS is_stale")
    + f" WHERE NOT EXISTS ({_NEWER_STACK} AND later.problem_id = r.problem_id"
    + " AND later.kernel_id IS NOT NULL)",
}


def _id() -> sa.Column[int]:
    return sa.Column("id", sa.Integer, primary_key=True)


def _keys(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.Integer, primary_key=True, autoincrement=False) for name in names]


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _defaulted(kind: Any, default: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, server_default=default) for name in names]


def _flags(*names: str) -> list[sa.Column[Any]]:
    return _defaulted(sa.Boolean, sa.false(), *names)


def _counts(*names: str) -> list[sa.Column[Any]]:
    return _defaulted(sa.BigInteger, sa.text("0"), *names)


def _times(*names: str) -> list[sa.Column[Any]]:
    return _defaulted(sa.DateTime(timezone=True), sa.func.current_timestamp(), *names)


def upgrade() -> None:
    _create_catalog()
    _create_results()
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")


def _create_catalog() -> None:
    op.create_table(
        "devices",
        _id(),
        *_required(sa.Text, "arch"),
        *_required(sa.Integer, "num_cus"),
        *_required(sa.Text, "product"),
        sa.UniqueConstraint("arch", "num_cus", "product", name="devices_identity"),
    )
    op.create_table(
        "environments",
        _id(),
        sa.Column("device_id", sa.Integer, sa.ForeignKey("devices.id"), nullable=False),
        *_required(sa.Text, "timing", "origin", "stack"),
        *_times("created_at"),
        sa.UniqueConstraint("device_id", "timing", "origin", "stack", name="environments_identity"),
    )
    op.create_table(
        "cards",
        _id(),
        *_required(sa.Text, "host", "hardware_id"),
        sa.UniqueConstraint("host", "hardware_id", name="cards_identity"),
    )
    op.create_table(
        "problems",
        _id(),
        *_required(sa.Text, "digest", "op", "dtype", "dtype_b", "dtype_out", "layout", "variant", "dims"),
        *_optional(sa.BigInteger, "batch", "m", "n", "k"),
        *_optional(sa.Double, "flops", "bytes_moved", "call_count"),
        sa.UniqueConstraint("digest", name="problems_identity"),
    )
    op.create_index("problems_by_shape", "problems", ["m", "n", "k"])
    op.create_table(
        "kernels",
        _id(),
        *_required(sa.Text, "lineage", "source_hash", "family", "name", "params", "requirements"),
        *_flags("is_baseline"),
        sa.UniqueConstraint("lineage", "source_hash", name="kernels_identity"),
    )
    op.create_table(
        "runs",
        _id(),
        *_required(sa.Text, "kind", "command", "state"),
        *_times("started_at", "heartbeat_at"),
        *_counts("planned_pairs", "done_pairs", "last_commit", "last_attempt"),
        *_flags("is_winner_only"),
        *_optional(sa.Text, "content_hash", "details"),
    )


def _create_results() -> None:
    op.create_table(
        "measurements",
        *_keys("environment_id", "problem_id", "kernel_id"),
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        *_required(sa.Integer, "run_id"),
        *_defaulted(sa.Text, "search", "purpose"),
        *_counts("final_round"),
        *_flags("is_void"),
        *_required(sa.Text, "status"),
        *_optional(sa.Double, "latency_us", "spread_pct", "max_error"),
        *_optional(sa.Integer, "card_id"),
        *_optional(sa.Text, "samples_us", "error", "details"),
        sa.CheckConstraint(_LATENCY_RULE, name="measurements_latency"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "pair_results",
        *_keys("environment_id", "problem_id", "kernel_id"),
        *_required(sa.Text, "status"),
        *_optional(sa.Double, "latency_us", "spread_pct"),
        *_defaulted(sa.BigInteger, sa.text("1"), "attempts"),
        *_flags("is_flaky", "is_winner_only"),
        *_required(sa.BigInteger, "last_attempt"),
        *_counts("final_round"),
        *_optional(sa.Text, "error"),
        sa.CheckConstraint(_LATENCY_RULE, name="pair_results_latency"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "standings",
        *_keys("environment_id", "problem_id"),
        *_optional(sa.Integer, "kernel_id"),
        *_optional(sa.Double, "latency_us", "spread_pct"),
        *_optional(sa.Integer, "runner_up_id"),
        *_optional(sa.Double, "runner_up_latency_us", "runner_up_spread_pct"),
        *_flags("is_tie"),
        *_counts("num_kernels", "num_pruned"),
        *_flags("is_winner_only", "has_exceptions"),
        *_optional(sa.Double, "roofline_us"),
        sqlite_with_rowid=False,
    )
    op.create_index("standings_by_problem", "standings", ["problem_id"])
    op.create_table(
        "spaces",
        *_keys("environment_id", "problem_id"),
        sa.Column("family", sa.Text, primary_key=True),
        *_required(sa.Integer, "num_kernels"),
        sqlite_with_rowid=False,
    )
