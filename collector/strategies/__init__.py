"""Strategies decide which pairs to measure next."""
