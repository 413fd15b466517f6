"""Backends know how to launch kernels."""
