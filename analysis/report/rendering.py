"""The templates, and how they print values. Every value is escaped."""

from __future__ import annotations

import functools
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kerneloracle.analysis.report import axes
from kerneloracle.analysis.report.scopes import problem_label
from kerneloracle.schema.records import Device
from kerneloracle.schema.text import plural

# Pages need no script and no outside resource, so the browser is told to allow neither.
CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits or the whole part, and a dash for a value that is not known."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    decimals = min(max(2 - math.floor(math.log10(abs(value))), 0), 6) if value else 0
    return f"{value:,.{decimals}f}{unit}"


def percent(value: float | None) -> str:
    return figure(None) if value is None or not math.isfinite(value) else f"{value:,.1f}%"


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kerneloracle.analysis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        device=Device.from_row,
        figure=figure,
        percent=percent,
        plural=plural,
        problem_label=problem_label,
        thousands="{:,}".format,
    )
    environment.globals.update(frame=axes, zip=zip, content_policy=CONTENT_POLICY)
    return environment
