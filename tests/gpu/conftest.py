import pytest


@pytest.fixture(autouse=True)
def _own_triton_cache(monkeypatch):
    """Unset, so that the node's cache is used, and put back afterwards."""
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
