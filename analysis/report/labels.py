"""Numbers and kernel names as a reader sees them."""

from __future__ import annotations

import math
from collections.abc import Iterable

_LONG_NAME = 48


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits or the whole part, and a dash for a value that is not known."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    decimals = min(max(2 - math.floor(math.log10(abs(value))), 0), 6) if value else 0
    return f"{value:,.{decimals}f}{unit}"


def percent(value: float | None) -> str:
    return figure(None) if value is None or not math.isfinite(value) else f"{value:,.1f}%"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Library kernels have names of hundreds of characters. The parts that all long names share are
    dropped."""
    shortened = {name: name for name in names}
    long_names = [name for name in shortened if len(name) > _LONG_NAME and "[" not in name]
    if len(long_names) > 1:
        shared = set.intersection(*(set(name.split("_")) for name in long_names))
        for name in long_names:
            own = [part for part in name.split("_") if part not in shared]
            if own and shared:
                shortened[name] = "\N{HORIZONTAL ELLIPSIS}" + "_".join(own)
    return shortened
