"""Each winner's throughput against its arithmetic intensity, under the device's roof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kerneloracle.analysis.report.axes import BOTTOM, LEFT, RIGHT, TOP, LogAxis, Tick
from kerneloracle.analysis.report.scopes import Scope, Winner
from kerneloracle.schema.hardware import hardware_for, hardware_named

# Problems this close on the page share a dot, which bounds the chart's size whatever their number.
_DOT_PITCH = 4


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    color: int | None
    winner: Winner
    count: int


@dataclass(frozen=True)
class Roofline:
    """`roof` is empty for a device that is not in the hardware table."""

    dots: list[Dot]
    roof: list[tuple[float, float]]
    limits: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def roofline(scope: Scope, winners: Sequence[Winner], colors: Mapping[str, int]) -> Roofline | None:
    """None for an op whose cost is not known."""
    plotted = [winner for winner in winners if winner.row["tflops"] and winner.row["bandwidth_gb_s"]]
    if not plotted:
        return None
    tflops = [winner.row["tflops"] for winner in plotted]
    flops_per_byte = [1e3 * winner.row["tflops"] / winner.row["bandwidth_gb_s"] for winner in plotted]
    x_axis = LogAxis.around(flops_per_byte, LEFT, RIGHT)
    corners, limits = _roof(scope, 10.0**x_axis.first, 10.0**x_axis.last)
    y_axis = LogAxis.around([*tflops, *(height for _, height in corners)], BOTTOM, TOP)

    spots: dict[tuple[float, float], list[Dot]] = defaultdict(list)
    for winner, intensity, rate in zip(plotted, flops_per_byte, tflops, strict=True):
        x, y = x_axis.position(intensity), y_axis.position(rate)
        spots[x // _DOT_PITCH, y // _DOT_PITCH].append(
            Dot(x, y, colors.get(winner.row["kernel_name"]), winner, 1)
        )
    dots = [replace(near[0], count=len(near)) for near in spots.values()]
    roof = [(x_axis.position(intensity), y_axis.position(rate)) for intensity, rate in corners]
    return Roofline(dots, roof, limits, x_axis.ticks, y_axis.ticks)


def _roof(scope: Scope, lowest: float, highest: float) -> tuple[list[tuple[float, float]], str]:
    """The corners, as (FLOPs per byte, TFLOPS), between two intensities, and the limits in words."""
    hardware = hardware_for(scope.device)
    if hardware is None:
        return [], ""
    terabytes_per_s = hardware.bandwidth_gb_s / 1e3
    assumed = (
        "" if hardware_named(scope.device.product) is hardware else " (the fastest known with this chip)"
    )
    limits = f"The roof is the {hardware.name}'s{assumed}: {hardware.bandwidth_gb_s:,g} GB/s"
    peak_tflops = hardware.peak_tflops_for(scope.dtype, scope.dtype_b)
    if peak_tflops is None:
        return [(intensity, intensity * terabytes_per_s) for intensity in (lowest, highest)], limits
    ridge = min(max(peak_tflops / terabytes_per_s, lowest), highest)
    corners = [
        (intensity, min(intensity * terabytes_per_s, peak_tflops)) for intensity in (lowest, ridge, highest)
    ]
    return corners, f"{limits}, {peak_tflops:,g} TFLOPS"
