"""What the name of a Composable Kernel tile-engine GEMM says about it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kerneloracle.schema.records import Kernel

CK_FAMILY = "ck"

_NAME = re.compile(
    r"gemm(?:_universal)?_(?P<dtype>[a-z]+\d+)_(?P<layout>[rc]{3})"
    r"_(?P<pipeline>[a-z0-9_]+?)_(?P<epilogue>[a-z]+)_(?P<scheduler>[a-z]+)"
    r"_(?P<pad_m>True|False)_(?P<pad_n>True|False)_(?P<pad_k>True|False)_(?P<persistent>True|False)"
    r"_(?P<tile_m>\d+)x(?P<tile_n>\d+)x(?P<tile_k>\d+)"
    r"_(?P<warp_m>\d+)x(?P<warp_n>\d+)x(?P<warp_k>\d+)"
    r"_(?P<warp_tile_m>\d+)x(?P<warp_tile_n>\d+)x(?P<warp_tile_k>\d+)"
    r"(?:_vec(?P<vec_a>\d+)_(?P<vec_b>\d+)_(?P<vec_c>\d+))?"
    r"(?:_(?P<variant>[A-Za-z]\w*))?",
    re.ASCII,
)
_FLAGS = {"True": True, "False": False}


@dataclass(frozen=True)
class CkName:
    """`dtype` is in CK's spelling, where "fp8" names no flavour. `params` has the 16 config columns of CK's
    Parquet files, and `vec_a`, `vec_b`, `vec_c` and `variant` where the name has them."""

    dtype: str
    layout: str
    params: Mapping[str, Any]


def parse_ck_name(name: str) -> CkName | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    texts = {key: text for key, text in match.groupdict().items() if text is not None}
    dtype, layout = texts.pop("dtype"), texts.pop("layout")
    params = {key: int(text) if text.isdigit() else _FLAGS.get(text, text) for key, text in texts.items()}
    return CkName(dtype, layout, params)


def ck_kernel(name: str, source_hash: str = "") -> Kernel:
    """A name that does not parse gives a kernel without parameters."""
    parsed = parse_ck_name(name)
    if parsed is None:
        return Kernel(CK_FAMILY, name, source_hash=source_hash)
    return Kernel(CK_FAMILY, name, parsed.params, source_hash, _requirements(parsed))


def _requirements(parsed: CkName) -> dict[str, Any]:
    """CK wants whole tiles only along a dimension that is contiguous in some operand and is not padded."""
    a_order, b_order, c_order = list(parsed.layout)
    contiguous = {
        "k" if a_order == "r" else "m",
        "n" if b_order == "r" else "k",
        "n" if c_order == "r" else "m",
    }
    rules: dict[str, Any] = {"dtype": [parsed.dtype], "layout": [parsed.layout]}
    for dim in sorted(contiguous):
        tile = parsed.params[f"tile_{dim}"]
        if tile and not parsed.params[f"pad_{dim}"]:
            rules[dim] = {"multiple_of": tile}
    return rules
