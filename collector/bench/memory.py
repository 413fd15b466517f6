"""Refusing a problem that cannot fit, before the kernel's out-of-memory killer picks a victim."""

from __future__ import annotations

from pathlib import Path

import psutil
import torch

from kerneloracle.collector.backends.base import KernelFailure
from kerneloracle.schema.records import Status

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_memory(needed_bytes: float, device: torch.device) -> None:
    free = free_bytes(device)
    if needed_bytes > free:
        raise KernelFailure(
            Status.OUT_OF_MEMORY,
            f"the tensors, their copies and the reference need about {needed_bytes / 1e9:,.1f} GB, "
            f"and {free / 1e9:,.1f} GB are free",
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, *map(_container_limit_bytes, _CGROUP_LIMITS))
    # Or torch would keep the last problem's memory from libraries that allocate their own.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _container_limit_bytes(path: Path) -> int:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # no such cgroup, or "max"
        return 2**63
