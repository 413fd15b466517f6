"""Where this node keeps compiled kernels."""

from __future__ import annotations

import os
import socket
from pathlib import Path

CACHE_VARIABLE = "KERNELORACLE_CACHE"


def cache_root() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kerneloracle"


def cache_folder(name: str) -> Path:
    """Each host has its own, because home folders are often shared and workers would race in one."""
    folder = cache_root() / socket.gethostname() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
