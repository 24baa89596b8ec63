"""Timing an engine against the limits of its machine."""
