"""The templates, and how they print values. Every value is escaped."""

from __future__ import annotations

import functools
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kerneloracle.analysis.report import axes
from kerneloracle.analysis.report.labels import figure, percent
from kerneloracle.analysis.report.scopes import problem_label
from kerneloracle.schema.records import Device
from kerneloracle.schema.text import plural

# Pages need no script and no outside resource, so the browser is told to allow neither.
CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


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
