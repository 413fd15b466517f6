"""A `--kernels` file whose kernels only sleep.

STAND_IN_FOLDER holds `settings.json` and the log that the kernels write, a line for each pair that they
finish.
"""

import json
import os
import time
from pathlib import Path

import torch

from kerneloracle.collector.backends.base import Backend, KernelFailure, Trial
from kerneloracle.schema.records import Kernel

FOLDER = Path(os.environ["STAND_IN_FOLDER"])
SETTINGS = {"kernels": 20, "sleep_s": 0.0, "wrong_every": 0, "sick_card": "", "leak_mib": 0, "logs": True}
SETTINGS |= json.loads((FOLDER / "settings.json").read_text())
HOARD = []


def card_name():
    if torch.cuda.device_count():
        return torch.cuda.get_device_properties(0).uuid
    return f"core {min(os.sched_getaffinity(0))}"


class SleepingTrial(Trial):
    is_self_timed = True

    def __init__(self, index, problem):
        self._index, self._problem = index, problem
        self._num_samples = 0

    def sample_us(self):
        self._num_samples += 1
        # The best kernel moves with the shape, so that a guided sweep has something to learn.
        return 10.0 + abs(self._index - self._problem.m % SETTINGS["kernels"])

    def verify(self):
        if SETTINGS["logs"] and self._num_samples == 1:
            with (FOLDER / "log").open("a") as log:
                log.write(f"{self._problem.m} {self._index} {os.getpid()} {card_name()}\n")


class Sleepers(Backend):
    family = "sleeper"

    def __init__(self):
        self._kernels = [
            Kernel(self.family, f"sleeper{i}", {"index": i}, "1") for i in range(SETTINGS["kernels"])
        ]

    def timing(self, device, cache):
        return "stand-in"

    def kernels(self, device, problem):
        return self._kernels

    def trial(self, kernel, problem, session):
        index = kernel.params["index"]
        time.sleep(SETTINGS["sleep_s"])
        if SETTINGS["leak_mib"]:
            HOARD.append(b"x" * SETTINGS["leak_mib"] * 2**20)
        if SETTINGS["sick_card"] and SETTINGS["sick_card"] == card_name():
            raise RuntimeError("HIP error: an illegal memory access was encountered")
        if SETTINGS["wrong_every"] and index % SETTINGS["wrong_every"] == 1:
            raise KernelFailure("wrong_result", "it is meant to be wrong")
        return SleepingTrial(index, problem)
