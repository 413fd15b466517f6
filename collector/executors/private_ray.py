"""The settings that keep a Ray of our own on loopback. They would break a real cluster."""

from __future__ import annotations

import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kerneloracle.collector.node_cache import CACHE_VARIABLE, cache_root


def isolate_ray() -> None:
    """Call before `import ray`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""
    # Otherwise Ray connects to a public DNS server to learn this node's address, and listens on that.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Ray lowers its workers' priority, which would let any other process disturb their timings.
    os.environ.setdefault("RAY_worker_niceness", "0")
    # When a kernel fills the memory, the child that runs it should die, not a worker of Ray's choosing.
    os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
    # Ray would keep its token in the private home, which the driver leaves again.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Around `ray.init`. Ray probes cloud metadata addresses unless its home has a bootstrap file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    changes = {CACHE_VARIABLE: str(cache_root()), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
