"""Each module measures one topic beside its baseline, in one run. `python -m benchmarks` runs them all."""
