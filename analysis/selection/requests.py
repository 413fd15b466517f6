"""From a caller's dicts to a problem and its candidate kernels."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from kerneloracle.analysis.selection.dataset import CONTEXT_FIELDS, Dataset, Pairs
from kerneloracle.analysis.selection.kernel_table import KernelTable
from kerneloracle.analysis.selection.selector import Selector
from kerneloracle.schema.dtypes import canonical_dtype
from kerneloracle.schema.errors import UsageError
from kerneloracle.schema.ops import MAX_DIMENSION
from kerneloracle.schema.records import Kernel, Problem, kernel_name
from kerneloracle.schema.requirements import check_requirements

_NOT_PARAMS = ("kernel_name", "name", "family", "params", "requirements")


def read_problem(fields: Mapping[str, Any], selector: Selector) -> tuple[Problem, list[str]]:
    """Also returns notes on what was assumed: a dtype, layout or variant that is not given is the
    commonest in training."""
    arch = selector.scope.device.arch
    given = {name: fields[name] for name in CONTEXT_FIELDS if fields.get(name) is not None}
    for name in given.keys() - {"variant"}:
        given[name] = (
            str(given[name]).lower() if name == "layout" else canonical_dtype(str(given[name]), arch)
        )
    if "variant" in given:
        given["variant"] = _as_mapping(given["variant"], "variant")
    trained = {
        context: problem
        for context, problem in selector.training.examples_by_context.items()
        if all(getattr(problem, name) == value for name, value in given.items())
    }
    example = next(iter(trained.values() or selector.training.examples_by_context.values()))
    inherited = CONTEXT_FIELDS if trained else ("dtype", "layout", "variant")
    context = {name: getattr(example, name) for name in inherited} | given
    problem = Problem(selector.scope.op, _read_dims(fields, example), **context)
    assumed = [
        f"{name} {context[name]}"
        for name in ("dtype", "dtype_b", "layout", "variant")
        if any(getattr(other, name) != getattr(example, name) for other in trained.values())
    ]
    return problem, [f"Assumed {', '.join(assumed)}, the commonest in training."] if assumed else []


def _read_dims(fields: Mapping[str, Any], example: Problem) -> dict[str, int]:
    sizes = {**fields, **_as_mapping(fields.get("dims") or {}, "dims")}
    dims = {}
    for name in example.dims:
        size = sizes.get(name, sizes.get(name.upper()))
        if size is None and name != "batch":
            raise UsageError(f"The problem has no {name}. A {example.op} needs {', '.join(example.dims)}.")
        size = 1 if size is None else size
        if (
            isinstance(size, bool)
            or not isinstance(size, Real)
            or not 0 <= float(size) <= MAX_DIMENSION
            or size % 1
        ):
            raise UsageError(f"{name} must be a whole number, not {size!r}.")
        if size == 0 and example.op == "gemm":
            raise UsageError(f"{name} must be at least 1.")
        dims[name] = min(math.floor(size), MAX_DIMENSION)
    return dims


def _as_mapping(value: Any, name: str) -> Mapping[str, Any]:
    """The views hold mappings as JSON text, so that a row of one can be passed as it is."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise UsageError(f"{name} must be a mapping or a JSON object, not {value!r}.")
    return parsed


def read_candidates(problem: Problem, configs: Iterable[Mapping[str, Any]], training: Dataset) -> Pairs:
    """A config that names a training kernel stands for it, with its requirements."""
    known, configs = training.kernels, list(configs)
    places = [_known_place(config, known) for config in configs]
    problem_of_row = np.zeros(len(places), np.int64)
    if -1 not in places:
        return Pairs([problem], known, problem_of_row, np.array(places, np.int64))
    kernels = [
        known[place] if place >= 0 else _new_kernel(config, known)
        for config, place in zip(configs, places, strict=True)
    ]
    return Pairs([problem], KernelTable(kernels), problem_of_row, np.arange(len(places)))


def _known_place(config: Mapping[str, Any], known: KernelTable) -> int:
    if not isinstance(config, Mapping):
        raise UsageError(
            f'A kernel config is a dict such as {{"kernel_name": "a", "tile_m": 64}}, not {config!r}.'
        )
    places = known.indexes_by_name.get(config.get("kernel_name") or config.get("name") or "", ())
    return places[0] if len(places) == 1 and not config.get("requirements") else -1


def _new_kernel(config: Mapping[str, Any], known: KernelTable) -> Kernel:
    flat = {name: value for name, value in config.items() if name not in _NOT_PARAMS}
    values = _as_mapping(config["params"], "params") if "params" in config else flat
    # A data frame's rows hold NaN for a parameter that does not apply.
    params = {name: value for name, value in values.items() if value is not None and value == value}
    family = config.get("family") or known.likeliest_family(params)
    name = str(config.get("kernel_name") or config.get("name") or kernel_name(family, params))
    namesakes = [known[place] for place in known.indexes_by_name.get(name, ())]
    twin = next((kernel for kernel in namesakes if kernel.params == params or not params), None)
    requirements = _as_mapping(
        config.get("requirements") or (twin.requirements if twin else {}), "requirements"
    )
    check_requirements(requirements, name)
    return Kernel(family, name, twin.params if twin else params, requirements=requirements)
