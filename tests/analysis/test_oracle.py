import csv
import io
import json
import subprocess
import sys

import pytest

from kerneloracle.schema.records import Kernel
from tests.support.records import environment, gemm, record


@pytest.fixture
def analysis(database, db_url, cli):
    record(database, [(gemm(1), Kernel("test", "edited", source_hash="old"), 1.0)])
    attempts = [(gemm(1), "=fast", 2.0), (gemm(1), Kernel("test", "edited", source_hash="new"), 3.0)]
    attempts += [
        (gemm(1), "slow", 4.0),
        (gemm(1), "broken", "crashed"),
        (gemm(2, dtype="fp8_e4m3fnuz"), "slow", 5.0),
    ]
    record(database, [*attempts, (gemm(3), "broken", "timeout")])
    return lambda *arguments, **options: cli("analysis", *arguments, "--db", db_url, **options)


def test_filters_take_the_spellings_that_users_write(analysis):
    rows = json.loads(
        analysis(
            "oracle", "--dtype", "fp8", "--arch", "GFX942", "--op", "gemm_universal", "--format", "json"
        ).out
    )
    assert [(row["m"], row["kernel_name"], row["is_stale"]) for row in rows] == [(2, "slow", False)]


def test_top_ranks_valid_current_kernels(analysis):
    rows = json.loads(analysis("oracle", "--top", "2", "--m", "1", "--format", "json").out)
    assert [(row["rank"], row["kernel_name"], row["slower_pct"]) for row in rows] == [
        (1, "=fast", 0),
        (2, "edited", 50),
    ]
    assert "edited" in analysis("oracle", "--top", "2").out


def test_an_older_stack_can_be_asked_for(analysis, database):
    record(database, [(gemm(1), "slow", 9.0)], environment(stack="stack 2"))
    for flags, kernel in (
        ([], "slow"),
        (["--stack", "stack 1"], "=fast"),
        (["--stack", "stack 1", "--top", 1], "=fast"),
    ):
        (row,) = json.loads(analysis("oracle", "--m", "1", *flags, "--format", "json").out)
        assert row["kernel_name"] == kernel


def test_a_name_is_not_a_formula_in_csv(analysis):
    (row,) = csv.DictReader(io.StringIO(analysis("oracle", "--m", "1", "--format", "csv").out))
    assert row["kernel_name"] == "'=fast"


def test_no_match_says_what_there_is(analysis):
    assert "gfx942 gemm fp16" in analysis("oracle", "--arch", "sm90", expect=1).err


def test_a_query_keeps_percent_signs_colons_and_repeated_names(analysis):
    sql = "SELECT m, m, ':a' AS text FROM results WHERE kernel_name LIKE '%fast'"
    assert json.loads(analysis("query", sql, "--format", "json").out) == [{"m": 1, "m:1": 1, "text": ":a"}]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM measurements",
        "COMMIT; DELETE FROM measurements; SELECT 1",
        "WITH gone AS (DELETE FROM measurements RETURNING 1) SELECT * FROM gone",
        "ATTACH 'new.db' AS other",
        "PRAGMA query_only = OFF",
    ],
)
def test_a_query_cannot_write(analysis, tmp_path, sql):
    assert "read-only" in analysis("query", sql, expect=1).err
    assert analysis("query", "SELECT count(*) AS n FROM measurements", "--format", "csv").out == "n\n7\n"
    assert not (tmp_path / "new.db").exists()


def test_explain_needs_one_problem_and_covers_one_without_a_winner(analysis):
    assert "--problem-id" in analysis("explain", expect=2).err
    verdicts = [
        row["verdict"]
        for row in json.loads(analysis("explain", "--m", "1", "--format", "json").out)["kernels"]
    ]
    assert verdicts == ["winner", "50.0% slower", "100.0% slower", "crashed", "measured from an older source"]
    assert "every kernel failed" in analysis("explain", "--m", "3").out


def test_status_counts_coverage_and_causes(analysis, db_url, cli):
    status = json.loads(cli("collector", "status", "--format", "json", "--db", db_url).out)
    assert [(row["problems"], row["solved"], row["results"]) for row in status["coverage"]] == [(3, 2, 6)]
    assert [(row["status"], row["count"]) for row in status["failures"]] == [("crashed", 1), ("timeout", 1)]


@pytest.mark.parametrize("db_url", ["light.db"])
def test_help_and_oracle_import_nothing_heavy(analysis, db_url):
    script = """
import sys
from kerneloracle.analysis.commands import main as analysis
from kerneloracle.collector.commands import main as collector
for group, arguments in ((analysis, "--help"), (collector, "--help"), (analysis, "oracle --db light.db")):
    group(arguments.split(), standalone_mode=False)
print(sorted({"torch", "ray", "pandas", "numpy", "alembic"} & set(sys.modules)))
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "=fast" in printed
    assert printed.endswith("[]\n")
