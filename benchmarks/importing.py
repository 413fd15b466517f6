"""Importing mi350x_bf16, beside the bare insertion of as many rows.

The import is the whole `collector import` command, start-up included. The baseline writes three columns
into a table with a primary key and one index: `executemany` on SQLite in WAL mode, `COPY` on PostgreSQL.
"""

import os
import random
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.support import BIN, argument_parser, report, seconds, timing_files
from tests.support.postgres import PostgresServer

TABLE = "CREATE TABLE bare (problem integer, kernel integer, latency float, PRIMARY KEY (problem, kernel))"
INDEX = "CREATE INDEX bare_by_latency ON bare (problem, latency)"
KERNELS_PER_PROBLEM = 7_000
MAX_RATIO, MAX_MEMORY_GB = 3, 2


def bare_rows(length):
    generator = random.Random(0)
    return [(*divmod(row, KERNELS_PER_PROBLEM), generator.random()) for row in range(length)]


def bare_sqlite(path, rows):
    connection = sqlite3.connect(path)
    for statement in ("PRAGMA journal_mode = WAL", TABLE, INDEX):
        connection.execute(statement)
    connection.executemany("INSERT INTO bare VALUES (?, ?, ?)", rows)
    connection.commit()
    connection.close()


def bare_postgresql(url, rows):
    import psycopg

    with psycopg.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(TABLE)
        cursor.execute(INDEX)
        with cursor.copy("COPY bare FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


def run_import(files, database):
    """Seconds, and the peak memory in GB."""
    started = time.perf_counter()
    command = [BIN / "collector", "import", *files, "--db", database]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The import failed. To see why, run: {' '.join(map(str, command))}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def compare(name, bare, new_database, files, rows, repeats):
    """The best of a few turns each, since a busy machine only ever adds time."""
    turns = [
        (seconds(bare, new_database(), rows), *run_import(files, new_database())) for _ in range(repeats)
    ]
    bare_times_s, import_times_s, memories_gb = zip(*turns, strict=True)
    bare_s, import_s, memory_gb = min(bare_times_s), min(import_times_s), max(memories_gb)
    figure = f"{import_s:.1f} s beside {bare_s:.1f} s, {import_s / bare_s:.1f}x"
    report(
        f"{name}: import of {len(rows):,} rows",
        figure,
        f"within {MAX_RATIO}x",
        import_s <= MAX_RATIO * bare_s,
    )
    report(
        f"{name}: peak memory", f"{memory_gb:.2f} GB", f"under {MAX_MEMORY_GB} GB", memory_gb < MAX_MEMORY_GB
    )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    files = timing_files(arguments.data, "mi350x_bf16")
    rows = bare_rows(sum(pq.read_metadata(file).num_rows for file in files))
    with tempfile.TemporaryDirectory() as folder:

        def new_file():
            return Path(tempfile.mkdtemp(dir=folder), "results.db")

        compare("SQLite", bare_sqlite, new_file, files, rows, arguments.repeats)
    if not PostgresServer.is_installed():
        print("Skipped PostgreSQL: it is not installed.")
        return
    with PostgresServer() as server:
        compare("PostgreSQL", bare_postgresql, server.new_database, files, rows, arguments.repeats)


if __name__ == "__main__":
    main()
