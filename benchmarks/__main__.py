"""Runs every benchmark, each in its own process and one at a time. Arguments are passed on to each."""

import pkgutil
import subprocess
import sys

import benchmarks

failed = []
for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name not in ("__main__", "support"):
        print(f"\n== {module.name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module.name}", *sys.argv[1:]]).returncode:
            failed.append(module.name)
sys.exit(f"\nDid not finish: {', '.join(failed)}" if failed else 0)
