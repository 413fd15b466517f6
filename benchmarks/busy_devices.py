"""The share of time that 16 workers on Ray spend in stand-in kernels that sleep 20 ms a pair.

The kernels log each sleep, which counts as exactly 20 ms; finals and control runs sleep too. The steady
state is the middle 60% of the time between the last worker's first pair and the sweep's last.
"""

import os
import tempfile
from collections import defaultdict

from benchmarks.support import argument_parser, report
from tests.support.commands import Started
from tests.support.stand_ins import StandIns

NUM_WORKERS, SLEEP_S = 16, 0.02
# Shapes, kernels and flags. Each sweep gives the devices 30 to 60 s of work.
SWEEPS = {
    "exhaustive": (60, 400, []),
    "guided": (60, 4608, ["--strategy", "guided", "--budget", "15%"]),
}


def busy_pct(log):
    by_worker = defaultdict(list)
    for line in log:
        by_worker[line.pid].append(line)
    assert len(by_worker) == NUM_WORKERS, f"{len(by_worker)} workers took part"
    all_working, end = max(lines[0].started_s for lines in by_worker.values()), log[-1].started_s
    start, end = all_working + 0.2 * (end - all_working), end - 0.2 * (end - all_working)
    inside = [line for line in log if start <= line.started_s < end]
    return 100 * SLEEP_S * len(inside) / (NUM_WORKERS * (end - start))


def main():
    argument_parser(__doc__).parse_args()
    for strategy, (num_shapes, num_kernels, flags) in SWEEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            stand_ins = StandIns(folder, kernels=num_kernels, sleep_s=SLEEP_S)
            flags = [*stand_ins.flags(num_shapes), "--workers", NUM_WORKERS, *flags]
            with Started("collector", "sweep", *flags, environ=stand_ins.environ) as sweep:
                sweep.finish(timeout_s=600)
            share = busy_pct(stand_ins.log())
        report(f"devices busy, {strategy}", f"{share:.1f}%", "95%", share >= 95)


if __name__ == "__main__":
    main()
