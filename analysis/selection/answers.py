"""What a predictor answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kerneloracle.schema.records import Device, Problem

MEASURED, PREDICTED = "measured", "predicted"


@dataclass(frozen=True)
class Choice:
    """TFLOPS and bandwidth are None for an op without a cost formula. The two ends of the 90% latency
    interval are None for a measured time."""

    kernel_name: str
    family: str
    params: Mapping[str, Any]
    latency_us: float
    tflops: float | None
    bandwidth_gb_s: float | None
    latency_low_us: float | None
    latency_high_us: float | None
    source: str


@dataclass(frozen=True)
class Answer:
    """`distance` is in octaves from the nearest training problem. `drivers` are the features that put the
    pick ahead, and `warnings` say how the request lies outside the training data."""

    problem: Problem
    device: Device
    source: str
    pick: Choice
    alternatives: tuple[Choice, ...]
    drivers: tuple[str, ...]
    warnings: tuple[str, ...]
    distance: float
