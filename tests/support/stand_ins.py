"""Setting up `stand_in_kernels.py`, and reading what its kernels logged."""

import json
from pathlib import Path
from typing import NamedTuple

KERNELS_FILE = Path(__file__).with_name("stand_in_kernels.py")
PACKAGES = Path(__file__).with_name("stand_in_packages")


class Logged(NamedTuple):
    m: int
    index: int
    pid: int
    started_s: float
    card: str


class StandIns:
    def __init__(self, folder, **settings):
        self._folder = Path(folder).absolute()
        self.environ = {"STAND_IN_FOLDER": str(self._folder), "PYTHONPATH": str(PACKAGES)}
        self.configure(**settings)

    def configure(self, **settings):
        (self._folder / "settings.json").write_text(json.dumps(settings))
        (self._folder / "log").write_text("")

    def flags(self, num_shapes):
        return ["--kernels", KERNELS_FILE, "--shapes", f"m=1..{num_shapes},n=8,k=8"]

    def num_logged(self):
        return (self._folder / "log").read_bytes().count(b"\n")

    def log(self, last=0):
        lines = (self._folder / "log").read_text().split("\n")[:-1][-last:]
        fields = [line.split(" ", 4) for line in lines]
        return [
            Logged(int(m), int(index), int(pid), float(time), card) for m, index, pid, time, card in fields
        ]
