"""A kernel's shape rules as data, so that sweeps, predictions and exports obey the same ones.

{"k": {"multiple_of": 64}, "m": {"min": 16, "max": 4096}, "dtype": ["fp16", "bf16"], "layout": ["rcr"]}
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kerneloracle.schema.dtypes import dtypes_matching
from kerneloracle.schema.errors import OracleError
from kerneloracle.schema.records import Problem

CHOICE_FIELDS = ("dtype", "dtype_b", "dtype_out", "layout")
DIMENSION_RULES = ("multiple_of", "min", "max")


def check_requirements(requirements: object, owner: str) -> None:
    example = '{"k": {"multiple_of": 64, "min": 64, "max": 8192}, "dtype": ["fp16"], "layout": ["rcr"]}'
    if not isinstance(requirements, Mapping) or not all(_is_rule(*item) for item in requirements.items()):
        raise OracleError(f"{owner} has the requirements {requirements!r}. Write them like {example}.")


def _is_rule(name: str, rule: object) -> bool:
    if name in CHOICE_FIELDS:
        return isinstance(rule, list | tuple) and all(isinstance(choice, str) for choice in rule)
    return isinstance(rule, Mapping) and all(
        kind in DIMENSION_RULES and isinstance(bound, int) and bound > 0 for kind, bound in rule.items()
    )


def unmet_requirement(requirements: Mapping[str, Any], problem: Problem) -> str | None:
    """Why a kernel with these rules cannot run the problem, or None if it can."""
    for name, rule in requirements.items():
        if name in CHOICE_FIELDS:
            value = getattr(problem, name)
            if not any(value in dtypes_matching(choice) for choice in rule):
                return f"{name} must be one of {', '.join(rule)}"
            continue
        size = problem.dims.get(name)
        if size is None:
            continue
        if size % rule.get("multiple_of", 1):
            return f"{name} must be a multiple of {rule['multiple_of']}"
        if size < rule.get("min", size):
            return f"{name} must be at least {rule['min']}"
        if size > rule.get("max", size):
            return f"{name} must be at most {rule['max']}"
    return None
