"""Graphs that are no decoder, such as CNNs and encoders: their engines, and `exec`."""
