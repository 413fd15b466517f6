"""Running the installed commands as real processes."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
_MARK = "KERNELORACLE_TEST_PROCESS"


class Started:
    """A command, and through a mark in their environment all the processes that descend from it."""

    def __init__(self, program, *arguments, environ=None, **options):
        self._mark = uuid.uuid4().hex
        self._log = Path(f"{program}-{self._mark}.log").absolute()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / program, *map(str, arguments)],
                env={**os.environ, **(environ or {}), _MARK: self._mark},
                stdout=log,
                stderr=log,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, expect=0, timeout_s=240):
        assert self.process.wait(timeout_s) == expect, self.output
        return self.output

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output

    def processes(self):
        marked = psutil.process_iter(["environ"])
        return [process for process in marked if (process.info["environ"] or {}).get(_MARK) == self._mark]


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
