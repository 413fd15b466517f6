"""Measuring kernels. These four names are what a `--kernels` file builds on."""

from kerneloracle.collector.family import KernelFamily
from kerneloracle.collector.op import Op
from kerneloracle.schema.records import Device, Problem

__all__ = ["Device", "KernelFamily", "Op", "Problem"]
