"""Kernel names that fit on a line."""

from __future__ import annotations

from collections.abc import Iterable

_LONG_NAME = 48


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
