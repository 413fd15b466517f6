"""From paths to timings, whatever their format, without touching a database."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerneloracle.schema.errors import OracleError
from kerneloracle.schema.formats import canonical
from kerneloracle.schema.formats.aiter import read as aiter
from kerneloracle.schema.formats.reading.attempts import Attempts
from kerneloracle.schema.formats.reading.audit import audit
from kerneloracle.schema.formats.reading.delimited import find_header, read_delimited
from kerneloracle.schema.formats.reading.devices import Assumed
from kerneloracle.schema.formats.reading.notes import Note
from kerneloracle.schema.formats.reading.source import Source, UnrecognisedFileError, files_under, open_source
from kerneloracle.schema.formats.reading.table import Table
from kerneloracle.schema.records import digest
from kerneloracle.schema.store.columns import Columns, num_rows, take
from kerneloracle.schema.timings import Timings


@dataclass(frozen=True)
class ResultFile:
    """One `Timings` for each environment: in `candidates` if the losers are there too, else in `winners`."""

    path: Path
    format: str
    # Covers the environments too: the same bytes, said to come from another stack, are other results.
    content_hash: str
    candidates: list[Timings]
    winners: list[Timings]
    findings: list[Note]
    line_word: str

    @property
    def timings(self) -> list[Timings]:
        return self.candidates + self.winners

    def notes(self, max_ranges: int | None = 10) -> list[str]:
        return [f"{self.path}: {note.describe(self.line_word, max_ranges)}." for note in self.findings]


@dataclass(frozen=True)
class Results:
    files: list[ResultFile]
    # Why files in a folder were passed over.
    skipped: list[str]
    # Filled only with `keep_going`.
    errors: list[str]

    def notes(self, max_ranges: int | None = 10) -> list[str]:
        return self.skipped + [note for file in self.files for note in file.notes(max_ranges)]


def read_results(
    paths: Sequence[Path], assumed: Assumed | None = None, *, keep_going: bool = False
) -> Results:
    """`paths` are files, packed with gzip or not, and folders, in which other kinds of file are passed over."""
    results = Results([], [], [])
    for path, is_named in _expand(paths):
        try:
            results.files.append(read_result_file(path, assumed or Assumed()))
        except OracleError as error:
            if isinstance(error, UnrecognisedFileError) and not is_named:
                results.skipped.append(f"Skipped: {error}")
            elif keep_going:
                results.errors.append(str(error))
            else:
                raise
    if not results.files and not results.errors:
        raise OracleError(f"There are no result files in {', '.join(map(str, paths))}. Check the path.")
    return results


def _expand(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    for path in map(Path, paths):
        yield from ((file, False) for file in files_under(path)) if path.is_dir() else [(path, True)]


def read_result_file(path: Path, assumed: Assumed) -> ResultFile:
    source = open_source(path)
    attempts = _read(source, assumed)
    audit(attempts)
    rows = attempts.rows
    if not num_rows(rows):
        attempts.notes.append(Note("it has no results"))
    del rows["line"]
    is_winner_only = rows.pop("is_winner_only")
    identity = hashlib.sha256(source.data).hexdigest(), attempts.format, *map(repr, attempts.environments)
    candidates, winners = (_by_environment(attempts, chosen) for chosen in (~is_winner_only, is_winner_only))
    return ResultFile(
        path, attempts.format, digest(*identity), candidates, winners, attempts.notes, source.line_word
    )


def _read(source: Source, assumed: Assumed) -> Attempts:
    if source.is_parquet:
        from kerneloracle.schema.formats.reading.parquet import read_parquet

        return _read_table(read_parquet(source), assumed)
    if header := find_header(source, _is_header):
        return _read_table(read_delimited(source, header, _is_header), assumed)
    raise _unrecognised(source)


def _is_header(keys: Set[str]) -> bool:
    return aiter.is_header(keys) or canonical.is_header(keys)


def _read_table(table: Table, assumed: Assumed) -> Attempts:
    if aiter.is_header(table.columns.keys()):
        return aiter.read_aiter(table, assumed)
    if canonical.is_header(table.columns.keys()):
        return canonical.read_canonical(table, assumed)
    raise _unrecognised(table.source)


def _unrecognised(source: Source) -> UnrecognisedFileError:
    return UnrecognisedFileError(f"{source.path} holds no results in a known format.")


def _by_environment(attempts: Attempts, is_chosen: np.ndarray) -> list[Timings]:
    timings = []
    for index, environment in enumerate(attempts.environments):
        is_here = is_chosen & (attempts.rows["environment"] == index)
        if is_here.any():
            rows = dict(attempts.rows) if is_here.all() else take(attempts.rows, is_here)
            del rows["environment"]
            problems, kernels = (
                _used(attempts.problems, rows, "problem"),
                _used(attempts.kernels, rows, "kernel"),
            )
            timings.append(Timings(environment, problems, kernels, rows))
    return timings


def _used(records: Sequence[Any], rows: Columns, name: str) -> list[Any]:
    """The records that the rows refer to, with the rows renumbered to match."""
    is_used = np.bincount(rows[name], minlength=len(records)) > 0
    rows[name] = (np.cumsum(is_used) - 1)[rows[name]]
    return [records[index] for index in np.flatnonzero(is_used).tolist()]
