"""Runs every benchmark, each in its own process and one at a time."""

import os
import pkgutil
import subprocess
import sys

import benchmarks
from benchmarks.support import argument_parser

environ = {**os.environ, "KERNELORACLE_DATA": str(argument_parser(__doc__).parse_args().data)}
unfinished = []
for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name not in ("__main__", "support"):
        print(f"\n== {module.name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module.name}"], env=environ).returncode:
            unfinished.append(module.name)
sys.exit(f"\nSkipped or failed: {', '.join(unfinished)}" if unfinished else 0)
