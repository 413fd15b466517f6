"""Executors decide where workers run."""
