"""What `--budget` allows: a share of the pairs, a count, or a time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from kerneloracle.schema.errors import UsageError

_NUMBER = r"(?:\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = rf"({_NUMBER}) ?(s|m|h|d)(?:(?<=m)in)? ?"


@dataclass(frozen=True)
class Budget:
    """At most one limit is set. The share is exact, so that 29% of 100 pairs is 29 and not 28."""

    text: str = ""
    share: Fraction | None = None
    count: int | None = None
    seconds: float | None = None

    def pairs_of(self, num_pairs: int) -> int | None:
        """None unless the budget is in pairs."""
        return self.count if self.share is None else math.floor(self.share * num_pairs)


def parse_budget(text: str | None) -> Budget:
    if text is None:
        return Budget()
    text = text.strip()
    if share := re.fullmatch(rf"({_NUMBER}) ?%", text):
        if 0 < Fraction(share[1]) <= 100:
            return Budget(text, share=Fraction(share[1]) / 100)
    elif re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", text):
        if count := int(re.sub("[,_]", "", text)):
            return Budget(text, count=count)
    elif re.fullmatch(f"(?:{_DURATION})+", text):
        parts = re.findall(_DURATION, text)
        if seconds := sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in parts):
            return Budget(text, seconds=seconds)
    raise UsageError(
        f"--budget {text!r} is not a budget. Give a share of the pairs above 0 and up to 100% (2%), "
        "a whole number of pairs (5000) or a time (90s, 30m, 1h30m)."
    )
