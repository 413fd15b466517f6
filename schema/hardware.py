"""Published limits of known devices, and the roofline that follows from them.

Sources: ROCm's gpu-arch-specs page and stas00/ml-engineering's accelerator tables. Peaks are dense
matrix rates, and second-hand.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kerneloracle.schema.dtypes import dtype_class
from kerneloracle.schema.ops import Cost, cost_of
from kerneloracle.schema.records import Device, Problem


@dataclass(frozen=True)
class Hardware:
    name: str
    arch: str
    num_cus: int
    shared_memory_kib: int
    last_cache_mib: int
    bandwidth_gb_s: float
    peak_tflops: Mapping[str, float]

    def peak_tflops_for(self, dtype: str, dtype_b: str = "") -> float | None:
        """Mixed operands are bounded by the faster of the two types."""
        peaks = [self.peak_tflops.get(dtype_class(name)) for name in (dtype, dtype_b or dtype)]
        return max(filter(None, peaks), default=None)


def _peaks(fp32: float, fp16: float, **others: float) -> dict[str, float]:
    return {"fp32": fp32, "fp16": fp16, "bf16": fp16, **others}


_MI300X_PEAKS = _peaks(163.4, 1307.4, tf32=653.7, fp8=2614.9, int8=2614.9)
_H100_PEAKS = _peaks(67, 989.5, tf32=494.7, fp8=1979, int8=1979)

HARDWARE = (
    Hardware("MI250X", "gfx90a", 110, 64, 8, 1640, _peaks(47.9, 191.5, int8=191.5)),
    Hardware("MI300X", "gfx942", 304, 64, 256, 5300, _MI300X_PEAKS),
    Hardware("MI325X", "gfx942", 304, 64, 256, 6000, _MI300X_PEAKS),
    Hardware(
        "MI300A", "gfx942", 228, 64, 256, 5300, _peaks(122.6, 980.6, tf32=490.3, fp8=1961.2, int8=1961.2)
    ),
    Hardware("MI308X", "gfx942", 80, 64, 256, 5300, {}),
    Hardware("MI350X", "gfx950", 256, 160, 256, 8000, _peaks(144.2, 2306.9, fp8=4614, int8=4614, fp4=9228)),
    Hardware(
        "MI355X", "gfx950", 256, 160, 256, 8000, _peaks(157.3, 2516.6, fp8=5033.2, int8=5033, fp4=10066)
    ),
    Hardware("A100", "sm_80", 108, 163, 40, 2040, _peaks(19.5, 312, tf32=156, int8=624)),
    Hardware("RTX 4090", "sm_89", 128, 99, 72, 1008, _peaks(82.6, 165.2, tf32=82.6, fp8=330.3, int8=660.6)),
    Hardware("H100", "sm_90", 132, 227, 50, 3350, _H100_PEAKS),
    Hardware("H200", "sm_90", 132, 227, 50, 4800, _H100_PEAKS),
)


def canonical_arch(name: str) -> str:
    """`sm90` becomes `sm_90`, and `gfx942:sramecc+:xnack-` becomes `gfx942`. Unknown names are kept."""
    arch = name.strip().partition(":")[0].lower()
    if match := re.fullmatch(r"sm_?(\d+)a?", arch):
        return f"sm_{match[1]}"
    return arch if arch == "cpu" or arch.startswith("gfx") else name.strip()


def hardware_named(name: str) -> Hardware | None:
    """The entry whose name occurs in a product string such as "AMD Instinct MI300X"."""
    squeezed = name.upper().replace(" ", "")
    return next((entry for entry in HARDWARE if entry.name.replace(" ", "") in squeezed), None)


def hardware_for(device: Device) -> Hardware | None:
    """When two products share an arch and CU count and the name does not tell, the faster one: its
    roofline bounds both."""
    matches = [entry for entry in HARDWARE if (entry.arch, entry.num_cus) == (device.arch, device.num_cus)]
    named = hardware_named(device.product)
    if named in matches:
        return named
    return matches[-1] if matches else None


def roofline_us(device: Device, problem: Problem, cost: Cost | None = None) -> float | None:
    """The least time that the device could take, or None for a device or op that is not known."""
    hardware = hardware_for(device)
    if hardware is None:
        return None
    flops, bytes_moved = cost or cost_of(problem)
    peak_tflops = hardware.peak_tflops_for(problem.dtype, problem.dtype_b)
    compute_us = flops / peak_tflops / 1e6 if flops and peak_tflops else 0.0
    memory_us = bytes_moved / hardware.bandwidth_gb_s / 1e3 if bytes_moved else 0.0
    return max(compute_us, memory_us) or None
