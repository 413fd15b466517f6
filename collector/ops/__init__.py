"""Inputs and references of the built-in ops."""
