"""JSON files from M to a Triton config, named and looked up in the style of vLLM's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerneloracle.schema.dtypes import default_output_dtype
from kerneloracle.schema.errors import OracleError
from kerneloracle.schema.formats.reading import cells
from kerneloracle.schema.formats.reading.source import open_source
from kerneloracle.schema.records import Device, Problem, digest
from kerneloracle.schema.text import atomic_output

Configs = dict[int, dict[str, Any]]

_MAX_NAME_LENGTH = 200


def file_name(device_name: str, problem: Problem) -> str:
    """Everything about the problem but M. What is usual is left out: a GEMM, one batch, rcr, one dtype."""
    parts: dict[str, Any] = {} if problem.op == "gemm" else {"op": problem.op}
    others = sorted(problem.dims.keys() - {"m", "n", "k", "batch"})
    parts |= {name.upper(): problem.dims[name] for name in ("n", "k", *others) if name in problem.dims}
    parts |= {"device_name": device_name, "dtype": problem.dtype}
    usual = {"batch": 1, "dtype_b": problem.dtype, "dtype_out": default_output_dtype(problem.dtype)}
    parts |= {
        name: getattr(problem, name) for name, value in usual.items() if getattr(problem, name) != value
    }
    parts |= {"layout": problem.layout} if problem.layout not in ("rcr", "") else {}
    pairs = [*parts.items(), *sorted(problem.variant.items())]
    exact = ",".join(f"{name}={value}".replace(" ", "_") for name, value in pairs)
    safe = re.sub(r"[^\w=,.()@+-]", "_", exact, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return f"{safe}.json" if safe == exact else f"{safe},{digest(exact)[:8]}.json"


def device_names(device: Device) -> tuple[str, str]:
    """The product's name, as in vLLM, and one for a device without a name or a partition of a card."""
    plain = f"{device.arch}_{device.num_cus}"
    return device.product or plain, plain


def read_configs(path: Path) -> Configs:
    """In the file's order, which settles ties."""
    try:
        document = cells.json_object(open_source(path).data.decode(), "its content")
        document.pop("triton_version", None)
        configs = {cells.size(m, "a key"): config for m, config in document.items()}
        if not configs or not all(isinstance(config, dict) for config in configs.values()):
            raise ValueError("it does not map each M to a config")
    except ValueError as error:
        raise OracleError(f"{path}: {error}. Write it with: analysis export --to triton") from None
    return configs


def write_configs(configs: Configs, path: Path) -> None:
    document = {str(m): dict(sorted(configs[m].items())) for m in sorted(configs)}
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(document, indent=4) + "\n", encoding="utf-8")


def nearest_config(configs: Mapping[int, dict[str, Any]], m: int) -> dict[str, Any]:
    return configs[min(configs, key=lambda tuned_m: abs(tuned_m - m))]
