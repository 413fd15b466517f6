"""A `--kernels` file with one config for each way that a kernel can go wrong."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import torch

from kerneloracle.collector import KernelFamily

NOTES = Path(os.environ["FAULTY_NOTES"])


def is_first_time(name):
    seen = (NOTES / name).exists()
    (NOTES / name).touch()
    return not seen


def start_daemon_and_hang():
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (NOTES / f"daemon-{daemon.pid}").touch()
    ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL


def abort():
    print("Memory access fault by GPU node-2", file=sys.stderr)
    os.abort()


def fail():
    raise ValueError("no such tile")


FAULTS = {
    "none": lambda: None,
    "segfault": lambda: ctypes.string_at(0),
    "abort": abort,
    "hang": start_daemon_and_hang,
    "raise": fail,
    "memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "exit0": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(3),
    "crash_once": lambda: is_first_time("crashed") and os.abort(),
}


class Faulty(KernelFamily):
    name = "faulty"

    def configs(self, device):
        places = {
            fault: ("call",) if fault in ("none", "crash_once") else ("prepare", "call") for fault in FAULTS
        }
        return [{"fault": fault, "place": place} for fault in FAULTS for place in places[fault]]

    def prepare(self, config, inputs, out):
        fault = FAULTS[config["fault"]]
        if config["place"] == "prepare":
            fault()
        return lambda: (fault(), torch.mm(*inputs, out=out))


class Wrong(KernelFamily):
    name = "wrong"

    def configs(self, device):
        return [{"fault": fault} for fault in ("nothing", "changes_input", "only_at_first")]

    def prepare(self, config, inputs, out):
        if config["fault"] == "changes_input":
            return lambda: (torch.mm(*inputs, out=out), inputs[1].zero_())
        if config["fault"] == "only_at_first" and is_first_time("worked"):
            return lambda: torch.mm(*inputs, out=out)
        return lambda: None


class Slow(KernelFamily):
    name = "slow"

    def configs(self, device):
        return [{"index": index} for index in range(6)]

    def prepare(self, config, inputs, out):
        return lambda: [torch.mm(*inputs, out=out) for _ in range(50)]


class Compiled(KernelFamily):
    name = "compiled"

    def configs(self, device):
        return [{"fault": fault} for fault in ("none", "raise", "segfault", "unsupported")]

    def supports(self, config, problem):
        return config["fault"] != "unsupported"

    def compile(self, config, problem, device):
        FAULTS[config["fault"]]()
        with (NOTES / "compiles").open("a") as log:
            log.write(f"{config['fault']}\n")

    def prepare(self, config, inputs, out):
        assert (NOTES / "compiles").exists()
        return lambda: torch.mm(*inputs, out=out)
