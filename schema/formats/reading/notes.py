"""What a reader has to say about a file that it could read all the same."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from kerneloracle.schema.text import plural


@dataclass(frozen=True)
class Note:
    """With `lines`, the text goes on from "3 rows"."""

    text: str
    lines: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def describe(self, line_word: str, max_ranges: int | None = 10) -> str:
        if not len(self.lines):
            return self.text
        lines = np.unique(self.lines)
        starts = np.flatnonzero(np.diff(lines, prepend=lines[0] - 2) > 1)
        ends = np.append(starts[1:], len(lines))[:max_ranges]
        ranges = [
            str(first) if first == last else f"{first}-{last}"
            for first, last in zip(lines[starts[:max_ranges]].tolist(), lines[ends - 1].tolist(), strict=True)
        ]
        rest = f" and {len(lines) - ends[-1]:,} more" if ends[-1] < len(lines) else ""
        place = line_word if len(lines) == 1 else f"{line_word}s"
        return f"{plural(len(self.lines), 'row')} {self.text}: {place} {', '.join(ranges)}{rest}"


def torn_line_note(line: int) -> Note:
    return Note("left unfinished, as by an interrupted run, and skipped", np.array([line]))
