"""AITER's tuned, untuned and profile tables."""
