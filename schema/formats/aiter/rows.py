"""Between a row of an AITER table and our problems and kernels, in both directions.

A record maps AITER's column names to cells, as text or typed. A bad cell raises ValueError.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from kerneloracle.schema.dtypes import canonical_dtype
from kerneloracle.schema.formats.aiter.families import MOE_DIMS, Family
from kerneloracle.schema.formats.reading import cells
from kerneloracle.schema.records import Kernel, Problem

Record = Mapping[str, Any]

# What sets MoE rows apart beyond the key: a profile's stage, and the tag of a fallback row.
PROBLEM_EXTRAS = ("stage", "_tag")
_MOE_NUMBERS = ("block_m", "ksplit", "run_1stage", "xbf16", "flat")
_MOE_NAMES = ("kernelName1", "kernelName2")
KERNEL_COLUMNS = ("kernelName", "libtype", "kernelId", "solidx", "splitK", *_MOE_NUMBERS, *_MOE_NAMES)

_TORCH_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e4m3fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "fp8_e5m2fnuz": "float8_e5m2fnuz",
    "fp4_e2m1": "float4_e2m1fn_x2",
    **{name: name for name in ("int4", "int8", "uint8", "int32")},
}
_ENUMS = {
    "act_type": ("ActivationType", ("No", "Silu", "Gelu", "Swiglu")),
    "q_type": ("QuantType", ("No", "per_Tensor", "per_Token", "per_1x32", "per_1x128", "per_128x128")),
}
_BF16_FLAGS = {"bias": "bias", "scaleAB": "scale_ab", "bpreshuffle": "preshuffle"}
_CK_TILE = re.compile(r"_\d{1,4}x(\d{1,4})x(\d{1,4})x(\d{1,4})_")
_OTHER_TILE = re.compile(r"_t?(\d\d{1,3})x(\d\d{1,3})(?:x(\d\d{1,3}))?(?:_|E?$)")


def problem_of(family: Family, record: Record, arch: str = "") -> Problem:
    """Without an arch, a family that just says fp8 leaves the flavour open."""
    if family.is_moe:
        return _moe_problem(record, arch)
    dims = {name.lower(): cells.size(record.get(name), name) for name in "MNK"}
    if "B" in family.key_columns:
        dims["batch"] = cells.size(record.get("B"), "B")
    if family.name != "bf16":
        dtype = _dtype(record, "q_dtype_w", family.dtype, arch)
        return Problem("gemm", dims, dtype, "rcr", dtype_out="bf16", variant=family.variant)
    variant = {name: True for column, name in _BF16_FLAGS.items() if cells.flag(record.get(column), column)}
    dtype = _dtype(record, "dtype", family.dtype, arch)
    return Problem(
        "gemm", dims, dtype, "rcr", dtype_out=_dtype(record, "outdtype", dtype, arch), variant=variant
    )


def _moe_problem(record: Record, arch: str) -> Problem:
    variant: dict[str, Any] = {name: _enum(record, name) for name in _ENUMS}
    variant |= {name: cells.flag(record.get(name), name) for name in ("use_g1u1", "doweight_stage1")}
    variant |= {name.lstrip("_"): cells.text(record.get(name), name, "").lower() for name in PROBLEM_EXTRAS}
    dtype_out = _dtype(record, "dtype", "bf16", arch)
    return Problem(
        "moe",
        {name: cells.size(record.get(name), name) for name in MOE_DIMS},
        _dtype(record, "q_dtype_a", dtype_out, arch),
        dtype_b=_dtype(record, "q_dtype_w", dtype_out, arch),
        dtype_out=dtype_out,
        variant={name: value for name, value in variant.items() if value != ""},
    )


def _dtype(record: Record, column: str, default: str, arch: str) -> str:
    return canonical_dtype(cells.text(record.get(column), column, default).removeprefix("dtypes."), arch)


def _enum(record: Record, column: str) -> str:
    """A known member by its bare name, and anything else as it stands."""
    kind, members = _ENUMS[column]
    value = cells.text(record.get(column), column, "")
    bare = value.lower().removeprefix(f"{kind.lower()}.")
    return next((member for member in members if member.lower() == bare), value)


def key_of(family: Family, problem: Problem) -> dict[str, Any] | None:
    """The key columns as AITER spells them, or None if the family's table has no row for such a problem."""
    known: dict[str, Any] = {**problem.dims, "B": problem.batch, "q_dtype_w": _torch_name(problem.dtype_b)}
    if family.is_moe:
        known |= {"dtype": _torch_name(problem.dtype_out), "q_dtype_a": _torch_name(problem.dtype)}
        known |= {name: int(bool(problem.variant.get(name))) for name in ("use_g1u1", "doweight_stage1")}
        for name, (kind, members) in _ENUMS.items():
            value = problem.variant.get(name, "")
            known[name] = f"{kind}.{value}" if value in members else value
    else:
        known |= {name.upper(): problem.dims.get(name) for name in "mnk"}
        known |= {"dtype": _torch_name(problem.dtype), "outdtype": _torch_name(problem.dtype_out)}
        known |= {column: bool(problem.variant.get(name)) for column, name in _BF16_FLAGS.items()}
    key = {column: known.get(column) for column in family.key_columns}
    if family.is_moe and "tag" in problem.variant:
        key["_tag"] = problem.variant["tag"]
    arch = "gfx942" if problem.dtype.endswith("fnuz") else "gfx950"
    return key if None not in key.values() and problem_of(family, key, arch) == problem else None


def _torch_name(dtype: str) -> str:
    return f"torch.{_TORCH_NAMES[dtype]}" if dtype in _TORCH_NAMES else dtype


def kernel_of(family: Family, record: Record) -> Kernel:
    """Its parameters are the columns that select it, and the block tile where its name shows one."""
    if family.is_moe:
        return _moe_kernel(family, record)
    id_column = "solidx" if "solidx" in family.result_columns else "kernelId"
    params: dict[str, Any] = {"splitK": cells.whole(record.get("splitK"), "splitK", 0)}
    if not cells.is_missing(record.get(id_column)):
        params[id_column] = cells.whole(record[id_column], id_column)
    if "libtype" in family.result_columns:
        default = "hipblaslt" if id_column == "solidx" else "ck"
        params["libtype"] = cells.text(record.get("libtype"), "libtype", default).lower()
    name = cells.text(record.get("kernelName"), "kernelName", "") or _name_of_unnamed(params)
    return Kernel(
        family.kernel_family, name, params | _tile(name), is_baseline=params.get("libtype") == "torch"
    )


def _name_of_unnamed(params: Mapping[str, Any]) -> str:
    """Library solutions have an index and no name."""
    return f"{params.get('libtype', 'ck')}#{params.get('solidx', params.get('kernelId', ''))}"


def _moe_kernel(family: Family, record: Record) -> Kernel:
    params: dict[str, Any] = {
        name: cells.whole(record[name], name)
        for name in _MOE_NUMBERS
        if not cells.is_missing(record.get(name))
    }
    stages = {name: cells.text(record.get(name), name, "") for name in _MOE_NAMES}
    stages = {column: name for column, name in stages.items() if name}
    if stages:
        return Kernel(family.kernel_family, "+".join(stages.values()), params | stages)
    name = cells.text(record.get("kernelName"), "kernelName", "unnamed")
    return Kernel(family.kernel_family, name, params | _tile(name))


def _tile(name: str) -> dict[str, int]:
    match = _CK_TILE.search(name) or _OTHER_TILE.search(name)
    sizes = match.groups() if match else ()
    return {f"tile_{dim}": int(size) for dim, size in zip("mnk", sizes, strict=False) if size}


def can_run(family: Family, kernel: Kernel) -> bool:
    """Whether AITER could build and dispatch the kernel from this family's table."""
    params = kernel.params
    if kernel.family != family.kernel_family or (
        family.libtypes and params.get("libtype") not in family.libtypes
    ):
        return False
    if family.is_moe:
        return "kernelName1" in params
    return "solidx" in params or ("kernelId" in params and kernel.name != _name_of_unnamed(params))


def kernel_cells(kernel: Kernel) -> dict[str, Any]:
    """The inverse of `kernel_of`."""
    chosen = {name: value for name, value in kernel.params.items() if name in KERNEL_COLUMNS}
    if "kernelName1" in chosen:
        return {"kernelName2": "Null"} | chosen
    return chosen | {"kernelName": "" if kernel.name == _name_of_unnamed(chosen) else kernel.name}
