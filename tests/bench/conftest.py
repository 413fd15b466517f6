import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """As in a sweep's child. Idle threads spin, which slows tests that run side by side."""
    torch.set_num_threads(1)
